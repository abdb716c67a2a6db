"""Tiny random models of every registered family. They need no download."""

import copy
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from optimum_gen.model import registry
from optimum_gen.model.family import Family, find_module

# Sizes that divide evenly by few things, so that padding and splitting across ranks are put to work.
DIMENSIONS: dict[str, Any] = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def tiny_variants() -> list[tuple[str, str]]:
    """Each (model_type, variant) that a family lists."""
    return [(name, variant) for name in registry.model_types() for variant in registry.find_family(name).variants]


def tiny_model(model_type: str, variant: str | None = None, seed: int = 0, **overrides: Any) -> Any:
    """A float32 transformers model whose biases are not zero, and whose weights are large enough for context to count.

    `variant` is one of the family's, by default its first.
    """
    attention = _fields(model_type, variant, overrides).get("attn_implementation", "eager")
    return random_model(tiny_config(model_type, variant, **overrides), seed, attention)


def tiny_config(model_type: str, variant: str | None = None, **overrides: Any) -> Any:
    fields = _fields(model_type, variant, overrides)
    fields.pop("attn_implementation", None)
    return AutoConfig.for_model(model_type, **fields)


def _fields(model_type: str, variant: str | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """A deep copy, since configs edit the dictionaries that they are given."""
    variants = registry.find_family(model_type).variants
    return copy.deepcopy({**DIMENSIONS, **variants[variant or next(iter(variants))], **overrides})


def ascii_tokenizer() -> Any:
    """For the tiny models: a token's id is its character's code, except that EOS is theirs."""
    pieces = {"</s>" if code == DIMENSIONS["eos_token_id"] else chr(code): code for code in range(128)}
    backend = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def random_model(config: Any, seed: int = 0, attention: str = "eager") -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # transformers draws some vectors itself, and ranks must agree
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model = randomized(model, seed)
    if config.model_type in registry.model_types():
        _shrink_unscaled_queries(model, registry.find_family(config.model_type))
    return model


def _shrink_unscaled_queries(model: Any, family: Family) -> None:
    """Where scores are not scaled, training makes queries small. Random ones would magnify every rounding error."""
    architecture = family.architecture(model.config)
    for layer, kind in zip(model.get_submodule(family.layers), architecture.layers, strict=True):
        last = find_module(layer, f"{family.attention}.q_norm") or find_module(layer, f"{family.attention}.q_proj")
        if kind.scale == 1.0 and last is not None:
            last.weight.mul_(kind.state.shard(architecture.shard(0, 1)).head_dim ** -0.5)


def randomized(model: Any, seed: int = 0) -> Any:
    """Draws all that a checkpoint stores. A fresh model's zero biases and neutral norms would hide mistakes."""
    model.float().eval().requires_grad_(False)
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # transformers 5's grouped kernel refuses these odd widths
    random, stored = torch.Generator().manual_seed(seed), model.state_dict()
    buffers = [(name, each) for name, each in model.named_buffers() if name in stored and each.is_floating_point()]
    width = model.config.get_text_config().hidden_size
    for name, tensor in [*model.named_parameters(), *buffers]:
        noise = torch.randn(tensor.shape, generator=random)
        if tensor.dim() > 1 and not name.endswith("norm.weight"):
            tensor.copy_(noise * 1.5 * width**-0.5)
        else:  # norm weights and other scales stay near their own neutral value
            tensor.copy_(noise * 0.2 + (0 if name.endswith("bias") else tensor))
    return registry.mend_reference(model)
