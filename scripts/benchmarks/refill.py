"""A batch job whose outputs differ in length, beside padded batches in transformers.

Each prompt starts to count, and has an end string at a number that the model reaches after 8 to 256 tokens, with more
short outputs than long ones. Both run on the CPU at batch 8, after a warm-up. Ours has bf16 weights and use_hpu_graphs,
and runs all PROMPTS. transformers has float32 weights and, to save time, runs only the first SUBSET; a batch of it ends
when each of its rows has. Its time for all prompts is estimated as its time per step there, times the steps that padded
batches need for all of our outputs. Speeds count the tokens up to each end string.

The step ratios show refilling apart from the speed of a step. The least possible number of decode steps is that of
batches that are always full, and padded batches need as many as their longest rows. A first token needs none.
"""

import math
import random
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from optimum_gen import Generator, SamplingParams

PROMPTS = 200
SUBSET = 8
BATCH_SIZE = 8
SHORTEST, LONGEST = 8, 256
TOKENS_PER_NUMBER = 4  # a space, two digits and a comma

Case = tuple[str, str]  # a prompt and its end string


def make_cases() -> list[Case]:
    rng, cases = random.Random(0), []
    for _ in range(PROMPTS):
        last = rng.randint(15, 30)
        count = round(SHORTEST * (LONGEST / SHORTEST) ** (rng.random() ** 1.5) / TOKENS_PER_NUMBER)
        cases.append((" ".join(f"{number}," for number in range(last - 5, last + 1)), f" {last + count},"))
    return cases


def run_ours(model: str, cases: list[Case]) -> tuple[float, list[int], int]:
    """The seconds, each output's length, and the decode steps."""
    speed: dict[str, Any] = {"dtype": "bfloat16", "use_hpu_graphs": True, "bucket_size": 64, "bucket_internal": True}
    generator = Generator.from_pretrained(model, device="cpu", batch_size=BATCH_SIZE, **speed)
    params = [SamplingParams(max_new_tokens=LONGEST, end_strings=[end]) for _, end in cases]
    generator.warm_up([prompt for prompt, _ in cases], params)
    started = time.perf_counter()
    lengths = [len(each.token_ids) for each in generator.generate([prompt for prompt, _ in cases], params)]
    return time.perf_counter() - started, lengths, generator.session.stats().decode_steps


def padded_batch(model: Any, tokenizer: Any, cases: list[Case], most: int) -> int:
    """Returns the decode steps that it took."""
    inputs = tokenizer([prompt for prompt, _ in cases], padding=True, return_tensors="pt")
    width = inputs["input_ids"].shape[1]
    ended: set[int] = set()

    def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        for row, (_prompt, end) in enumerate(cases):
            if ids[row, -1] == tokenizer.eos_token_id or end in tokenizer.decode(ids[row, width:][-8:]):
                ended.add(row)
        return torch.tensor([row in ended for row in range(len(cases))])

    ids = model.generate(**inputs, max_new_tokens=most, do_sample=False, stopping_criteria=[has_ended])
    return ids.shape[1] - width - 1


def transformers_step_seconds(name: str, cases: list[Case]) -> float:
    model = AutoModelForCausalLM.from_pretrained(name).float()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    batches = [cases[start : start + BATCH_SIZE] for start in range(0, len(cases), BATCH_SIZE)]
    padded_batch(model, tokenizer, batches[0], most=2)
    started = time.perf_counter()
    steps = sum(padded_batch(model, tokenizer, batch, LONGEST) for batch in batches)
    return (time.perf_counter() - started) / steps


def measure(model: str) -> dict[str, float]:
    cases = make_cases()
    seconds, lengths, steps = run_ours(model, cases)
    least = max(math.ceil(sum(length - 1 for length in lengths) / BATCH_SIZE), max(lengths) - 1)
    padded = sum(max(lengths[start : start + BATCH_SIZE]) - 1 for start in range(0, len(lengths), BATCH_SIZE))
    ours, theirs = sum(lengths) / seconds, sum(lengths) / (padded * transformers_step_seconds(model, cases[:SUBSET]))
    return {
        "mean output tokens": sum(lengths) / len(lengths),
        "decode steps over the least possible": steps / least,
        "padded batches' steps over ours": padded / steps,
        "tokens per second": ours,
        "transformers tokens per second, estimated": theirs,
        "speed over transformers": ours / theirs,
    }
