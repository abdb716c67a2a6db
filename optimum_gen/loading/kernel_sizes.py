"""The sizes at which a loaded model calls its device's norm, rotary and attention kernels."""

import torch

from optimum_gen.cache.specs import Latent, Recurrent, Stateless
from optimum_gen.devices.kernels import AttentionSize, KernelSizes, NormSize, RotarySize
from optimum_gen.layers.dense_attention import SINK_FEATURES
from optimum_gen.layers.norm import OffsetRMSNorm, WeightlessRMSNorm
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.family import Module


def kernel_sizes(decoder: Decoder) -> KernelSizes:
    dtype, sizes = decoder.device.dtype, KernelSizes(set(), set(), set())
    modules = list(decoder.model.modules())
    for module in modules:
        if "RMSNorm" in type(module).__name__ and (weight := getattr(module, "weight", None)) is not None:
            sizes.norms.add(NormSize(weight.shape[-1], torch.float32 if isinstance(module, OffsetRMSNorm) else dtype))
    norms_heads = any(isinstance(module, WeightlessRMSNorm) for module in modules)
    for layer, kind in zip(decoder.layers, decoder.architecture.layers, strict=True):
        if isinstance(kind.state, Stateless):
            continue
        if isinstance(kind.state, Recurrent):
            sizes.norms.add(NormSize(kind.state.key_dim, torch.float32))
            continue
        attention: Module = layer.get_submodule(decoder.family.attention)
        if norms_heads:
            sizes.norms.add(NormSize(attention.head_dim, dtype))
        if kind.rope is not None:
            width = 2 * len(kind.rope.frequencies)
            sizes.rotaries.add(RotarySize(attention.qkv_heads[0], width, kind.rope.interleaved))
        if attention.fuses_prompts or attention.has_large_scores:
            sizes.attentions.add(_attention_size(attention, isinstance(kind.state, Latent)))
    return sizes


def _attention_size(attention: Module, is_latent: bool) -> AttentionSize:
    heads, kv_heads, _ = attention.qkv_heads
    if is_latent:  # the kernel sees it expanded, to a key and a value for each head
        key_width = attention.qk_nope_head_dim + attention.qk_rope_head_dim
        return AttentionSize(heads, heads, max(key_width, attention.v_head_dim))
    width = attention.head_dim + (0 if attention.sinks is None else SINK_FEATURES)
    return AttentionSize(heads, kv_heads, width, attention.has_large_scores)
