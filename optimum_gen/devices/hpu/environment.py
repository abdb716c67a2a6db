"""Gaudi's environment variables. The bridge reads them when torch is imported, so this file must not import it."""

import importlib.metadata
import importlib.util
import logging
import os
import sys
from pathlib import Path

from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_writable
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement

logger = logging.getLogger(__name__)

RECIPE_CACHE_MEGABYTES = 8192
RECIPE_VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"


def prepare(options: Options) -> None:
    """Choose the execution mode and set its variables. A value that the user set wins."""
    if importlib.util.find_spec("habana_frameworks") is None:
        raise InputError("Device hpu needs Intel's Gaudi software (habana_frameworks). Without it, use --device cpu.")
    if options.dtype == "float16":
        raise InputError("Gaudi lacks float16 kernels for some of the step. Use bfloat16.")
    if "habana_frameworks.torch" not in sys.modules:  # otherwise the mode is fixed already
        _choose_mode(options)
        for name, value in _defaults(options).items():
            os.environ.setdefault(name, value)
    if options.recipe_cache is not None and os.environ.get(RECIPE_VARIABLE) != _defaults(options)[RECIPE_VARIABLE]:
        cause = f"{RECIPE_VARIABLE} is set" if RECIPE_VARIABLE in os.environ else "torch has loaded the bridge"
        logger.warning("recipe_cache has no effect, because %s already.", cause)


def torch_allows_lazy_mode() -> bool:
    """Only Intel's fork of PyTorch does, and the bridge knows it by its local version."""
    return importlib.metadata.version("torch").partition("+")[2].startswith(("git", "hpu"))


def _choose_mode(options: Options) -> None:
    wants_lazy = options.wants_graphs and not options.torch_compile
    mode = os.environ.setdefault("PT_HPU_LAZY_MODE", "1" if wants_lazy and torch_allows_lazy_mode() else "0")
    if mode not in ("0", "1"):
        raise InputError(f"PT_HPU_LAZY_MODE must be 0 or 1; it is {mode!r}.")
    if mode == "1" and not torch_allows_lazy_mode():
        raise InputError("PT_HPU_LAZY_MODE=1 needs Intel's build of PyTorch, and this is a public one. Unset it.")


def _defaults(options: Options) -> dict[str, str]:
    # The loader shares tied weights itself. Both spellings turn off the bridge's own patching for them.
    variables = {"PT_HPU_WEIGHT_SHARING": "0", "EXPERIMENTAL_WEIGHT_SHARING": "FALSE"}
    variables["PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES"] = "0"  # every shape is static
    if read_placement().size > 1:
        variables["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"  # collectives inside graphs
    if options.recipe_cache is not None:
        variables[RECIPE_VARIABLE] = f"{_recipe_folder(options.recipe_cache)},false,{RECIPE_CACHE_MEGABYTES}"
    return variables


def _recipe_folder(given: str) -> Path:
    folder = Path(given).absolute()
    if "," in str(folder):
        raise InputError(f"The recipe cache's path cannot hold a comma, which the bridge reads as its end: {folder}")
    if (placement := read_placement()).size > 1:
        folder /= f"rank-{placement.rank}"
    require_writable(folder / "recipe")
    return folder
