"""Gemma 4's text model. Its global layers have larger heads than its windowed ones.

The small models' last layers read the cache of earlier ones, and each of their layers has an embedding of its own.

Those embeddings are whole on every rank, and are not quantized. A cache that later layers read stays out of FP8.
"""

from dataclasses import replace

import torch
from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.specs import KeyValue
from optimum_gen.errors import InputError
from optimum_gen.layers.attention import attend, attend_shared, per_head
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.routers import Router
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, layer_windows, read_rope
from optimum_gen.model.family import Architecture, AttentionKind, Module, require

from . import gemma, llama

NEEDS_TRANSFORMERS = "5.15"  # earlier releases describe its layers without `per_layer_config`
# The shared block's names, and where checkpoints keep those weights.
STORED_AS = {
    ".moe.gate.": ".router.proj.",
    ".moe.router_scale": ".router.scale",
    ".moe.per_expert_scale": ".router.per_expert_scale",
    ".moe.experts.": ".experts.",
}


def mixture(config: Config) -> Mixture:
    return Mixture(
        layers=range(config.num_hidden_layers),
        experts=config.num_experts,
        top_k=config.top_k_experts,
        hidden_size=config.hidden_size,
        width=config.moe_intermediate_size,
        activation=config.hidden_activation,
        router=Router(norm_eps=config.rms_norm_eps, scales_experts=True),
    )


def cache_sources(config: Config) -> list[int | None]:
    """Each of the last `num_kv_shared_layers` reads the latest layer of its type that has a cache."""
    owners = max(config.num_hidden_layers - config.num_kv_shared_layers, 0)
    latest = {kind: index for index, kind in enumerate(config.layer_types[:owners])}
    if latest.keys() != set(config.layer_types):
        raise InputError(f"This {config.model_type} config's num_kv_shared_layers leaves a layer no cache to read.")
    return [None if index < owners else latest[kind] for index, kind in enumerate(config.layer_types)]


def architecture(config: Config) -> Architecture:
    if config.use_bidirectional_attention != "vision":  # which changes nothing for text
        require(config, use_bidirectional_attention=None)
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
        require(config, vocab_size_per_layer_input=config.vocab_size)
    layers = []
    for index, (window, source) in enumerate(zip(layer_windows(config), cache_sources(config), strict=True)):
        own = config.per_layer_config[index]
        rope = read_rope(own, config.rope_parameters[config.layer_types[index]])
        layers.append(AttentionKind(rope, window, 1.0, state=KeyValue(own.num_key_value_heads, own.head_dim, source)))
    return replace(
        llama.architecture(config.per_layer_config[0], kind=layers[0]),
        layers=layers,
        mixture=mixture(config) if config.enable_moe_block else None,
        logit_cap=config.final_logit_softcapping,
        sums_per_layer=3 if config.enable_moe_block else 2,
    )


def layer_inputs(model: Module, step: Step, hidden: Tensor) -> list[Tensor]:
    text = model.model
    if not (width := text.hidden_size_per_layer_input):
        return []
    projected = text.per_layer_model_projection(hidden) * hidden.shape[-1] ** -0.5
    projected = text.per_layer_projection_norm(projected.unflatten(-1, (-1, width))).flatten(2)
    both = projected + text.embed_tokens_per_layer(step.tokens) * width**0.5
    return [own * 0.5**0.5 for own in both.split(width, dim=-1)]  # no views, which a Gaudi graph would keep


def layer(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    attended = self.sum_ranks(self.self_attn(self.input_layernorm(hidden), step, pair))
    hidden = hidden + self.post_attention_layernorm(attended)
    hidden = hidden + self.post_feedforward_layernorm(feed_forward(self, hidden, step))
    if step.layer_input is not None:
        added = self.per_layer_projection(self.act_fn(self.per_layer_input_gate(hidden)) * step.layer_input)
        hidden = hidden + self.post_per_layer_input_norm(added)
    return hidden * self.layer_scalar


def feed_forward(layer: Module, hidden: Tensor, step: Step) -> Tensor:
    dense = layer.mlp(layer.pre_feedforward_layernorm(hidden))
    if not layer.enable_moe_block:
        return layer.sum_ranks(dense)
    routed = layer.moe(layer.pre_feedforward_layernorm_2(hidden), step, hidden)  # the router has its own norm
    dense, routed = layer.sum_ranks(torch.stack((dense, routed))).unbind()
    return layer.post_feedforward_layernorm_1(dense) + layer.post_feedforward_layernorm_2(routed)


def attention(self: Module, hidden: Tensor, step: Step, pair: Pair) -> Tensor:
    query = self.q_norm(per_head(self, self.q_proj(hidden)))
    if self.is_kv_shared_layer:
        return self.o_proj(attend_shared(self, query, step, pair))
    key = per_head(self, self.k_proj(hidden))
    value = key if self.v_proj is None else per_head(self, self.v_proj(hidden))
    return self.o_proj(attend(self, query, self.k_norm(key), self.v_norm(value), step, pair))


def stored_names(name: str) -> list[str]:
    return [next((name.replace(ours, theirs) for ours, theirs in STORED_AS.items() if ours in name), name)]


PATTERN = ["sliding_attention", "full_attention"]
TINY = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 6, "final_logit_softcapping": 5.0}
SHARING = {"num_hidden_layers": 5, "layer_types": PATTERN[:1] + PATTERN * 2, "num_kv_shared_layers": 2}
EMBEDDINGS = {"hidden_size_per_layer_input": 48, "vocab_size_per_layer_input": 300}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 28}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}

FAMILY = replace(
    llama.FAMILY,
    architecture=architecture,
    plain_elsewhere=("experts",),
    embed=gemma.embed,
    layer_inputs=layer_inputs,
    moe="moe",
    forwards={"": layer, "self_attn": attention, "mlp": llama.mlp},
    stored_names=stored_names,
    buffers=("layer_scalar",),
    per_layer_fields=("head_dim", "num_key_value_heads"),
    spare_tensors=r"\.self_attn\.[kv]_(proj|norm)\.",  # released for the layers that read another's cache, too
    variants={
        "shared_caches": {**TINY, **SHARING, **EMBEDDINGS, "use_double_wide_mlp": True},
        "experts": {**TINY, **EXPERTS, **KEYS_AS_VALUES, "layer_types": PATTERN, "hidden_size_per_layer_input": 0},
    },
)
