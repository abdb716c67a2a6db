"""What the GPU sections share. Models have random bfloat16 weights, and each round has new random prompts.

The peer is transformers' `generate` with a static cache, its decode step compiled whole and replayed as a CUDA graph.
Each runner has a process of its own. They all load and compile at once, and are then timed one at a time.
"""

import contextlib
import gc
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig

from optimum_gen import Generator, SamplingParams

from ._timing import best_seconds, seconds

NEW_TOKENS, ROUNDS = 128, 2
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2048}
LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    **HEADS,
}
PEER = "transformers"


class Job(NamedTuple):
    rows: int
    way: str = "slots"  # or "pages", a kind of `quantize`, or PEER
    prompt: int = 128  # tokens

    def __str__(self) -> str:
        return f"{self.rows} x {self.prompt}, {self.way}"


class Seconds(NamedTuple):
    first: float  # for the first token of every row
    whole: float

    @property
    def step(self) -> float:
        return (self.whole - self.first) / (NEW_TOKENS - 1)


class Runner(NamedTuple):
    """One process. transformers takes long to compile, so each of its jobs should have a runner."""

    shape: dict[str, Any]
    jobs: Sequence[Job]


_runner: dict[str, Any] = {}  # in a runner's process: its model and its jobs


def time_runners(runners: Sequence[Runner]) -> list[dict[Job, Seconds]]:
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in runners]
        for preparing in [each.submit(_prepare, runner) for each, runner in zip(processes, runners, strict=True)]:
            preparing.result()
        return [process.submit(_time).result() for process in processes]


def figures_of(name: str, job: Job, times: Seconds) -> dict[str, float]:
    return {
        f"{name}, tokens/s": job.rows * NEW_TOKENS / times.whole,
        f"{name}, prompts, ms": 1e3 * times.first,
        f"{name}, step, ms": 1e3 * times.step,
    }


def _prepare(runner: Runner) -> None:
    torch.set_num_threads(1)  # the runners share the host's cores
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**runner.shape), dtype=torch.bfloat16).eval()
    if all(job.way != PEER for job in runner.jobs):
        # A Generator makes a copy of each layer, so one is enough here, which leaves room for the other runners.
        model.model.layers = torch.nn.ModuleList([model.model.layers[0]] * len(model.model.layers))
    _runner.update(model=model, jobs=runner.jobs)
    for job in runner.jobs:
        taken = seconds(partial(_warmed_up, model, job))
        print(f"{runner.shape['model_type']}, {job}: loaded, compiled and run in {taken:.0f} s", file=sys.stderr)
    _free_memory()


def _time() -> dict[Job, Seconds]:
    times = {job: _time_job(_runner["model"], job) for job in _runner["jobs"]}
    _free_memory()
    return times


def _time_job(model: Any, job: Job) -> Seconds:
    generate = _warmed_up(model, job)
    return Seconds(**best_seconds({"first": partial(generate, 1), "whole": partial(generate, NEW_TOKENS)}, ROUNDS))


def _warmed_up(model: Any, job: Job) -> Callable[[int], object]:
    """A function that makes so many new tokens for each row."""
    _free_memory()
    generate = _transformers(model, job) if job.way == PEER else _ours(model, job)
    generate(NEW_TOKENS)
    return generate


def _ours(model: Any, job: Job) -> Callable[[int], object]:
    ways: dict[str, dict[str, Any]] = {"slots": {}, "pages": {"cache_tokens": job.rows * (job.prompt + NEW_TOKENS)}}
    generator = Generator(model, device="cuda", batch_size=job.rows, **ways.get(job.way, {"quantize": job.way}))

    def generate(new_tokens: int) -> object:
        return generator.generate(_prompts(job).tolist(), SamplingParams(max_new_tokens=new_tokens, ignore_eos=True))

    return generate


def _transformers(model: Any, job: Job) -> Callable[[int], object]:
    settings = {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True, dynamic=False)}
    model.generation_config.eos_token_id = None

    def generate(new_tokens: int) -> object:
        return model.generate(_prompts(job).cuda(), max_new_tokens=new_tokens, do_sample=False, **settings).cpu()

    return generate


def _prompts(job: Job) -> torch.Tensor:
    return torch.randint(100, 40_000, (job.rows, job.prompt))


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
