"""SmolLM2-360M in bfloat16 with SmolLM2-135M in int4 as its draft model, over the same without: batch 1, tuned.

The two take turns, prompt by prompt, and every run counts, end to end: so do the draft model's reading of the prompts
and the tokens that it wastes before it backs off. Two tasks are there to be bad. One continues random tokens and may
repeat none; it follows the good ones, when the draft model is trusted most. The other has a draft model of the same
shape with random weights, which is never right, in a generator that has yet to learn so.
"""

from functools import partial
from typing import Any

from transformers import AutoConfig

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.tiny import random_model

from ._timing import TUNED, random_prompts, seconds
from .speculation import TASKS

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
GREEDY, LONGEST = SamplingParams(max_new_tokens=128), 320


def measure(model: str) -> dict[str, float]:
    """`model` is the draft model."""
    plain, drafting = _warmed(), _warmed(assistant_model=model, assistant_quantize="int4")
    rewriting, writing = (
        [plain.processor.encode_chat([{"role": "user", "content": text}]) for text in texts] for texts in TASKS.values()
    )
    drafting.generate(writing[:1], GREEDY.updated(max_new_tokens=16))  # a CPU records the draft's steps at first use
    tasks = {
        "rewriting": (rewriting, GREEDY),
        "free writing": (writing, GREEDY),
        "free writing, sampled": (writing[1:], GREEDY.updated(do_sample=True, temperature=0.7, seed=0)),
        "random tokens": (random_prompts(1, 128), GREEDY.updated(no_repeat_ngram_size=1, ignore_eos=True)),
    }
    figures: dict[str, float] = {}
    for task, (prompts, params) in tasks.items():
        figures |= _compare(task, plain, drafting, prompts, params)
    del drafting
    untrained = _warmed(assistant_model=random_model(AutoConfig.from_pretrained(model)), assistant_quantize="int4")
    return figures | _compare("untrained draft model", plain, untrained, [rewriting[1], writing[0]], GREEDY)


def _warmed(**drafts: Any) -> Generator:
    generator = Generator.from_pretrained(TARGET, max_length=LONGEST, **drafts, **TUNED)
    generator.warm_up([[0]], GREEDY)
    return generator


def _compare(
    task: str, plain: Generator, drafting: Generator, prompts: list[list[int]], params: SamplingParams
) -> dict[str, float]:
    before, times, texts = drafting.session.stats(), [0.0, 0.0], list[list[int]]()
    for prompt in prompts:
        for index, generator in enumerate((plain, drafting)):
            times[index] += seconds(partial(_generate, generator, prompt, params, texts))
    if texts[::2] != texts[1::2]:
        raise RuntimeError("drafting changed the output")
    after, tokens = drafting.session.stats(), sum(map(len, texts[::2]))
    accepted, drafted = after.accepted - before.accepted, after.drafted - before.drafted
    return {
        f"{task}: speed-up": times[0] / times[1],
        f"{task}: share of draft tokens accepted": accepted / max(drafted, 1),
        f"{task}: draft tokens for each new token": drafted / tokens,
        f"{task}: tokens/s without drafts": tokens / times[0],
    }


def _generate(generator: Generator, prompt: list[int], params: SamplingParams, texts: list[list[int]]) -> None:
    texts.append(generator.generate([prompt], params)[0].token_ids)
