"""Opens and loads a model that embeds or reranks. It imports torch, so the device must be prepared first."""

import dataclasses

import torch

from optimum_gen.config import RunConfig
from optimum_gen.devices.base import Device
from optimum_gen.engine.pooling.backbones import Backbone, DecoderBackbone, EncoderBackbone
from optimum_gen.engine.pooling.engine import PoolingEngine
from optimum_gen.engine.pooling.packing import Packing
from optimum_gen.errors import InputError
from optimum_gen.inputs.pooling import PoolingProcessor
from optimum_gen.loading.pooling_source import PoolingSource
from optimum_gen.loading.pooling_weights import load_encoder, load_headless_decoder, load_pooler
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.startup.state import Startup

LONGEST_TEXT = 8192  # a text takes one step, whose mask grows with the square of its length
TEXTS_IN_FLIGHT = 64  # the least that jobs and replicas hand an engine, so that it can fill its rows
# The tokens of a step, and the width of an encoder's rows. A wider row wastes less on padding, and more on attention.
CARD_STEP, CARD_ROW = 4096, 512
CPU_STEP, CPU_ROW = 512, 256
GENERATING_OPTIONS = (
    *("peft_model", "adapters", "quantize", "disk_offload", "chat_template"),
    *("assistant_model", "use_mtp", "prompt_lookup_num_tokens", "count_expert_load"),
)


def open_pooling(options: Options, source: PoolingSource, device: Device, group: Group, uses_fp8: bool) -> Startup:
    """Refuse what such a model cannot use, and settle the longest text."""
    task = source.pooling.task
    unfit = ["quant_config"] if uses_fp8 else [name for name in GENERATING_OPTIONS if getattr(options, name)]
    if unfit:
        raise InputError(
            f"{unfit[0]} is only for models that generate, and this one is loaded to {task}. "
            "Drop it or, for a decoder, give --task generate."
        )
    if source.is_encoder and group.size > 1:
        raise InputError("An encoder cannot be split across ranks. Run it in one process, or use --replicas.")
    source.architecture.shard(group.rank, group.size)  # refuses more ranks than heads

    length, cause = _longest_text(options, source)
    batch_size = max(options.batch_size, TEXTS_IN_FLIGHT)
    options = dataclasses.replace(
        options, task=task, max_length=length, batch_size=batch_size, page_size=None, pages_by_default=False
    )
    config = RunConfig(options=options, max_length=length, max_length_cause=cause)
    device.configure(config)
    processor = PoolingProcessor(source)
    processor.limit_length(length, cause)
    return Startup(config=config, device=device, group=group, source=source, processor=processor)


def load_pooling_engine(startup: Startup, source: PoolingSource) -> PoolingEngine:
    device = startup.device
    step_tokens, row_width = (CARD_STEP, CARD_ROW) if device.builds_per_shape else (CPU_STEP, CPU_ROW)
    packing = Packing(
        max_length=startup.config.max_length,
        step_tokens=startup.options.prefill_chunk or step_tokens,
        shared_width=row_width if source.is_encoder else 0,
        is_static=device.builds_per_shape,
    )
    pooler = load_pooler(source)
    backbone: Backbone
    with torch.inference_mode(False), torch.no_grad(), device.explaining_memory("loading the weights", "Use --bf16."):
        if source.is_encoder:
            backbone = EncoderBackbone(load_encoder(source, device))
        else:
            backbone = DecoderBackbone(load_headless_decoder(source, device, startup.group), packing.max_tokens)
    return PoolingEngine(backbone, pooler, packing, device)


def _longest_text(options: Options, source: PoolingSource) -> tuple[int, str]:
    """Its length and the cause of that limit. By default it is where sentence-transformers would truncate."""
    if options.max_length is not None:
        if options.max_length > LONGEST_TEXT:
            raise InputError(
                f"max_length is {options.max_length}, but a pooled text has at most {LONGEST_TEXT} tokens."
            )
        return options.max_length, ""
    stated = source.pooling.max_length or source.tokenizer.model_max_length
    length = min(stated, source.architecture.context_length, LONGEST_TEXT)
    return length, f"this model reads at most {length}"
