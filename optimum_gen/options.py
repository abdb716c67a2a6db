"""How a model is run. Each field has the name of its command-line flag."""

import dataclasses
import difflib
from dataclasses import dataclass
from typing import Any

from optimum_gen.errors import InputError, require_integer

DEVICES = ("hpu", "cpu", "cuda")
DTYPES = ("float32", "bfloat16", "float16")
PARALLEL_STRATEGIES = ("none", "tp", "ep")
# What to do in place of a keyword of vLLM or transformers. The nearest of our names would mislead.
ELSEWHERE = {
    "Use max_length.": ("max_model_len", "max_seq_len"),
    "Use batch_size.": ("max_num_seqs", "max_batch_size"),
    "Use prefill_chunk.": ("max_num_batched_tokens", "enable_chunked_prefill"),
    "Use model_revision, with from_pretrained.": ("revision", "model_revision"),
    "Use token, with from_pretrained.": ("hf_token", "use_auth_token", "token"),
    "Give it to from_pretrained.": ("subfolder", "trust_remote_code", "trust_remote_code_tokenizer"),
    "Use device. For several cards, start the script with gaudi_spawn.py.": ("device_map", "max_memory"),
    "Start the script with gaudi_spawn.py --world_size N.": ("tensor_parallel_size", "tp_size", "tp_plan"),
    "Use parallel_strategy='ep'.": ("enable_expert_parallel",),
    "Use use_flash_attention.": ("attn_implementation", "use_flash_attention_2"),
    "Graphs are off unless use_hpu_graphs or torch_compile is given.": ("enforce_eager", "compilation_config"),
    "The cache's size follows batch_size and max_length.": ("gpu_memory_utilization", "block_size", "swap_space"),
    "Use quant_config, for FP8.": (
        *("quantization", "quantization_config", "kv_cache_dtype", "load_in_8bit", "load_in_4bit"),
    ),
    "Use peft_model.": ("enable_lora", "adapter_name", "adapter_kwargs"),
    "Use prompt_lookup_num_tokens.": ("speculative_config",),
    "Give tokenizer a tokenizer that you loaded.": ("tokenizer_mode", "tokenizer_revision", "use_fast"),
    "Set the variable HF_HUB_CACHE.": ("cache_dir", "download_dir"),
    "Set the variable HF_HUB_OFFLINE=1.": ("local_files_only",),
    "Give it to SamplingParams.": ("seed", "temperature", "top_p", "top_k", "do_sample", "max_new_tokens"),
    "Give Generator a model that you loaded with it.": ("config", "hf_overrides", "rope_scaling", "variant"),
    "Drop it: this is always so.": ("low_cpu_mem_usage", "use_cache", "use_safetensors", "weights_only"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Generator`; docs/python-api.md describes each."""

    device: str | None = None
    dtype: str | None = None  # float32; bfloat16 on several Gaudi cards; "auto" for the checkpoint's own
    parallel_strategy: str = "none"
    peft_model: str | None = None
    quant_config: str | None = None  # QUANT_CONFIG by default; "" for none
    allow_optimum_habana: bool = False  # it patches transformers globally, so only a command may allow it
    count_expert_load: bool = False
    verbose: bool = False

    batch_size: int = 1
    max_length: int | None = None
    max_length_cap: int | None = None  # stands in for max_length, but gives way to a shorter context
    prefill_chunk: int | None = None
    bucket_size: int = -1
    bucket_internal: bool = False
    reuse_cache: bool = False
    prompt_lookup_num_tokens: int = 0
    use_kv_cache: bool = True  # always in effect
    trim_logits: bool = True  # always in effect

    use_hpu_graphs: bool = False
    limit_hpu_graphs: bool = False
    max_graphs: int | None = None
    torch_compile: bool = False
    force_static_compile: bool = False
    cache_size_limit: int | None = None
    dynamo_specialize_float: bool = False
    recipe_cache: str | None = None

    use_flash_attention: bool | None = None  # None: fused for prompts on Gaudi, and nowhere else
    flash_attention_recompute: bool = False
    flash_attention_causal_mask: bool = False
    flash_attention_fast_softmax: bool = False
    attn_softmax_bf16: bool = False
    sdp_on_bf16: bool = False

    def __post_init__(self) -> None:
        # Accept torch.bfloat16 and torch.device("cpu") beside their names.
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
            _require_choice("dtype", self.dtype, (*DTYPES, "auto"))
        if self.device is not None:
            object.__setattr__(self, "device", str(self.device).removesuffix(":0"))
            _require_choice("device", self.device, DEVICES)
        _require_choice("parallel_strategy", self.parallel_strategy, PARALLEL_STRATEGIES)
        require_integer("batch_size", self.batch_size, least=1, most=2**16)
        require_integer("prompt_lookup_num_tokens", self.prompt_lookup_num_tokens, least=0, most=64)
        require_integer("bucket_size", self.bucket_size, least=-1, most=2**24)
        for name, least in (("max_length", 2), ("prefill_chunk", 1), ("max_graphs", 0), ("cache_size_limit", 1)):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least=least)
        if self.bucket_internal and self.bucket_size <= 0:
            raise InputError("bucket_internal needs a positive bucket_size, such as 128.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        keywords = dict(keywords)
        if (dtype := keywords.pop("torch_dtype", None)) is not None:  # transformers 4's name
            if cls(dtype=keywords.get("dtype") or dtype) != cls(dtype=dtype):
                raise InputError("dtype and torch_dtype are one option, and they disagree. Give only dtype.")
            keywords["dtype"] = dtype
        known = [field.name for field in dataclasses.fields(cls)]
        for name in sorted(keywords.keys() - set(known)):
            advice = [advice for advice, names in ELSEWHERE.items() if name in names]
            advice += [f"Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1, cutoff=0.75)]
            raise InputError(" ".join([f"Unknown option {name!r}.", *advice[:1]]))
        return cls(**keywords)

    @property
    def wants_graphs(self) -> bool:
        return self.use_hpu_graphs or self.torch_compile

    @property
    def keeps_cache(self) -> bool:
        """A graph holds the cache's address, so the cache must outlive the call."""
        return self.reuse_cache or self.wants_graphs

    @property
    def grows_cache(self) -> bool:
        return self.bucket_size > 0 and not self.bucket_internal and not self.keeps_cache


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
