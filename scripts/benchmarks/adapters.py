"""Speed with four LoRA adapters in one batch over speed with none loaded: batch 8, bf16, tuned, best of three.

The adapters are random, of rank 16, on every linear layer but the head, and each serves two rows. Decode speed is
taken from the difference between runs of 1 and of 1 + NEW_TOKENS tokens.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from optimum_gen import Generator, SamplingParams
from optimum_gen.loading.build import build_skeleton

from ._timing import TUNED, best_seconds, random_prompts

ADAPTERS, RANK, ROWS, PROMPT_TOKENS, NEW_TOKENS = 4, 16, 8, 32, 64


def write_adapter(model: str, folder: Path, seed: int) -> Path:
    skeleton, _ = build_skeleton(AutoConfig.from_pretrained(model))
    noise, tensors = partial(torch.randn, generator=torch.Generator().manual_seed(seed)), {}
    for path, module in skeleton.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not skeleton.get_output_embeddings():
            tensors[f"base_model.model.{path}.lora_A.weight"] = 0.02 * noise(RANK, module.in_features)
            tensors[f"base_model.model.{path}.lora_B.weight"] = 0.02 * noise(module.out_features, RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}))
    return folder


def measure(model: str) -> dict[str, float]:
    options: dict[str, Any] = TUNED | {"batch_size": ROWS, "max_length": PROMPT_TOKENS + 1 + NEW_TOKENS}
    with tempfile.TemporaryDirectory() as root:
        folders = {str(seed): write_adapter(model, Path(root, str(seed)), seed) for seed in range(ADAPTERS)}
        mixed = Generator.from_pretrained(model, adapters=folders, **options)
    plain, prompts = Generator.from_pretrained(model, **options), random_prompts(ROWS, PROMPT_TOKENS)

    def run(generator: Generator, count: int) -> list[list[int]]:
        names = [str(row % ADAPTERS) if generator is mixed else None for row in range(ROWS)]
        each = [SamplingParams(max_new_tokens=count, ignore_eos=True, adapter=name) for name in names]
        return [completion.token_ids for completion in generator.generate(prompts, each)]

    if run(mixed, 1 + NEW_TOKENS) == run(plain, 1 + NEW_TOKENS):
        raise RuntimeError("the adapters changed nothing")
    generators = {"no adapters": plain, "four adapters": mixed}
    runs = {f"{name} {n}": partial(run, each, n) for name, each in generators.items() for n in (1, 1 + NEW_TOKENS)}
    best = best_seconds(runs, rounds=3)
    without, with_four = (ROWS * NEW_TOKENS / (best[f"{n} {1 + NEW_TOKENS}"] - best[f"{n} 1"]) for n in generators)
    return {
        "no adapters, tokens/s": without,
        "four adapters, tokens/s": with_four,
        "decode: four adapters over none": with_four / without,
        "prompts: four adapters over none": best["no adapters 1"] / best["four adapters 1"],
    }
