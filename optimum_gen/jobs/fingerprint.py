"""Tells models apart by what they hold, wherever their files lie and whenever those were written."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from optimum_gen.fp8 import store
from optimum_gen.jobs.migration import SAMPLED, digest_samples
from optimum_gen.jobs.weight_digests import digest_weights
from optimum_gen.startup.state import Startup

if TYPE_CHECKING:
    from optimum_gen.loading.checkpoint import Checkpoint
    from optimum_gen.loading.source import Source

APPROXIMATIONS = ("attn_softmax_bf16", "sdp_on_bf16", "flash_attention_fast_softmax", "float32_activations")


def fingerprint(startup: Startup) -> dict[str, Any]:
    """All that decides an answer apart from the request, in parts that a message can name."""
    import transformers

    source, options = startup.source, startup.options
    approximations = [
        f"--{name}" for name in APPROXIMATIONS if getattr(options, name) and options.precision != "float32"
    ]
    return _weight_parts(source, digest_weights) | {
        "chat template or tool format": digest_values(startup.processor.chat_template, startup.processor.tool_format),
        "config": digest_values(_fields(source.config), source.has_remote_code),
        "the repository's code": digest_values({file.name: file.read_bytes() for file in source.code_files()}),
        "generation config": digest_values(_fields(source.generation_config)),
        "tokenizer": source.tokenizer and _digest_tokenizer(source.tokenizer),
        "task or pooling": _digest_pooling(source),
        "FP8 config or measurements": _digest_fp8(startup),
        "--dtype": options.precision,
        "--quantize": options.quantize,
        "approximating flags": " ".join(approximations) or None,
        "transformers": transformers.__version__,
    }


def sampled_fingerprint(startup: Startup) -> dict[str, Any]:
    """The parts by which an older record knows the weights."""
    return {SAMPLED + name: digest for name, digest in _weight_parts(startup.source, digest_samples).items()}


def _weight_parts(source: Source, digest: Callable[[Checkpoint], str]) -> dict[str, Any]:
    def of_adapter(adapter: Any) -> str:
        # peft writes its target modules in any order. The tensors' names say the same.
        settings = adapter.settings | dict.fromkeys(("target_modules", "base_model_name_or_path", "peft_version"))
        return digest_values(settings, digest(adapter.tensors))

    return {
        "weights": digest(source.stored_checkpoint()),
        "adapter": source.adapter and of_adapter(source.adapter),
        "adapters (see --lora_modules)": digest_values(
            {name: of_adapter(each) for name, each in source.adapters.items()}
        ),
    }


def _digest_tokenizer(tokenizer: Any) -> str:
    framing = tokenizer.encode("a")  # first, since a call resets the padding and truncation among the rules below
    rules = tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else tokenizer.get_vocab()
    return digest_values(framing, rules, tokenizer.chat_template, tokenizer.special_tokens_map)


def _digest_pooling(source: Source) -> str | None:
    from optimum_gen.loading.pooling_source import PoolingSource
    from optimum_gen.loading.pooling_weights import dense_checkpoint

    if not isinstance(source, PoolingSource):
        return None
    dense = [digest_weights(dense_checkpoint(source, layer)) for layer in source.pooling.dense]
    return digest_values(dataclasses.asdict(source.pooling), dense)


def _digest_fp8(startup: Startup) -> str | None:
    if startup.fp8 is None:
        return None
    config = startup.fp8.config
    measurements = store.load(config) if config.needs_measurements and not config.measures else None
    return digest_values(config.settings | {"dump_stats_path": None}, measurements)


def _fields(config: Any) -> dict[str, Any]:
    """Without those that only say where and by what it was saved."""
    fields = config.to_dict()
    return {name: fields[name] for name in fields if not name.startswith("_") and name != "transformers_version"}


def digest_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:16]
