"""How a model is run. Each field has the name of its command-line flag."""

import dataclasses
import difflib
from dataclasses import dataclass
from typing import Any

from optimum_gen.errors import InputError, require_integer

DEVICES = ("hpu", "cpu", "cuda")
DTYPES = ("float32", "bfloat16", "float16")
PARALLEL_STRATEGIES = ("none", "tp", "ep")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Generator`; docs/python-api.md describes each."""

    device: str | None = None
    dtype: str | None = None  # float32; bfloat16 on several Gaudi cards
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

    use_flash_attention: bool = False
    flash_attention_recompute: bool = False
    flash_attention_causal_mask: bool = False
    flash_attention_fast_softmax: bool = False
    attn_softmax_bf16: bool = False
    sdp_on_bf16: bool = False

    def __post_init__(self) -> None:
        # Accept torch.bfloat16 and torch.device("cpu") beside their names.
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
            _require_choice("dtype", self.dtype, DTYPES)
        if self.device is not None:
            object.__setattr__(self, "device", str(self.device).removesuffix(":0"))
            _require_choice("device", self.device, DEVICES)
        _require_choice("parallel_strategy", self.parallel_strategy, PARALLEL_STRATEGIES)
        require_integer("batch_size", self.batch_size, least=1)
        require_integer("prompt_lookup_num_tokens", self.prompt_lookup_num_tokens, least=0, most=64)
        require_integer("bucket_size", self.bucket_size, least=-1)
        for name, least in (("max_length", 2), ("prefill_chunk", 1), ("max_graphs", 0), ("cache_size_limit", 1)):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least=least)
        if self.bucket_internal and self.bucket_size <= 0:
            raise InputError("bucket_internal needs a positive bucket_size, such as 128.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - set(known):
            nearest = difflib.get_close_matches(name, known, n=1)
            raise InputError(f"Unknown option {name!r}." + (f" Did you mean {nearest[0]!r}?" if nearest else ""))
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
