"""How a model is run. Each field has the name of its command-line flag."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import ON_OR_OFF, Vllm, check_values, declared, option
from optimum_gen.keywords.foreign import refuse_unknown

DEVICES = ("hpu", "cpu", "cuda")
DTYPES = ("float32", "bfloat16", "float16")
PARALLEL_STRATEGIES = ("none", "tp", "ep")
TASKS = ("generate", "embed", "rerank")
QUANTIZED_KINDS = ("int8", "int4", "nf4")
HUB_KEYWORDS = ("model_revision", "token", "trust_remote_code", "trust_remote_code_tokenizer", "subfolder")
GAUDI, GRAPHS, COMPILER, RANKS = "a Gaudi card", "graphs", "hpu_backend", "several ranks"
BF16, FUSED, UNFUSED = "bfloat16", "--use_flash_attention", "a separate softmax (attention is fused)"
SLOTS = "a slot for each text (the cache is in pages)"
PAGES = "a paged KV cache"
MAX_ADAPTERS, MAX_ADAPTER_RANK = 64, 256

_shape = functools.partial(option, group="batching and KV cache")
_graph = functools.partial(option, group="graphs and compilation")
_draft = functools.partial(option, group="speculative decoding")
_image = functools.partial(option, group="images")
_attention = functools.partial(option, group="attention")
_fused_mode = functools.partial(_attention, flag={"nargs": "?"})  # some releases of optimum-habana gave them a value


def _checked_adapters(adapters: object) -> dict[str, str] | None:
    if not isinstance(adapters, Mapping) or not all(
        isinstance(name, str) and name and isinstance(folder, str | os.PathLike) and folder
        for name, folder in adapters.items()
    ):
        raise InputError(f"adapters must map names to folders, as in {{'sql': 'loras/sql'}}; got {adapters!r:.60}.")
    if len(adapters) > MAX_ADAPTERS:
        raise InputError(f"There are {len(adapters)} adapters, and the limit is {MAX_ADAPTERS}.")
    return {name: os.fspath(folder) for name, folder in adapters.items()} or None


def _check_drafting(options: "Options") -> None:
    assistant = options.assistant_model
    if not (assistant is None or (isinstance(assistant, str) and assistant) or hasattr(assistant, "state_dict")):
        raise InputError(f"assistant_model must be a name, a folder or a transformers model; got {assistant!r:.60}.")
    is_given = {
        "assistant_model": assistant is not None,
        "use_mtp": options.use_mtp,
        "prompt_lookup_num_tokens": options.prompt_lookup_num_tokens,
    }
    ways = [name for name, value in is_given.items() if value]
    if len(ways) > 1:
        raise InputError(f"{' and '.join(ways)} are different ways to draft tokens. Give one.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Generator`. `startup/` settles those that are left unset."""

    task: str | None = option(
        None,
        "what to load the model for (default: what its files say)",
        choices=TASKS,
        vllm=Vllm("--task", {"auto": None, "embedding": "embed", "score": "rerank"}),
    )

    # The device and the precision
    device: str | None = option(
        None,
        "where the model runs (default: hpu if it is installed, else cuda, else cpu)",
        choices=DEVICES,
        alias="-d",
        vllm=Vllm("--device", {"auto": None}),
    )
    dtype: str | None = option(
        None,
        "the weights' precision (default: auto, the checkpoint's)",
        choices=(*DTYPES, "auto"),
        vllm=Vllm("--dtype", {"half": "float16", "float": "float32"}),
    )
    float32_activations: bool = option(
        False, "with the CPU kernels, keep activations and the KV cache in float32", needs=(BF16,)
    )
    parallel_strategy: str = option(
        "none",
        "on several cards, none is tensor parallel over DeepSpeed, tp is without it, and ep is expert parallel",
        choices=PARALLEL_STRATEGIES,
        needs=(RANKS,),
        vllm=Vllm("--enable-expert-parallel", stands_for="ep"),
    )

    # The weights
    peft_model: str | None = option(None, "a LoRA adapter to merge into the weights while loading (empty for none)")
    adapters: Mapping[str, str] | None = option(None)  # LoRA folders by name; the flag is --lora_modules
    quantize: str | None = option(
        None, "quantize an unquantized checkpoint's weights while loading", choices=QUANTIZED_KINDS
    )
    disk_offload: bool = option(False, "if the weights do not fit on the device, load each layer only while it runs")

    # FP8
    quant_config: str | None = option(
        None, "an FP8 config's file or built-in name (default: QUANT_CONFIG; empty for none)"
    )
    save_quantized_model_with_inc: bool = option(False, "save the model after QUANT_CONFIG has quantized it to FP8")
    saved_model_path: str = option("inc_quantized_model", "the new folder in which the FP8 model is saved")

    # Prompts and chats
    chat_template: str | None = option(None, "a chat template, as a file or as text, in place of the model's own")
    tool_format: str | None = option(None, "the format of the model's tool calls (default: detected from its template)")
    ignore_generation_config: str | None = option(
        None,
        "ignore these settings of the checkpoint's generation config, as in top_k,num_beams; or all",
        flag={"metavar": "NAMES"},
        vllm=Vllm("--generation-config", {"auto": None, "vllm": "all"}),
    )

    # Images
    skip_vision: bool = _image(
        False, "load only the text model of a checkpoint that reads images", vllm=Vllm("--language-model-only")
    )
    max_images: int = _image(32, "the most images in a chat", least=1)
    max_image_bytes: int = _image(20 << 20, "the most bytes in an image's file", least=1)
    max_image_pixels: int = _image(
        64_000_000, "the most pixels in an image, before it is resized", least=1, most=89_000_000
    )

    # The batch and the lengths
    batch_size: int = _shape(
        1, "the most sequences that are decoded together", least=1, most=2**16, vllm=Vllm("--max-num-seqs")
    )
    fits_batch_size: bool = _shape(False)  # on a card, batch_size is raised as far as the paged KV cache allows
    max_length: int | None = _shape(
        None,
        "the most tokens in a sequence, prompt included; the KV cache is sized for it",
        least=2,
        vllm=Vllm("--max-model-len", {"auto": None, "-1": None}),
    )
    max_length_cap: int | None = _shape(None)  # stands in for max_length, but gives way to a shorter context or pool
    slot_length_cap: int | None = _shape(None)  # the same, but a pool of pages may hold the whole context
    prefill_chunk: int | None = _shape(
        None,
        "chunked prefill: the most prompt tokens in one step (default: 2048; 256 on a CPU)",
        least=1,
        vllm=Vllm("--max-num-batched-tokens"),
    )
    trim_logits: bool = _shape(True)  # always in effect

    # The KV cache in slots
    use_kv_cache: bool = _shape(True)  # always in effect
    bucket_size: int = _shape(
        -1, "grow an unpaged KV cache N positions at a time", least=-1, most=2**24, needs=(SLOTS,)
    )
    bucket_internal: bool = _shape(
        False, "allocate an unpaged KV cache at full length, and attend only to the buckets in use"
    )
    reuse_cache: bool = _shape(False, "keep an unpaged KV cache allocated between calls")

    # The KV cache in pages
    page_size: int | None = _shape(
        None, "paged attention: keep the KV cache in pages of N tokens", least=1, most=2**16, vllm=Vllm("--block-size")
    )
    cache_tokens: int | None = _shape(
        None, "the size of the paged KV cache, in tokens (default: what fits in memory)", least=1, most=2**40
    )
    prefix_caching: bool | None = _shape(
        None,
        "reuse the KV cache of shared prompt prefixes (default: on with paged attention)",
        flag=ON_OR_OFF,
        vllm=Vllm("--enable-prefix-caching"),
    )
    memory_utilization: float = _shape(
        1.0,
        "size the paged KV cache as if the device had only this share of its memory",
        above=0,
        most=1,
        needs=(PAGES,),
        vllm=Vllm("--gpu-memory-utilization"),
    )
    pages_by_default: bool = _shape(False)

    # Graphs and compilation
    use_hpu_graphs: bool | None = _graph(
        None,
        "use HPU or CUDA graphs, or on a CPU the C++ kernels (default: on where it works)",
        flag=ON_OR_OFF,
        vllm=Vllm("--enforce-eager", is_opposite=True),
    )
    limit_hpu_graphs: bool = _graph(False, "capture decode steps only, which saves memory", needs=(GRAPHS,))
    max_graphs: int | None = _graph(
        None, "capture at most N graphs, and run further shapes without one", least=0, needs=(GRAPHS,)
    )
    torch_compile: bool = _graph(False, "compile with hpu_backend; elsewhere, the same as --use_hpu_graphs")
    force_static_compile: bool = _graph(False, "set hpu_backend's option of this name", needs=(COMPILER,))
    cache_size_limit: int | None = _graph(
        None, "torch._dynamo's limit on recompilations (default: shapes times layers)", least=1, needs=(COMPILER,)
    )
    dynamo_specialize_float: bool = _graph(False, "set torch._dynamo's specialize_float", needs=(COMPILER,))
    recipe_cache: str | None = _graph(None, "a folder that keeps Gaudi's compiled graphs between runs", needs=(GAUDI,))

    # Attention
    use_flash_attention: bool | None = _fused_mode(
        None, "use fused (flash) attention in every step (default: only in prefill, on Gaudi)"
    )
    flash_attention_recompute: bool = _fused_mode(
        False, "use flash attention's low-memory mode in prefill", needs=(FUSED, GAUDI)
    )
    flash_attention_causal_mask: bool = _fused_mode(
        False, "use flash attention's causal mode in prefill, in place of a mask", needs=(FUSED, SLOTS)
    )
    flash_attention_fast_softmax: bool = _fused_mode(
        False, "use flash attention's approximate softmax in prefill", needs=(FUSED, GAUDI, BF16)
    )
    attn_softmax_bf16: bool = _attention(False, "keep unfused attention's softmax in bfloat16", needs=(BF16, UNFUSED))
    sdp_on_bf16: bool = _attention(False, "allow reduced precision in torch's plain attention")

    # Speculative decoding
    prompt_lookup_num_tokens: int | None = _draft(
        None,
        "draft up to N tokens by n-gram lookup in the text so far; 0 turns it off (default: on a CPU, while it pays)",
        least=0,
        most=64,
    )
    assistant_model: Any = _draft(  # noqa: RUF009  (in Python, also a loaded model)
        None,
        "a smaller draft model with the same tokenizer",
        flag={"nargs": None, "action": "store", "metavar": "MODEL"},
    )
    assistant_quantize: str | None = _draft(
        None, "quantize the draft model's weights while loading", choices=QUANTIZED_KINDS
    )
    use_mtp: bool = _draft(False, "draft with the checkpoint's own multi-token-prediction head")
    num_assistant_tokens: int | None = _draft(
        None, "the most tokens in a draft (default: 5; 2 with --use_mtp)", least=1, most=64
    )
    num_assistant_tokens_schedule: str = _draft(
        "heuristic",
        "heuristic shortens drafts while few tokens are accepted; constant never does",
        choices=("heuristic", "constant"),
    )

    # Reports
    verbose: bool = option(False, "log the settings, the libraries' messages, and each graph that is built")
    count_expert_load: bool = option(False)

    # For optimum-habana's scripts
    allow_optimum_habana: bool = option(False)  # it patches transformers globally, so only a command may allow it
    # What an unset dtype and use_hpu_graphs mean in optimum-habana's scripts: eager, and float32 (but bfloat16 on Gaudi
    # with several cards or with FP8).
    habana_defaults: bool = option(False)

    def __post_init__(self) -> None:
        # Accept torch.bfloat16 and torch.device("cpu") beside their names.
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        if self.device is not None:
            object.__setattr__(self, "device", str(self.device).removesuffix(":0"))
        if self.adapters is not None:
            object.__setattr__(self, "adapters", _checked_adapters(self.adapters))
        if isinstance(self.assistant_model, os.PathLike):
            object.__setattr__(self, "assistant_model", os.fspath(self.assistant_model))
        check_values(self)
        _check_drafting(self)
        if self.bucket_internal and self.bucket_size <= 0:
            raise InputError("bucket_internal needs a positive bucket_size, such as 128.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        keywords = dict(keywords)
        if (dtype := keywords.pop("torch_dtype", None)) is not None:  # transformers 4's name
            if cls(dtype=keywords.get("dtype") or dtype) != cls(dtype=dtype):
                raise InputError("dtype and torch_dtype are one option, and they disagree. Give only dtype.")
            keywords["dtype"] = dtype
        refuse_unknown(keywords, declared(Options), "Unknown option")
        return cls(**keywords)

    def for_many_requests(self) -> "Options":
        """A server, a job and an evaluation use pages, unless an option asks for a slot for each sequence."""
        return replace(self, pages_by_default=not (self.bucket_internal or self.reuse_cache))

    @property
    def precision(self) -> str:
        return self.dtype or "float32"

    @property
    def follows_checkpoint_dtype(self) -> bool:
        return self.dtype == "auto" or (self.dtype is None and not self.habana_defaults)

    @property
    def draft_tokens(self) -> int:
        """The most that one step checks for a sequence, by the way of drafting that the user asked for."""
        usual = 2 if self.use_mtp else 5 if self.assistant_model is not None else self.prompt_lookup_num_tokens
        return self.num_assistant_tokens or usual or 0

    @property
    def asks_for_graphs(self) -> bool:
        """Whether the user asked for the fast path. Only then is it worth a warning that it cannot be had."""
        return bool(self.use_hpu_graphs or self.torch_compile)

    @property
    def wants_graphs(self) -> bool:
        """Whether to take the fast path, on request or by default."""
        return self.asks_for_graphs or (self.use_hpu_graphs is None and not self.habana_defaults)

    @property
    def keeps_cache(self) -> bool:
        """A graph holds the cache's address, so the cache must outlive the call."""
        return self.reuse_cache or self.wants_graphs

    @property
    def grows_cache(self) -> bool:
        return self.bucket_size > 0 and not self.bucket_internal and not self.keeps_cache
