"""`build`: loads the weights of an open run. It is the only place that chooses an engine.

Some imports are inside the functions, because the device must set its environment before torch is imported.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from optimum_gen.engine.interface import Engine
from optimum_gen.engine.session import Session
from optimum_gen.startup.state import Startup
from optimum_gen.startup.updating import updatable_weights

if TYPE_CHECKING:
    from optimum_gen.engine.speculative.proposer import Proposer
    from optimum_gen.loading.assistant import Assistant
    from optimum_gen.model.decoder import Decoder


def build(startup: Startup, longest: int | None = None) -> Session:
    """Load the weights, here or in every replica. `longest` is the job's longest sequence, if that is known."""
    from optimum_gen.loading.pooling_source import PoolingSource
    from optimum_gen.startup.pooling import load_pooling_engine

    engine: Engine
    if startup.deployment is not None:
        engine = startup.deployment.load()
    elif isinstance(startup.source, PoolingSource):
        engine = load_pooling_engine(startup, startup.source)
    elif startup.source.family is None:
        engine = _plain_engine(startup)
    else:
        engine = _engine_core(startup, longest)
    weights = updatable_weights(startup, engine)
    if startup.fp8 is None:
        return Session(engine, startup.group, weights=weights)
    return Session(engine, startup.group, startup.fp8.save, weights)


def _plain_engine(startup: Startup) -> Engine:
    from optimum_gen.fallback.loading import load_plain_engine

    vocabulary = startup.processor.vocabulary
    return load_plain_engine(startup.config, startup.source, startup.device, startup.group, vocabulary)


def _engine_core(startup: Startup, longest: int | None) -> Engine:
    import torch

    from optimum_gen.engine.core import EngineCore
    from optimum_gen.engine.shapes import shapes_for
    from optimum_gen.engine.speculative.default_lookup import DRAFT_TOKENS, DefaultLookup, looks_up_by_default
    from optimum_gen.planning.fit import RunParts, warn_if_too_large

    config, source, device = startup.config, startup.source, startup.device
    if not config.streams_weights:
        parts = RunParts(config.options, device, startup.group, source, startup.fp8, startup.assistant)
        warn_if_too_large(parts, longest)
    with torch.inference_mode(False):
        decoder = _load_decoder(startup)
        proposer = _load_proposer(startup, startup.assistant, decoder) if startup.assistant else None
        vision = source.load_vision(device)
    pool_tokens = config.pool.tokens if config.pool else None
    shapes = shapes_for(config.options, source.architecture, device, pool_tokens)
    if proposer is None and looks_up_by_default(device, shapes):
        proposer, shapes = DefaultLookup(device.step_overhead), dataclasses.replace(shapes, draft_tokens=DRAFT_TOKENS)
    return EngineCore(
        decoder,
        shapes,
        startup.processor.vocabulary,
        measuring=config.fp8_mode == "measure",
        proposer=proposer,
        vision=vision,
    )


def _load_decoder(startup: Startup) -> Decoder:
    from optimum_gen.loading.build import load_decoder
    from optimum_gen.loading.unmerged import attach, attach_for_all
    from optimum_gen.loading.waiting import Waiting, load_or_stream

    config, source, device, fp8 = startup.config, startup.source, startup.device, startup.fp8
    assert source.family is not None
    checkpoint = source.open_checkpoint()
    if fp8 is not None:
        fp8.check_checkpoint(checkpoint)
    if startup.assistant is not None:
        startup.assistant.check(checkpoint)

    waiting: dict[str, Waiting] = {}  # the weights that stay on the host for now
    may_wait = fp8 is not None or config.streams_weights
    model = (source.config, source.family, source.architecture, checkpoint)
    decoder = load_decoder(*model, device, startup.group, waiting if may_wait else None)
    if config.fp8_mode != "quantize":  # which sends each weight itself, as it quantizes it
        remedy = "Use --bf16, more cards with gaudi_spawn.py, or --disk_offload."
        with device.explaining_memory("loading the weights", remedy):
            load_or_stream(waiting, decoder.layers if config.streams_weights else (), device)
    if fp8 is not None:
        fp8.apply(decoder.model, waiting, checkpoint)
    if source.adapter_over_quantized is not None:
        attach_for_all(source.adapter_over_quantized, decoder)
    if source.adapters:
        attach(source.adapters, decoder)
    return decoder


def _load_proposer(startup: Startup, assistant: Assistant, decoder: Decoder) -> Proposer:
    from optimum_gen.engine.speculative.draft_head import DraftHead
    from optimum_gen.engine.speculative.draft_model import DraftModel
    from optimum_gen.engine.speculative.shapes import AssistantShapes
    from optimum_gen.planning.drafts import cost_of

    cost = cost_of(assistant, startup.source, startup.device, startup.group.size)
    eos_ids = startup.processor.vocabulary.eos_ids
    if assistant.is_head:
        return DraftHead(assistant.load(decoder), eos_ids, cost)
    shapes = AssistantShapes(startup.options, assistant.architecture, startup.device)
    return DraftModel(assistant.load(decoder), eos_ids, cost, shapes)
