"""optimum-habana, for a model that it has tuned for Gaudi and that has no family here.

It patches transformers for the whole process, so only this file imports it, and only for the generate command.
"""

import contextlib
import copy
import functools
import importlib.util
import logging
import sys

import torch
from transformers.models.auto.configuration_auto import model_type_to_module_name

from optimum_gen.devices.base import Device
from optimum_gen.errors import first_line
from optimum_gen.fallback.drivers import Driver, ThroughGenerate
from optimum_gen.model.family import Module

logger = logging.getLogger(__name__)


def take_over(model_type: str) -> bool:
    """Patch transformers, if optimum-habana is installed and has static shapes for this type. True if it did."""
    if importlib.util.find_spec("optimum") is None or importlib.util.find_spec("optimum.habana") is None:
        return False
    with contextlib.redirect_stdout(sys.stderr):  # it prints as it is imported
        try:
            from optimum.habana.transformers.generation import MODELS_OPTIMIZED_WITH_STATIC_SHAPES
            from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi
        except Exception as error:  # beside another release of transformers it fails in many ways
            logger.warning("optimum-habana is installed, but does not load (%s).", first_line(error))
            return False
        if model_type not in MODELS_OPTIMIZED_WITH_STATIC_SHAPES:
            return False
        _forget_classes(model_type)
        adapt_transformers_to_gaudi()
    return True


def static_driver(model: Module, device: Device) -> Driver:
    """Its buckets, cache modes and attention flags are left off: they differ by model, and some change the answer."""
    from optimum.habana.transformers.generation import GaudiGenerationConfig

    from optimum_gen.devices.capturing import undisturbed

    options, is_lazy = device.options, getattr(device, "is_lazy", False)
    if device.captures:
        model = copy.copy(model)  # the engine's other calls have no fixed shape, and must stay uncaptured
        torch.hpu.wrap_in_hpu_graph(model, max_graphs=options.max_graphs)  # type: ignore[attr-defined]
        model.forward = undisturbed()(model.forward)
    new_config = functools.partial(
        GaudiGenerationConfig, static_shapes=True, ignore_eos=True, limit_hpu_graphs=options.limit_hpu_graphs
    )
    return ThroughGenerate(model, new_config, lazy_mode=is_lazy, hpu_graphs=device.captures)


def _forget_classes(model_type: str) -> None:
    """transformers' packages remember each class at its first use, which would hide the patched ones."""
    package = sys.modules.get(f"transformers.models.{model_type_to_module_name(model_type)}")
    for name, value in list(vars(package).items()) if package else []:
        if isinstance(value, type):
            delattr(package, name)
