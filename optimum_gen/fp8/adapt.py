"""Fits an FP8 config to the device, as Neural Compressor needs it, and says what it changed."""

import logging
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.fp8.config import QuantConfig

logger = logging.getLogger(__name__)

HP_DTYPES = {"float32": "FP32", "bfloat16": "BF16"}
PASSED_ON = ("mode", "scale_method", "scale_format", "scale_params", "fp8_config", "measure_exclude")
# A CPU has no set of hardware-aligned scales, and the search for the least error runs only on a card.
CPU_SCALE_METHODS = {
    "hw_aligned_single_scale": "unit_scale",
    "maxabs_hw": "maxabs_pow2",
    "maxabs_hw_opt_weight": "maxabs_pow2",
    "maxabs_pow2_opt_weight": "maxabs_pow2",
    "act_maxabs_hw_weights_pcs_maxabs_pow2": "act_maxabs_pow2_weights_pcs_maxabs_pow2",
    "act_maxabs_hw_weights_pcs_opt_pow2": "act_maxabs_pow2_weights_pcs_maxabs_pow2",
    "act_maxabs_pow2_weights_pcs_opt_pow2": "act_maxabs_pow2_weights_pcs_maxabs_pow2",
    # The parts of a scale method that is given as an object.
    "hw_aligned": "pow2",
    "hw_aligned_fixed": "scale_unit",
    "opt": "maxabs",
}


def compressor_settings(config: QuantConfig, device: str, dtype: str) -> dict[str, Any]:
    """The config that Neural Compressor is given, short of its files and its choice of modules."""
    given = config.settings
    settings = {key: given[key] for key in PASSED_ON if key in given} | {"hp_dtype": HP_DTYPES[dtype]}
    if given.get("hp_dtype", settings["hp_dtype"]) != settings["hp_dtype"]:
        logger.warning("The FP8 config's hp_dtype is %s, but it must follow the model's %s.", given["hp_dtype"], dtype)
    if device == "cpu":
        return _for_cpu(settings, config)
    if device != "hpu":
        raise InputError(f"FP8 runs on Gaudi, or as an emulation with --device cpu; not on {device}.")
    if given.get("fake_quant"):
        logger.warning("fake_quant is meant for training, and cannot run in a graph. Using use_qdq in its place.")
    if given.get("fake_quant") or given.get("use_qdq"):
        settings["use_qdq"] = True
    return settings | {key: given[key] for key in ("device_for_scales", "dynamic_quantization") if given.get(key)}


def _for_cpu(settings: dict[str, Any], config: QuantConfig) -> dict[str, Any]:
    if config.settings.get("dynamic_quantization"):
        raise InputError(f"The FP8 config {config.origin} sets dynamic_quantization, which needs a Gaudi card.")
    method, adapted = settings["scale_method"], ["use_qdq is on"]
    on_cpu = _cpu_scale_method(method)
    if on_cpu != method and not config.measures:
        change = f"{method} became {on_cpu}" if isinstance(method, str) else "rounds maxima to powers of two"
        adapted.append(f"scale_method {change}")
    if "device_for_scales" in config.settings:
        adapted.append("device_for_scales is dropped")
    logger.warning(
        "FP8 on a CPU is an emulation, for judging accuracy. Adapted: %s. Only linear layers are %s; "
        "attention and the KV cache stay in high precision.",
        ", ".join(adapted),
        "measured" if config.measures else "quantized",
    )
    return settings | {"scale_method": on_cpu, "use_qdq": True}


def _cpu_scale_method(method: Any) -> Any:
    if isinstance(method, dict):
        return {key: _cpu_scale_method(value) for key, value in method.items()}
    return CPU_SCALE_METHODS.get(method.lower(), method) if isinstance(method, str) else method
