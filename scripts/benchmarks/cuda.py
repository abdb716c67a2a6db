"""Decode speed on a GPU at batch 1: a random bfloat16 model of StarCoder2-15b's shape, 128 tokens in and 128 out.

The peer is transformers with a compiled static cache. The bandwidth is what a plain sum over device memory reaches.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen import Generator, SamplingParams

from ._timing import best_seconds, random_prompts

SHAPE = {
    "num_hidden_layers": 40,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_attention_heads": 48,
    "num_key_value_heads": 4,
    "vocab_size": 49152,
}
NEW = 128


def measure(model: str) -> dict[str, float]:
    if not torch.cuda.is_available():
        print("This section needs a GPU.", file=sys.stderr)
        return {}
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        plain = AutoModelForCausalLM.from_config(AutoConfig.for_model("starcoder2", **SHAPE)).eval()
    torch.set_default_dtype(torch.float32)
    generator = Generator(plain, device="cuda", use_hpu_graphs=True, use_flash_attention=True)
    prompts, block = random_prompts(1, 128), torch.ones(2**30, device="cuda")
    ids = torch.tensor(prompts, device="cuda")

    def ours(new_tokens: int) -> None:
        generator.generate(prompts, SamplingParams(max_new_tokens=new_tokens, ignore_eos=True))

    lengths = {"max_new_tokens": NEW, "min_new_tokens": NEW}
    runs: dict[str, Callable[[], Any]] = {
        "ours": partial(ours, NEW),
        "prompt": partial(ours, 1),
        "transformers": lambda: plain.generate(ids, cache_implementation="static", **lengths).cpu(),
        "read": lambda: block.sum().item(),
    }
    best = best_seconds(runs, rounds=4)
    read_per_second = 2 * plain.num_parameters() * (NEW - 1) / (best["ours"] - best["prompt"])
    return {
        "optimum_gen, tokens/s": NEW / best["ours"],
        "transformers compiled, tokens/s": NEW / best["transformers"],
        "over transformers": best["transformers"] / best["ours"],
        "decode's share of the bandwidth": read_per_second / (block.nbytes / best["read"]),
    }
