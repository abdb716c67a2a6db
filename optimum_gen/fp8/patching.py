"""Whether FP8 scales are inputs of a Gaudi graph, or constants that make each layer a graph of its own."""

import logging
import os

from optimum_gen.fp8.config import FIXED_SCALES, QuantConfig

logger = logging.getLogger(__name__)

VARIABLE = "RUNTIME_SCALE_PATCHING"
_is_set_here = False  # for an earlier model of this process, so it is not the user's choice


def choose_scale_patching(config: QuantConfig, is_lazy: bool, has_experts: bool) -> None:
    """Set the variable where it is known to work, or say why not. The user's value wins."""
    global _is_set_here
    if _is_set_here and os.environ.get(VARIABLE) == "1":
        del os.environ[VARIABLE]
    _is_set_here = False
    if config.settings["scale_method"] in FIXED_SCALES:
        return  # no layer's scales differ from another's
    if cause := _obstacle(config, is_lazy, has_experts):
        logger.warning("FP8 scales are compiled into each layer, so warm-up grows with the layer count: %s.", cause)
    elif VARIABLE not in os.environ:
        os.environ[VARIABLE], _is_set_here = "1", True


def _obstacle(config: QuantConfig, is_lazy: bool, has_experts: bool) -> str | None:
    method, given = config.settings["scale_method"], os.environ.get(VARIABLE)
    for switch in ("dynamic_quantization", "use_qdq", "fake_quant"):
        if config.settings.get(switch):
            return f"{VARIABLE} does not cover {switch}"
    if given is not None:
        return None if given.lower() in ("1", "true") else f"{VARIABLE} is set to {given!r}"
    if isinstance(method, dict) or "pcs" in method:
        return f"{VARIABLE} needs a named scale_method with one scale a tensor, such as maxabs_hw"
    if has_experts:
        return f"Intel does not support {VARIABLE} for a mixture of experts"
    if is_lazy:
        return f"lazy mode leaves out {VARIABLE}=1, which shortens warm-up at some cost in throughput"
    return None
