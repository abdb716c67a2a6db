"""Decode speed at batch 1 on a real mixture-of-experts model, beside transformers in its better dtype.

Ours has bf16 weights and use_hpu_graphs. After a warm-up, each runner makes 1 and then 1 + NEW_TOKENS greedy tokens
from the same prompt; the difference in time is that of the decode steps. The best of REPEATS runs of each counts.
"""

import gc
import timeit
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from optimum_gen import Generator, SamplingParams

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The history of the printing press begins"
NEW_TOKENS = 32
REPEATS = 2


def decode_speed(generate: Callable[[int], object]) -> float:
    def seconds(new_tokens: int) -> float:
        return min(timeit.repeat(lambda: generate(new_tokens), repeat=REPEATS, number=1))

    generate(2)
    return NEW_TOKENS / (seconds(1 + NEW_TOKENS) - seconds(1))


def our_speed(prompt: list[int]) -> float:
    generator = Generator.from_pretrained(
        MODEL, device="cpu", dtype="bfloat16", use_hpu_graphs=True, max_length=len(prompt) + 1 + NEW_TOKENS
    )
    return decode_speed(
        lambda count: generator.generate([prompt], SamplingParams(max_new_tokens=count, ignore_eos=True))
    )


def transformers_speed(prompt: list[int], dtype: torch.dtype) -> float:
    gc.collect()  # the previous runner's weights
    model, ids = AutoModelForCausalLM.from_pretrained(MODEL).to(dtype), torch.tensor([prompt])
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return decode_speed(lambda count: model.generate(ids, max_new_tokens=count, min_new_tokens=count, **settings))


def measure(model: str) -> dict[str, float]:
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)
    ours = our_speed(prompt)
    bfloat16, float32 = (transformers_speed(prompt, dtype) for dtype in (torch.bfloat16, torch.float32))
    return {
        "ours, tokens/s": ours,
        "transformers in bf16, tokens/s": bfloat16,
        "transformers in float32, tokens/s": float32,
        "ours over the better transformers": ours / max(bfloat16, float32),
    }
