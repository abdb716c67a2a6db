"""A job, the server and lm-eval.

A job and the server are set against one greedy call of `generate` on prompts of the same lengths, at the same batch
size. Each runs once. A job's figure is its own throughput line, which covers tokenizing and writing but not loading.
The server is a process on loopback, and streams to as many clients as there are rows. Those share its cores.

lm-eval is set against the harness's own `hf` model in bfloat16, at the same batch size, after a warm-up. Its tokens are
those of the answers.
"""

import contextlib
import io
import json
import random
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from optimum_gen import SamplingParams
from optimum_gen.cli.main import main

from .._process import our_command, running_server
from .._timing import PLAIN, best_seconds, seconds
from .._traffic import Client
from .common import Bench, Group, Row
from .decoding import SCHEMA

ROWS, NEW_TOKENS = 8, 32
COUNTS = (8, 40)  # of prompts
PROMPT_LENGTHS = (10, 90)
NO_SPECULATION = "--prompt_lookup_num_tokens=0"
QUESTIONS = 8
GOODS = ("apples", "bricks", "candles", "lanterns", "blankets", "tickets")


def job(bench: Bench) -> Iterator[Row]:
    ways = {
        "greedy": ["--ignore_eos"],
        "sampled JSON": ["--do_sample", f"--json_schema={json.dumps(SCHEMA)}"],
    }
    for count in COUNTS:
        texts = bench.generator(ROWS).tokenizer.batch_decode(_mixed_prompts(bench, count))
        reference = _python_rate(bench, count)
        for way, flags in ways.items():
            rate = _job_rate(bench.model, texts, flags)
            yield Row(f"a job, {way}, {count} prompts", rate, rate / reference, "Python")


def server(bench: Bench) -> Iterator[Row]:
    schema = {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}
    ways: dict[str, dict[str, Any]] = {
        "greedy": {},
        "top-p with log-probabilities": {"temperature": 0.8, "top_p": 0.9, "logprobs": 5},
        "JSON schema": {"response_format": schema, "ignore_eos": False},
    }
    command = [*our_command(bench.model, batch_size=ROWS, max_length=128), NO_SPECULATION, "--no-prefix_caching"]
    with running_server(command) as (port, _), ThreadPoolExecutor(ROWS) as pool:
        client = Client(port, "features", scale=1)

        def ask(prompts: list[list[int]], fields: dict[str, Any]) -> None:
            list(pool.map(partial(client.stream, new=NEW_TOKENS, **fields), prompts))

        for fields in ways.values():
            client.stream(client.prompt(8), 4, **fields)
        for count in COUNTS:
            prompts, reference = _mixed_prompts(bench, count), _python_rate(bench, count)
            for way, fields in ways.items():
                rate = count * NEW_TOKENS / seconds(partial(ask, prompts, fields))
                yield Row(f"the server, {way}, {count} requests", rate, rate / reference, "Python")


def lm_eval(bench: Bench) -> Iterator[Row]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from optimum_gen.evaluation import OptimumGenLM

    def requests(kind: str, shots: int, count: int, seed: int) -> list[Instance]:
        questions = [_question_with_examples(random.Random(f"{seed} {index}"), shots) for index in range(count)]
        if kind == "loglikelihood":
            return [Instance(kind, {}, (text, answer), 0) for text, answers in questions for answer in answers]
        settings = {"until": ["\n\n"], "max_gen_toks": NEW_TOKENS}
        return [Instance(kind, {}, (text, settings), 0) for text, _ in questions]

    ours = OptimumGenLM(bench.model, batch_size=ROWS, **PLAIN)
    peer = HFLM(bench.model, device="cpu", dtype="bfloat16", batch_size=ROWS)
    for kind, shots in (("loglikelihood", 0), ("loglikelihood", 5), ("generate_until", 5)):
        for lm in (ours, peer):
            getattr(lm, kind)(requests(kind, shots, 1, seed=1), disable_tqdm=True)
        asked = requests(kind, shots, QUESTIONS, seed=0)
        answers: list[Any] = []
        our_seconds = seconds(partial(_ask, ours, kind, asked, answers))
        peer_seconds = seconds(partial(_ask, peer, kind, asked, []))
        texts = [request.args[1] for request in asked] if kind == "loglikelihood" else answers
        tokens = sum(len(ours.tok_encode(text, add_special_tokens=False)) for text in texts)
        yield Row(f"lm-eval, {kind}, {shots}-shot", tokens / our_seconds, peer_seconds / our_seconds, "its hf model")


GROUPS: dict[str, Group] = {each.__name__: each for each in (job, server, lm_eval)}


def _mixed_prompts(bench: Bench, count: int) -> list[list[int]]:
    rng = random.Random(0)
    return [prompt[: rng.randint(*PROMPT_LENGTHS)] for prompt in bench.prompts(count, max(PROMPT_LENGTHS))]


def _python_rate(bench: Bench, count: int) -> float:
    params = SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    run = partial(bench.generator(ROWS).generate, _mixed_prompts(bench, count), params)
    rounds = 2 if count <= ROWS else 1  # the small one comes first, and builds the graphs
    return count * NEW_TOKENS / best_seconds({"Python": run}, rounds)["Python"]


def _job_rate(model: str, texts: list[str], flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as report:
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        files = [f"--prompt_file={prompts}", f"--output_file={folder}/results.jsonl"]
        shapes = [f"--batch_size={ROWS}", f"--max_new_tokens={NEW_TOKENS}"]
        main(["generate", model, "--device=cpu", "--bf16", NO_SPECULATION, *files, *shapes, *flags])
    if not (found := re.search(r"= (\S+) tokens/second", report.getvalue())):
        raise RuntimeError("The job failed.")
    return float(found[1])


def _ask(lm: Any, kind: str, requests: list[Any], answers: list[Any]) -> None:
    answers.extend(getattr(lm, kind)(requests, disable_tqdm=True))


def _question_with_examples(rng: random.Random, shots: int) -> tuple[str, list[str]]:
    *examples, (text, answers) = (_question(rng) for _ in range(shots + 1))
    return "".join(f"{asked}{choices[0]}\n\n" for asked, choices in examples) + text, answers


def _question(rng: random.Random) -> tuple[str, list[str]]:
    """Its text, and four answers of which the first is right."""
    goods, stock, sold = rng.choice(GOODS), rng.randint(50, 99), rng.randint(10, 40)
    text = f"Question: A shop had {stock} {goods} on Monday and sold {sold} of them. How many were left?\nAnswer:"
    return text, [f" There were {stock - sold + slip} {goods} left." for slip in (0, 1, -2, 10)]
