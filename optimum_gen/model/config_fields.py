"""Reads the config fields that transformers 4.55 and 5.x keep in different places."""

import copy
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from optimum_gen.errors import InputError
from optimum_gen.layers.rotary import Rope

Config = Any  # a transformers config, whose fields differ by family
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
TRAINED_LENGTH = "original_max_position_embeddings"


def named_dtype(config: Config) -> str | None:
    """The dtype that the config names. 4.55 keeps the field that 5.x saves, but does not know it."""
    named = getattr(config, "dtype", None) or (config.torch_dtype if IS_TRANSFORMERS_4 else None)
    return None if named is None else str(named).removeprefix("torch.")


def head_dim(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_windows(config: Config, local: str = "sliding_attention", field: str = "sliding_window") -> list[int | None]:
    """Each layer's window, by `layer_types`. Those of type `local` have the one in the config's `field`."""
    if unknown := set(config.layer_types) - {"full_attention", local}:
        raise InputError(
            f"This {config.model_type} config has layer_types {sorted(unknown)}, which are not implemented."
        )
    return [getattr(config, field) if kind == local else None for kind in config.layer_types]


def rope_parameters(config: Config) -> dict[str, Any]:
    """RoPE's settings in 5.x's form. Under 4.55 a checkpoint saved by 5.x still has that field, read as 5.x would."""
    parameters = dict(getattr(config, "rope_parameters", None) or {})
    if (scaling := getattr(config, "rope_scaling", None)) and scaling != parameters:
        is_nested = "full_attention" in parameters
        parameters = (
            parameters | {"full_attention": parameters["full_attention"] | scaling} if is_nested else {**scaling}
        )
    parameters.setdefault("rope_type", parameters.get("type", "default"))
    parameters.setdefault("rope_theta", getattr(config, "rope_theta", 10000.0))
    return parameters


def read_rope(
    config: Config, parameters: dict[str, Any] | None = None, *, width: int | None = None, interleaved: bool = False
) -> Rope:
    """The config's rotary embedding, or that of `parameters`, over the first `width` features of a head."""
    parameters = parameters or rope_parameters(config)
    variant, width = parameters["rope_type"], width or head_dim(config)
    if variant == "default":
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2, device="cpu").float() / width)
        return Rope(tuple(frequencies.tolist()), interleaved=interleaved)
    if variant not in ROPE_INIT_FUNCTIONS:
        raise InputError(f"RoPE scaling {variant!r} is unknown to transformers {transformers.__version__}.")
    config = copy.copy(config)
    if IS_TRANSFORMERS_4:
        _state_for_4(config, parameters)
    else:
        config.rope_parameters = dict(parameters)

    def compute(length: int | None) -> tuple[tuple[float, ...], float]:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[variant](config, torch.device("cpu"), seq_len=length)
        return tuple(frequencies.tolist()), float(amplitude)

    short, amplitude = compute(None)
    if variant == "dynamic":
        return Rope(short, amplitude, interleaved, config.max_position_embeddings, stretch=parameters["factor"])
    if variant == "longrope":
        fallback = None if IS_TRANSFORMERS_4 else parameters.get(TRAINED_LENGTH)  # 4.55 reads the top level only
        trained = getattr(config, TRAINED_LENGTH, fallback) or config.max_position_embeddings
        return Rope(short, amplitude, interleaved, trained, long_frequencies=compute(trained + 1)[0])
    return Rope(short, amplitude, interleaved)


def partial_rope(config: Config) -> Rope:
    """The rotary embedding of a family that turns only `partial_rotary_factor` of each head."""
    share = rope_parameters(config).get("partial_rotary_factor", getattr(config, "partial_rotary_factor", 1.0))
    return read_rope(config, width=int(head_dim(config) * share))


def global_and_local_ropes(config: Config) -> tuple[Rope, Rope]:
    """Those of the layers without a window and with one. transformers 5 nests them by layer type."""
    parameters = rope_parameters(config)
    if "full_attention" in parameters:
        return read_rope(config, parameters["full_attention"]), read_rope(config, parameters["sliding_attention"])
    local_base = getattr(config, "rope_local_base_freq", parameters["rope_theta"])
    return read_rope(config), read_rope(config, {"rope_type": "default", "rope_theta": local_base})


def context_length(config: Config) -> int:
    """The longest text that the model takes. Some RoPE scalings stretch the length in the config."""
    length, parameters = config.max_position_embeddings, rope_parameters(config)
    factor = parameters.get("factor") or 1
    if parameters["rope_type"] in ("linear", "dynamic"):
        return int(length * factor)
    if parameters["rope_type"] == "yarn":
        return max(length, int(parameters.get(TRAINED_LENGTH, length) * factor))
    return length


def restate_rope(config: Config) -> None:
    """Put what 5.x saved where the model classes of 4.55 look for it. They would run with their defaults."""
    if not IS_TRANSFORMERS_4 or not getattr(config, "rope_parameters", None):
        return
    parameters = rope_parameters(config)
    if any(isinstance(value, dict) for value in parameters.values()):
        local = parameters.get("sliding_attention") or {}
        if not hasattr(config, "rope_local_base_freq") or local.get("rope_type") != "default":
            raise InputError(f"This {config.model_type} config has nested rope_parameters, which need transformers 5.")
        config.rope_local_base_freq, parameters = local["rope_theta"], parameters["full_attention"]
    _state_for_4(config, parameters)


def _state_for_4(config: Config, parameters: dict[str, Any]) -> None:
    variant, config.rope_theta = parameters["rope_type"], parameters["rope_theta"]
    config.rope_scaling = None if variant == "default" else parameters
    if "partial_rotary_factor" in parameters:
        config.partial_rotary_factor = parameters["partial_rotary_factor"]
    if not hasattr(config, "rope_parameters"):
        return
    # 5.x saved it. 4.55 wants the trained length in one place, and derives the factor of these two from it.
    if variant in ("longrope", "yarn", "llama3"):
        trained = getattr(config, TRAINED_LENGTH, None) or parameters.get(
            TRAINED_LENGTH, config.max_position_embeddings
        )
        config.rope_scaling = parameters | {TRAINED_LENGTH: trained}
        setattr(config, TRAINED_LENGTH, trained)
        if variant != "llama3" and parameters.get("factor"):
            config.max_position_embeddings = round(trained * parameters["factor"])
