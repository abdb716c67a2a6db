"""Whether FP8 scales are inputs of a Gaudi graph, or constants that make each layer a graph of its own."""

import logging
import os
from typing import Any

from optimum_gen.fp8.config import FIXED_SCALES

logger = logging.getLogger(__name__)

VARIABLE = "RUNTIME_SCALE_PATCHING"
_is_set_here = False  # for an earlier model of this process, so it is not the user's choice


def choose_scale_patching(settings: dict[str, Any], is_lazy: bool) -> None:
    """Set the variable where these Neural Compressor settings allow it, or say why not. The user's value wins."""
    global _is_set_here
    if _is_set_here and os.environ.get(VARIABLE) == "1":
        del os.environ[VARIABLE]
    _is_set_here = False
    given = os.environ.get(VARIABLE)
    if settings["mode"] == "MEASURE" or settings["scale_method"] in FIXED_SCALES:
        return  # no layer's scales differ from another's
    if given is not None and given.lower() in ("1", "true") and not settings.get("dynamic_quantization"):
        return
    if cause := _obstacle(settings, given, is_lazy):
        logger.warning("FP8 scales are compiled into each layer, so warm-up grows with the layer count: %s.", cause)
    else:
        os.environ[VARIABLE], _is_set_here = "1", True


def _obstacle(settings: dict[str, Any], given: str | None, is_lazy: bool) -> str | None:
    method = settings["scale_method"]
    for switch in ("dynamic_quantization", "use_qdq"):
        if settings.get(switch):
            return f"{VARIABLE} does not cover {switch}"
    if isinstance(method, dict) or "pcs" in method:
        return f"{VARIABLE} needs a named scale_method with one scale a tensor, such as maxabs_hw"
    if given is not None:
        return f"{VARIABLE} is set to {given!r}"
    if is_lazy:
        return f"lazy mode leaves out {VARIABLE}=1, which shortens warm-up at some cost in throughput"
    return None
