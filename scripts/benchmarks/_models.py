"""The models that are timed, and the folder that keeps those which are slow to make."""

import json
import math
import random
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
KEPT = (ROOT / ".benchmark").resolve()
STAMP = "finished"  # a file that a kept folder gets last

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
RANDOM_3B, RANDOM_MAMBA = "random-3b", "random-mamba"
RANDOM_DELTA_NET, RANDOM_LATENT = "random-delta-net", "random-latent"
RANDOM_CONFIGS: dict[str, dict[str, Any]] = {
    # Llama 3.2 3B, which no processor's cache holds.
    RANDOM_3B: {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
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
    },
    # A dense Granite 4 hybrid of about 200 M weights.
    RANDOM_MAMBA: {
        "model_type": "granitemoehybrid",
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_hidden_layers": 16,
        "layer_types": (["mamba"] * 7 + ["attention"]) * 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
        "position_embedding_type": "nope",
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    # Eight layers like those of a small Qwen3.5.
    RANDOM_DELTA_NET: {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 8,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    # Six layers of DeepSeek-V2-Lite's attention, with a small MLP in place of its experts.
    RANDOM_LATENT: {
        "model_type": "deepseek_v3",
        "hidden_size": 2048,
        "intermediate_size": 2816,
        "num_hidden_layers": 6,
        "first_k_dense_replace": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "vocab_size": 16384,
    },
}
WEIGHT_SPREAD = 0.02


@cache
def checkpoint(model: str) -> Path:
    """The folder of a model that is named by its folder, its name on the Hub, or a key of RANDOM_CONFIGS."""
    if model in RANDOM_CONFIGS:
        config = RANDOM_CONFIGS[model]
        return kept_folder(model, "checkpoint", partial(_write_random, config), json.dumps(config))
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "model*.safetensors"]))


def kept_folder(model: str, name: str, write: Callable[[Path], None], version: str = "") -> Path:
    """A folder that `write` fills, unless an earlier run has done so at this version."""
    folder = KEPT / Path(model).name / name
    stamp = folder / STAMP
    if not stamp.exists() or stamp.read_text() != version:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(folder)
        stamp.write_text(version)
    return folder


def _write_random(config: dict[str, Any], folder: Path) -> None:
    """No two matrices are equal, since a runner may keep equal ones only once."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig

    from optimum_gen.diagnostics.tiny import ascii_tokenizer
    from optimum_gen.loading.skeleton import meta_model

    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    ascii_tokenizer().save_pretrained(folder)
    shapes = {name: each.shape for name, each in meta_model(AutoConfig.from_pretrained(folder)).named_parameters()}
    # Each matrix is another window on one pool of numbers, which is much faster than drawing them all.
    torch.manual_seed(0)
    pool = torch.randn(max(map(math.prod, shapes.values())) + len(shapes), dtype=torch.bfloat16).mul_(WEIGHT_SPREAD)
    tensors = {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            start = random.Random(name).randrange(len(pool) - shape.numel())
            tensors[name] = pool[start : start + shape.numel()].view(shape).clone()
        else:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
