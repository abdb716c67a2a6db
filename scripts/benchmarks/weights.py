"""Tokens per second at each weight size beside llama.cpp: bfloat16, int8 against Q8_0, and int4 against Q4_0.

The runs are those of `speed`: random prompts of 128 tokens and 128 greedy new tokens, end to end, in turns, best of
two. Each side quantizes the same bfloat16 weights with its own defaults. llama.cpp gets flash attention where a trial
finds it faster.

`--model random-3b` is a model of Llama 3.2 3B's shape with random weights, which no processor's cache holds. It reads
32 tokens and makes 32, once, and needs 20 GB of disk and 16 GB of memory.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from optimum_gen.loading.quantizing import save_quantized
from optimum_gen.loading.recipe import Recipe
from optimum_gen.loading.skeleton import meta_model
from optimum_gen.loading.source import Source

from . import _llama_cpp
from ._checkouts import ROOT, generating
from ._gguf import write_gguf
from ._timing import best_seconds, random_prompts

PEERS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
OURS, PEER, RANDOM_3B = "optimum_gen", "llama.cpp", "random-3b"
LLAMA_3B = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


def measure(model: str) -> dict[str, float]:
    tokens, rounds = (32, 1) if model == RANDOM_3B else (128, 2)
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = _write_random_3b(folder) if model == RANDOM_3B else model
        write_gguf(model, original := folder / "original.gguf")
        for size, peer_size in PEERS.items():
            checkpoint, file = model, original
            if size != "bf16":
                save_quantized(Source.from_pretrained(model), Recipe(size), folder / size)
                checkpoint, file = str(folder / size), _llama_cpp.quantized(original, peer_size)
            for rows in (1, 8):
                label, rates = f"{size}, batch {rows}", _rates(checkpoint, file, random_prompts(rows, tokens), rounds)
                figures |= {f"{label}: {name}, tokens/s": rate for name, rate in rates.items()}
                figures[f"{label}: over {PEER}'s {peer_size}"] = rates[OURS] / rates[PEER]
                if size != "bf16":
                    figures[f"{label}: over our bf16"] = rates[OURS] / figures[f"bf16, batch {rows}: {OURS}, tokens/s"]
    return figures


def _rates(checkpoint: str, file: Path, prompts: list[list[int]], rounds: int) -> dict[str, float]:
    new = len(prompts[0])
    with (
        generating(ROOT, checkpoint, prompts, new) as ours,
        _llama_cpp.loaded(file) as model,
        _llama_cpp.fastest_context(model, prompts, new) as peer,
    ):
        best = best_seconds({OURS: partial(ours, new), PEER: partial(peer.generate, prompts, new)}, rounds)
    return {name: len(prompts) * new / seconds for name, seconds in best.items()}


def _write_random_3b(folder: Path) -> str:
    (folder / "config.json").write_text(json.dumps(LLAMA_3B))
    shapes = {name: each.shape for name, each in meta_model(AutoConfig.from_pretrained(folder)).named_parameters()}
    torch.manual_seed(0)
    drawn = {
        shape: (torch.randn(shape) * 0.02 if len(shape) > 1 else torch.ones(shape)).bfloat16()
        for shape in dict.fromkeys(shapes.values())
    }
    save_file({name: drawn[shape].clone() for name, shape in shapes.items()}, folder / "model.safetensors")
    return str(folder)
