"""Decoding under a JSON schema over decoding without one: batch 8, tuned, end to end, best of five.

The schema asks for more than the budget holds, so both sides make the same number of tokens. It is compiled before the
clock starts.
"""

from functools import partial
from typing import Any

from optimum_gen import Generator, SamplingParams

from ._timing import TUNED, best_seconds

TOPICS = ("rivers", "poets", "planets", "cheeses", "birds", "bridges", "operas", "metals")
NEW_TOKENS = 96
FIELDS = {"name": {"type": "string"}, "year": {"type": "integer"}, "fame": {"enum": ["low", "high"]}}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": NEW_TOKENS}
WAYS: dict[str, dict[str, Any]] = {"greedy": {}, "sampled": {"do_sample": True, "seed": 0}}


def measure(model: str) -> dict[str, float]:
    generator = Generator.from_pretrained(model, batch_size=len(TOPICS), **TUNED)
    chats = [[{"role": "user", "content": f"List {topic} in JSON, with name, year and fame."}] for topic in TOPICS]
    prompts, tokens = [generator.processor.encode_chat(chat) for chat in chats], len(TOPICS) * NEW_TOKENS
    figures: dict[str, float] = {}
    for way, settings in WAYS.items():
        params = partial(SamplingParams, max_new_tokens=NEW_TOKENS, **settings)
        runs = {
            "free": partial(generator.generate, prompts, params(ignore_eos=True)),
            "constrained": partial(generator.generate, prompts, params(json_schema=SCHEMA)),
        }
        if any(sum(len(each.token_ids) for each in run()) != tokens for run in runs.values()):
            raise RuntimeError("a text ended before its budget")
        best = best_seconds(runs, rounds=5)
        figures |= {f"{way}, {name}: tokens/s": tokens / seconds for name, seconds in best.items()}
        figures[f"{way}: constrained over free speed"] = best["free"] / best["constrained"]
    return figures
