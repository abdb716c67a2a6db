"""Settles the options that the device needs before it is opened: the dtype, the fast path, and those of FP8.

It does not import torch. `resolve` settles the rest, once the device is open.
"""

import dataclasses
import logging
from typing import Any

from optimum_gen.devices import names_cpu, names_gaudi
from optimum_gen.errors import InputError
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.options import DTYPES, Options
from optimum_gen.parallel.placement import read_placement

logger = logging.getLogger(__name__)


def with_checkpoint_dtype(options: Options, stored: str, fp8: QuantConfig | None, is_loaded: bool = False) -> Options:
    """Run in `stored`, the checkpoint's dtype, or else in the nearest one that this run supports."""
    on_gaudi = names_gaudi(options.device)
    # A loaded model keeps the dtype that its owner gave it, wherever FP8 can work from that.
    fp8_decides = fp8 is not None and not is_loaded and (on_gaudi or "hp_dtype" in fp8.settings)
    if fp8 is not None and (fp8_decides or stored == "float16"):
        dtype = dtype_beside(fp8)
    elif stored == "float16" and on_gaudi:
        dtype = "bfloat16"  # Gaudi lacks some float16 kernels
    elif stored in DTYPES:
        dtype = stored
    else:  # float64, or a config that names its FP8 storage
        dtype = "float32" if stored == "float64" else "bfloat16"
    return dataclasses.replace(options, dtype=dtype)


def without_unusable_fast_path(options: Options, has_family: bool) -> Options:
    """Turn the fast path off where it cannot serve, unless the user asked for it."""
    if options.asks_for_graphs:
        return options
    on_gaudi = names_gaudi(options.device)
    # Only optimum-habana has static shapes for a model without a family.
    lacks_static_shapes = not has_family and not (on_gaudi and options.allow_optimum_habana)
    # The CPU kernels would copy into memory the weights that the user wants left on disk.
    stays_on_disk = options.disk_offload and names_cpu(options.device)
    if lacks_static_shapes or stays_on_disk:
        return dataclasses.replace(options, use_hpu_graphs=False)
    return options


def with_dtype_of_several_cards(options: Options) -> Options:
    """The dtype that optimum-habana's scripts give a run on several cards. Elsewhere the checkpoint has set one."""
    if options.dtype is not None or not names_gaudi(options.device) or read_placement().size == 1:
        return options
    logger.warning("Several Gaudi cards run in bfloat16, as they do under optimum-habana.")
    return dataclasses.replace(options, dtype="bfloat16")


def dtype_beside(config: QuantConfig) -> str:
    """The dtype of the parts of the model that are not in FP8."""
    return "float32" if config.settings.get("hp_dtype") == "FP32" else "bfloat16"


def fit_options(options: Options, config: QuantConfig) -> Options:
    """The options, fitted to an FP8 config and to the device. It says what it changed."""
    on_gaudi = names_gaudi(options.device)
    changes: dict[str, Any] = {}
    if on_gaudi:  # measurements cover one attention path, so prompts take the same one as the other steps
        changes["use_flash_attention"] = bool(options.use_flash_attention)
    if options.dtype == "float16":
        raise InputError("FP8 works from bfloat16 or float32 weights, not float16.")
    if options.dtype is None and on_gaudi:
        changes["dtype"] = dtype_beside(config)
        logger.warning("With FP8 on Gaudi, the rest of the model runs in %s.", changes["dtype"])
    if options.wants_graphs and not on_gaudi:
        if options.asks_for_graphs:
            logger.warning("FP8 on a CPU needs plain linear layers, so the tuned path is off.")
        changes |= {"use_hpu_graphs": False, "torch_compile": False}
    # An observer takes the maximum of a whole tensor, so every row and position in it must be real text.
    if config.measures and options.batch_size > 1:
        is_default = options.pages_by_default and not options.habana_defaults  # jobs and servers batch unasked
        level = logging.INFO if is_default else logging.WARNING
        logger.log(level, "Measuring runs one prompt at a time, so that empty rows do not enter the measurements.")
        changes["batch_size"] = 1
    if config.measures and options.flash_attention_causal_mask:
        logger.warning("Measuring uses explicit masks, so that padding does not enter the measurements.")
        changes["flash_attention_causal_mask"] = False
    return dataclasses.replace(options, **changes)
