"""Whether a run's weights are in a form that can be updated in place."""

from __future__ import annotations

from typing import TYPE_CHECKING

from optimum_gen.engine.interface import Engine
from optimum_gen.startup.state import Startup

if TYPE_CHECKING:
    from optimum_gen.loading.updating.weights import Weights


def updatable_weights(startup: Startup, engine: Engine) -> Weights | str:
    """The engine's weights, or else what an update is refused with."""
    from optimum_gen.loading.updating.weights import Weights  # it imports torch, which must wait for the device

    if (obstacle := _obstacle(startup)) is not None:
        return f"update_weights cannot change {obstacle}"
    return Weights(engine.weight_catalogs, startup.device, startup.source.config, startup.source.wrapper_type)


def _obstacle(startup: Startup) -> str | None:
    source = startup.source
    if startup.deployment is not None:
        return "the weights of replicas, since one that restarts reads the files again. Start new replicas."
    if source.stored_format is not None:
        return f"a checkpoint that is stored quantized ({source.stored_format.name}). Load the unquantized one."
    if startup.options.quantize:
        return f"weights that were rounded by quantize={startup.options.quantize!r}. Load the model without quantize."
    if startup.fp8 is not None:
        return "a model under FP8, whose scales belong to the old weights. Load it without QUANT_CONFIG."
    if startup.config.streams_weights:
        return "weights that disk_offload reads again at every step. Use more cards, or load a new Generator."
    if source.adapter is not None:
        return (
            "weights that peft_model has merged an adapter into, since new ones may or may not include it. "
            "Give the adapter as adapters={name: folder}, which keeps it apart, or load a model that is already merged."
        )
    return None
