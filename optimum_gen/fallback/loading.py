"""Loads a model that has no family, and says what that costs."""

import contextlib
import functools
import logging

import torch

from optimum_gen.config import RunConfig
from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError, first_line
from optimum_gen.fallback import habana
from optimum_gen.fallback.drivers import Driver, ThroughGenerate, in_stretches, without_cache
from optimum_gen.fallback.engine import PlainEngine
from optimum_gen.loading.source import Source
from optimum_gen.model.family import Module
from optimum_gen.parallel.group import Group
from optimum_gen.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# The options that act without the engine. Any other that is not at its default is named.
APPLIED = {"device", "dtype", "peft_model", "max_length", "recipe_cache", "sdp_on_bf16", "verbose"}
APPLIED |= {"use_kv_cache", "trim_logits", "allow_optimum_habana", "max_length_cap", "slot_length_cap", "quant_config"}
APPLIED |= {"chat_template", "tool_format", "habana_defaults"}
FLAG_NAMES = {"count_expert_load": "show_expert_load"}
GRAPH_OPTIONS = {"use_hpu_graphs", "limit_hpu_graphs", "max_graphs"}


def load_plain_engine(
    config: RunConfig, source: Source, device: Device, group: Group, vocabulary: Vocabulary
) -> PlainEngine:
    """The engine that runs a model through its own code, one request at a time."""
    options = config.options
    if group.size > 1:
        raise InputError(
            f"Model type {source.model_type!r} has no family here, so it cannot be split across ranks. "
            "Run it in one process."
        )
    may_use_habana = options.allow_optimum_habana and device.name == "hpu" and not source.has_remote_code
    uses_habana = may_use_habana and habana.take_over(source.model_type)
    logger.warning(
        "Model type %r has no family here, so it runs through %s, one prompt at a time%s.",
        source.model_type,
        "optimum-habana" if uses_habana else "plain transformers",
        ", and the card compiles anew for each length" if device.name == "hpu" and not uses_habana else "",
    )
    if source.stored_format is not None:
        logger.warning(
            "Its %s weights are dequantized while loading, and take their full size.", source.stored_format.name
        )
    applied = APPLIED | GRAPH_OPTIONS if uses_habana and device.captures else APPLIED
    if idle := [name for name in config.unused_options if name not in applied]:
        flags = " ".join(f"--{FLAG_NAMES.get(name, name)}" for name in idle)
        logger.warning("No effect here, for lack of a family: %s", flags)

    with torch.inference_mode(False), device.explaining_memory("loading the weights", "Use --bf16."):
        model = source.load_plain_model(device.weight_dtype, device.torch_device)
        driver = in_stretches(habana.static_driver(model, device)) if uses_habana else _working_driver(model, device)
    return PlainEngine(model, driver, device, source.config.vocab_size, vocabulary)


def _working_driver(model: Module, device: Device) -> Driver:
    """Remote code that was written for an older transformers often has a sound forward and a broken cache."""
    cached = ThroughGenerate(model)
    if (cache_fault := _fault(cached, device)) is None:
        return cached
    uncached = functools.partial(without_cache, model)
    if fault := _fault(uncached, device):
        raise InputError(f"This model's own code fails on {device.name}: {first_line(fault)}") from fault
    logger.warning("This model's generate fails (%s), so it runs slowly, without a cache.", first_line(cache_fault))
    return uncached


def _fault(driver: Driver, device: Device) -> Exception | None:
    """What goes wrong in a prompt and one decode step."""
    try:
        with contextlib.closing(driver([1, 1], 2)) as steps:
            next(steps)
            steps.send(1)
    except Exception as error:
        if device.is_out_of_memory(error):
            raise
        return error
    return None
