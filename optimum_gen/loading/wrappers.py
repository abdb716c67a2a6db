"""The text model inside a multimodal one. From here on it looks like a checkpoint of that text model alone.

In a plain prompt, the placeholder token of an image or a sound is read as any other token, although transformers' Gemma
4 reads it as padding.
"""

import copy
import importlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AutoConfig

from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.skeleton import is_tied, meta_model
from optimum_gen.model import registry
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, Config
from optimum_gen.model.family import Module, require

KNOWN = importlib.import_module(f"{registry.PACKAGE}._wrappers")
# Where the wrapper states one of these, it speaks for its text model.
OUTER_FIELDS = (
    *("quantization_config", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
    *(("torch_dtype", "dtype") if IS_TRANSFORMERS_4 else ("dtype",)),
)
OTHER_PART = re.compile(rf"(base_model\.model\.)?(model\.)?({'|'.join(KNOWN.OTHER_PARTS)})\.")  # or in peft
RELEASED_TRANSPOSED = "qwen3_vl_moe"  # the wrapper whose experts need `upright`
TEXT_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")


def is_wrapper(config: Config) -> bool:
    if config.model_type not in KNOWN.MODEL_TYPES:
        return False
    text_type = config.text_config.model_type
    return text_type in registry.model_types() or (text_type in KNOWN.SAME_AS and not IS_TRANSFORMERS_4)


def text_fields(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """The text model's part of a wrapper's config.json."""
    inner = fields.get("text_config")
    return inner if fields.get("model_type") in KNOWN.MODEL_TYPES and isinstance(inner, dict) else None


def text_config(config: Config, fields: Mapping[str, Any]) -> Config:
    """`fields` are those of config.json, since a wrapper's defaults say nothing of its text model."""
    text = copy.deepcopy(config.text_config)
    if text.model_type in KNOWN.SAME_AS:
        text = _as_known_type(text, config.tie_word_embeddings)
    require(text, **KNOWN.IGNORED.get(config.model_type, {}))
    stated = {"dtype": fields.get("torch_dtype")} | dict(fields)
    for name in OUTER_FIELDS:
        if stated.get(name) is not None:
            setattr(text, name, getattr(config, name, stated[name]))
    return text


def _as_known_type(text: Config, is_tied: bool) -> Config:
    """M-RoPE's three axes have the same positions in a text, so its sections drop out."""
    model_type, fixed = KNOWN.SAME_AS[text.model_type]
    fields = {name: value for name, value in text.to_dict().items() if name != "model_type"}
    rope = {name: value for name, value in text.rope_parameters.items() if not re.match("mrope|type$", name)}
    return AutoConfig.for_model(
        model_type, **fields | fixed | {"rope_parameters": rope, "tie_word_embeddings": is_tied}
    )


def text_model(wrapper: Module) -> Module:
    """transformers' own text-only class around the wrapper's modules, which are shared and not copied."""
    fields = wrapper.config.to_dict() | {"tie_word_embeddings": None}
    config = text_config(wrapper.config, fields)
    config.tie_word_embeddings = is_tied(wrapper)
    model = copy.deepcopy(meta_model(config))
    model.model = next(module for module in wrapper.modules() if hasattr(module, "embed_tokens"))
    model.lm_head, model.generation_config = wrapper.get_output_embeddings(), wrapper.generation_config
    model.training = wrapper.training
    return model


def text_name(name: str) -> str:
    """Checkpoints keep the text model under `language_model.model.` or under `model.language_model.`."""
    own = TEXT_PREFIX.sub("", name)
    if own != name:
        own = re.sub(r"^blocks\.", "layers.", own)  # as transformers saves Kimi K2.5
    return own if own == name or own.startswith("lm_head.") else f"model.{own}"


def text_tensors(checkpoint: Checkpoint, rename: Callable[[str], str] = text_name) -> Checkpoint:
    names = [name for name in checkpoint.names() if not OTHER_PART.match(name)]
    tensors = {rename(name): partial(checkpoint.stored, name) for name in names}
    return Checkpoint(tensors, checkpoint.origin, checkpoint.files, checkpoint.paths)


def with_upright_experts(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    def read(name: str) -> Tensor:
        return upright(config, name, checkpoint.stored(name))

    tensors = {name: partial(read, name) for name in checkpoint.names()}
    return Checkpoint(tensors, checkpoint.origin, checkpoint.files, checkpoint.paths)


def upright(config: Config, name: str, stored: Tensor) -> Tensor:
    """Qwen3-VL's mixture was released with its stacks of experts transposed. As in transformers, the shape tells."""
    if stored.dim() != 3:
        return stored
    width, size = config.moe_intermediate_size, config.hidden_size
    shape = {"gate_up_proj": (2 * width, size), "down_proj": (size, width)}.get(name.rpartition(".experts.")[2])
    return stored if shape is None or stored.shape[1:] == shape else stored.transpose(1, 2)
