"""The least that a model's step costs on a CPU: the bytes that it reads, and the products of a prompt."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from optimum_gen.loading.skeleton import meta_model


def weight_bytes(model: Any, rows: int = 1) -> float:
    """The bytes of a loaded model's packed weights that a decode step reads, if all experts are equally likely."""
    embedding = model.get_input_embeddings()
    total = 0.0
    for path, module in model.named_modules():
        size = 0.0 if module is embedding else sum(each.nbytes for each in module.parameters(recurse=False))
        if ".experts." in path:
            experts = model.get_submodule(path.partition(".experts.")[0]).experts
            size *= 1 - (1 - model.config.num_experts_per_tok / len(experts)) ** rows
        total += size
    return total


def least_prompt_seconds(folder: Path, tokens: int, peaks: dict[str, float], has_integer_weights: bool) -> float:
    """The time of a prompt's products at the processor's peak. Only the last token goes through the head."""
    config = AutoConfig.from_pretrained(folder)
    linear = 2 * (_weights_per_token(config) * tokens + config.hidden_size * config.vocab_size)
    attention = _attention_width(config) * tokens * (tokens + 1)
    float_peak = peaks.get("bfloat16", peaks["float32"])
    linear_peak = peaks.get("int8", float_peak) if has_integer_weights else float_peak
    return linear / linear_peak + attention / float_peak


def _weights_per_token(config: Any) -> float:
    total = 0.0
    for name, weight in meta_model(config).named_parameters():
        if ".layers." not in name or "conv" in name:
            continue
        if weight.dim() == 2:
            total += weight.numel()
        elif weight.dim() == 3:  # stacked experts
            total += weight[0].numel() * config.num_experts_per_tok
    return total


def _attention_width(config: Any) -> int:
    """The products that one query needs with one earlier position, over all layers and heads."""
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    layers = sum(kind in ("attention", "full_attention") for kind in kinds)
    if hasattr(config, "kv_lora_rank"):
        per_head = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    else:
        per_head = 2 * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    return layers * config.num_attention_heads * per_head
