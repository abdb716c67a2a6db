"""Tells models apart by what they hold, wherever their files lie and whenever those were written."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

from optimum_gen.fp8 import store
from optimum_gen.loading.startup import Startup

if TYPE_CHECKING:
    from optimum_gen.loading.checkpoint import Checkpoint

# Some 64 million values are read, in runs that are spread over every tensor. Each run costs a seek.
RUNS, RUN_LENGTH = 4096, 16384
APPROXIMATIONS = ("attn_softmax_bf16", "sdp_on_bf16", "flash_attention_fast_softmax", "float32_activations")


def fingerprint(startup: Startup) -> dict[str, Any]:
    """All that decides a text apart from the request, in parts that a message can name."""
    import transformers

    source, options = startup.source, startup.options
    adapter = source.adapter
    precision = [options.precision]
    if precision != ["float32"]:
        precision += [name for name in APPROXIMATIONS if getattr(options, name)]
    if options.quantize:
        precision.append(options.quantize)
    return {
        "weights": digest_weights(source.stored_checkpoint()),
        "adapter": adapter and _digest_adapter(adapter),
        "adapters (see --lora_modules)": _digest(
            {name: _digest_adapter(each) for name, each in source.adapters.items()}
        ),
        "chat template or tool format": _digest(startup.reader.chat_template, startup.reader.tool_format),
        "config": _digest(_fields(source.config), source.has_remote_code),
        "generation config": _digest(_fields(source.generation_config)),
        "tokenizer": source.tokenizer and _digest_tokenizer(source.tokenizer),
        "FP8 config or measurements": _digest_fp8(startup),
        "precision (see --bf16)": " ".join(precision),
        "transformers": transformers.__version__,
    }


def digest_weights(checkpoint: Checkpoint) -> str:
    """A small checkpoint is read whole. Training changes all of a tensor, so in a large one a sample shows it."""
    digest, names = hashlib.sha256(), sorted(checkpoint.names())
    runs = max(1, RUNS // max(1, len(names)))
    for name in names:
        tensor = checkpoint.tensor(name)
        digest.update(f"{name} {list(tensor.shape)}".encode())
        values = tensor.reshape(-1)
        stride = max(RUN_LENGTH, len(values) // runs)
        # The end is always read, since an embedding's last rows are the tokens that a fine-tune adds.
        for start in [*range(0, len(values) - RUN_LENGTH, stride), -RUN_LENGTH]:
            digest.update(values[start:][:RUN_LENGTH].float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _digest_tokenizer(tokenizer: Any) -> str:
    framing = tokenizer.encode("a")  # first, since a call resets the padding and truncation among the rules below
    rules = tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else tokenizer.get_vocab()
    return _digest(framing, rules, tokenizer.chat_template, tokenizer.special_tokens_map)


def _digest_fp8(startup: Startup) -> str | None:
    if startup.fp8 is None:
        return None
    config = startup.fp8.config
    measurements = store.load(config) if config.needs_measurements and not config.measures else None
    return _digest(config.settings | {"dump_stats_path": None}, measurements)


def _fields(config: Any) -> dict[str, Any]:
    """Without those that only say where and by what it was saved."""
    fields = config.to_dict()
    return {name: fields[name] for name in fields if not name.startswith("_") and name != "transformers_version"}


def _digest_adapter(adapter: Any) -> str:
    """peft writes its target modules in any order. The tensors' names say the same."""
    settings = adapter.settings | dict.fromkeys(("target_modules", "base_model_name_or_path", "peft_version"))
    return _digest(settings, digest_weights(adapter.tensors))


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:16]
