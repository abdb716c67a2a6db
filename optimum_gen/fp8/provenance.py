"""Checks that measurements are this model's: first by the names of its layers, then by their weights."""

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import nn

from optimum_gen.errors import InputError
from optimum_gen.fp8 import experts
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.fp8.measurements import Measurements
from optimum_gen.fp8.selection import dense_linears
from optimum_gen.fp8.store import how_to_measure
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.loading.checkpoint import Checkpoint, some
from optimum_gen.model.family import Family

TOLERANCE = 2**-7  # twice the rounding of bfloat16, in which maxima are usually kept
SAMPLED_WEIGHTS = 4


def under_own_names(measurements: Measurements, skeleton: nn.Module, family: Family) -> Measurements:
    """A few modules have another name under another version of transformers."""
    paths = dict(skeleton.named_modules())
    own = {
        spelling.removesuffix(".weight"): path for path in paths for spelling in family.stored_names(f"{path}.weight")
    }
    return {path if path in paths else own.get(path, path): maxima for path, maxima in measurements.items()}


def check_names(measurements: Measurements, skeleton: nn.Module, config: QuantConfig) -> None:
    modules = dict(skeleton.named_modules())
    if foreign := [path for path, maxima in measurements.items() if maxima.weight is not None and path not in modules]:
        _refuse(config, f"are another model's: this one has no {some(foreign, 1)}.")
    missing = [
        path
        for path, module in dense_linears(skeleton).items()
        if config.selects(path, type(module).__name__) and (path not in measurements or not measurements[path].inputs)
    ]
    missing += [
        f"{path}.experts"
        for path, module in modules.items()
        if isinstance(module, MoeBlock)
        and config.selects(experts.linears(path, 0)[0], "Linear")
        and not config.lists("blocklist", path, experts.BLOCK_CLASS)
        and not experts.reached(path, module.num_experts, measurements)
    ]
    is_unrelated = not measurements.keys() & modules.keys()
    if missing and (is_unrelated or not config.settings.get("ignore_modules_wo_measures")):
        _refuse(config, f"lack {some(missing, 1)}, so they are incomplete or another model's.")


def check_weights(
    measurements: Measurements, largest: Mapping[str, float], config: QuantConfig, tolerance: float = TOLERANCE
) -> None:
    """`largest` has the greatest magnitude in each whole layer's weights."""
    for path, actual in largest.items():
        measured = measurements[path].weight if path in measurements else None
        if measured is not None and abs(measured - actual) > tolerance * actual:
            _refuse(
                config,
                f"are those of another model, revision or adapter: the weights of {path} reached {measured:.4g} "
                f"there, and reach {actual:.4g} here.",
            )


def sample_checkpoint(measurements: Measurements, checkpoint: Checkpoint) -> dict[str, float]:
    """The greatest magnitude in a few layers, which is cheap to know before the model is loaded."""
    paths = [
        path
        for path, maxima in measurements.items()
        if maxima.weight is not None and f"{path}.weight" in checkpoint and "." in path  # a head may be tied
    ]
    sample = paths[:: max(len(paths) // SAMPLED_WEIGHTS, 1)][:SAMPLED_WEIGHTS]
    return {path: float(checkpoint.tensor(f"{path}.weight").to(torch.float32).abs().max()) for path in sample}


def largest_weights(model: nn.Module) -> dict[str, float]:
    """The greatest magnitude in this rank's slice of each linear layer that is loaded."""
    linears = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    return {path: float(module.weight.abs().max()) for path, module in linears.items() if not module.weight.is_meta}


def _refuse(config: QuantConfig, fault: str) -> NoReturn:
    raise InputError(f"The measurements in {config.stem.parent} {fault} {how_to_measure(config)}")
