"""The shapes of real models, and how a few of their layers stand for all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

Layers = tuple[str, ...]
FULL, WINDOWED, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
DENSE = "dense"  # full attention and no experts, in a model whose later layers have them
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}


@dataclass(frozen=True)
class Model:
    """`blocks` says how often each run of layers occurs. `fields` are those of its config that decide sizes."""

    blocks: dict[Layers, int]
    fields: dict[str, Any] = field(repr=False)
    quantization: dict[str, Any] | None = None
    ranks: int = 1

    @property
    def experts(self) -> int | None:
        names = ("num_experts", "num_local_experts", "n_routed_experts")
        return next((self.fields[name] for name in names if name in self.fields), None)

    def samples(self) -> Iterator[tuple[Layers, int]]:
        """Short models, each with a factor. Whatever adds up over layers is the weighted sum of theirs."""
        repeats = {block: count - 1 for block, count in self.blocks.items() if count > 1}
        yield sum(self.blocks, ()), 1 - sum(repeats.values())
        for repeated, factor in repeats.items():
            yield sum((block * 2 if block == repeated else block for block in self.blocks), ()), factor

    def config_fields(self, layers: Layers) -> dict[str, Any]:
        fields = {"tie_word_embeddings": False, "max_position_embeddings": 131072, **self.fields}
        fields["num_hidden_layers"] = len(layers)
        if DENSE in layers:
            fields["first_k_dense_replace"] = layers.count(DENSE)
        elif set(layers) != {FULL}:
            fields["layer_types"] = list(layers)
        return fields


def _fields(model_type: str, vocab: int, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any) -> Any:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner}
    return {"model_type": model_type, **sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


_LLAMA_8B = _fields("llama", 128256, 4096, 14336, 32, 8, head_dim=128)
_QWEN3_MOE = _fields("qwen3_moe", 151936, 2048, 6144, 32, 4, head_dim=128)
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_DEEPSEEK = _fields("deepseek_v3", 129280, 7168, 18432, 128, 128, q_lora_rank=1536, kv_lora_rank=512)
_DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_group": 8, "topk_group": 4}
_DEEPSEEK |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_GPT_OSS = _fields("gpt_oss", 201088, 2880, 2880, 64, 8, head_dim=64, sliding_window=128, num_experts_per_tok=4)
_GEMMA = _fields("gemma3_text", 262208, 5376, 21504, 32, 16, head_dim=128, sliding_window=1024)
_DELTA_NET = _fields("qwen3_5_text", 248320, 5120, 17408, 24, 4, head_dim=256, linear_conv_kernel_dim=4)
_DELTA_NET |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
_DELTA_NET |= {"linear_num_value_heads": 48, "linear_value_head_dim": 128}

MODELS = {
    "llama-3.1-8b": Model({(FULL,): 32}, _LLAMA_8B),
    "llama-3.1-70b": Model({(FULL,): 80}, _fields("llama", 128256, 8192, 28672, 64, 8, head_dim=128), ranks=4),
    "llama-two-layers": Model({(FULL, FULL): 1}, _LLAMA_8B),
    "qwen3-30b-a3b": Model({(FULL,): 48}, _QWEN3_MOE),
    "deepseek-v3-fp8": Model({(DENSE,): 3, (FULL,): 58}, _DEEPSEEK, FP8, ranks=8),
    "gpt-oss-120b": Model({(WINDOWED, FULL): 18}, _GPT_OSS | {"num_local_experts": 128}, MXFP4),
    "gpt-oss-20b": Model({(WINDOWED, FULL): 12}, _GPT_OSS | {"num_local_experts": 32}, MXFP4),
    "gemma-3-27b": Model({(WINDOWED,): 52, (FULL,): 10}, _GEMMA | {"tie_word_embeddings": True}),
    "qwen3.5-27b": Model({(RECURRENT,): 48, (FULL,): 16}, _DELTA_NET),
}
MODELS |= {f"{name}-fp8": replace(MODELS[name], quantization=FP8) for name in ("llama-3.1-8b", "qwen3-30b-a3b")}
