"""From options and a model's name to a running engine, in the order that Gaudi and early errors need.

Imports are inside the methods because the device must set its environment before torch is imported.
"""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from optimum_gen.devices import find_device, open_device
from optimum_gen.errors import InputError
from optimum_gen.fp8.adapt import fit_options
from optimum_gen.fp8.config import named_config, read_config, saved_config
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.planning.defaults import with_checkpoint_dtype, without_unusable_fast_path

if TYPE_CHECKING:
    from optimum_gen.engine.interface import Engine
    from optimum_gen.engine.speculative.proposer import Proposer
    from optimum_gen.fp8.runs import Run
    from optimum_gen.loading.assistant import Assistant
    from optimum_gen.loading.source import Source
    from optimum_gen.model.decoder import Decoder

logger = logging.getLogger(__name__)

# The fp8 extra installs torchao, and transformers then imports it. On every rank, it would log these harmless lines.
logging.getLogger("torchao").addFilter(lambda record: not record.getMessage().startswith("Failed to load"))
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in record.getMessage())


class Startup:
    """Everything short of the weights: the device, the other ranks, the config and the tokenizer."""

    def __init__(self, options: Options, model: Any, tokenizer: Any = None, group: Group | None = None, **hub: Any):
        """`model` is a loaded model, or a name to which the keywords of `Source.from_pretrained` apply."""
        named = named_config(options) or saved_config(options, model, hub.get("subfolder", ""))
        quant_config = read_config(named) if named else None
        if options.save_quantized_model_with_inc and (quant_config is None or quant_config.measures):
            raise InputError(
                "--save_quantized_model_with_inc needs a QUANT_CONFIG that quantizes, such as maxabs_quant."
            )
        if options.adapters and quant_config is not None and quant_config.measures:
            raise InputError("FP8 measures the base model. Leave out adapters (--lora_modules) until it is quantized.")
        source = None
        # The device needs these defaults settled, and they depend on the config.
        if options.follows_checkpoint_dtype or (options.wants_graphs and not options.asks_for_graphs):
            find_device(options)  # which prepares for importing torch, and names a missing card before any download
            source = _read_source(options, model, tokenizer, hub)
            options = without_unusable_fast_path(options, has_family=source.family is not None)
            if options.follows_checkpoint_dtype:
                stored = source.stored_dtype()
                options = with_checkpoint_dtype(options, stored, quant_config, is_loaded=not isinstance(model, str))
                if options.dtype != stored:
                    logger.info("This %s checkpoint runs in %s here. --dtype chooses another.", stored, options.dtype)
        self.device = open_device(options if quant_config is None else fit_options(options, quant_config))

        from optimum_gen.loading.assistant import find_assistant
        from optimum_gen.loading.formats import weight_format
        from optimum_gen.parallel.join import join
        from optimum_gen.planning.fit import must_stream
        from optimum_gen.planning.pool import settle_pool

        self.group = group or join(self.device.collective_backend, use_deepspeed=options.parallel_strategy != "tp")
        self.source = source or _read_source(options, model, tokenizer, hub)
        if self.source.family is not None:
            self.source.architecture.shard(self.group.rank, self.group.size)  # refuses more ranks than heads
        weight_format(self.source.config, options.quantize)  # refuses what cannot be read or rounded
        self.source.add_unmerged(self.device.options)
        self.processor = InputProcessor(self.source, options.max_length, options.ignore_generation_config)
        self.processor.use_template(options.chat_template, options.tool_format)
        self.options = self.device.options
        self.assistant = None
        if quant_config is None or not quant_config.measures:  # measuring runs nothing but real text
            self.assistant = find_assistant(self.options, self.source, self.group.size, hub.get("token"))
        self.fp8: Run | None = None
        if quant_config is not None:
            from optimum_gen.fp8.runs import start_run

            self.fp8 = start_run(quant_config, self.source, self.device, self.group)
        self.streams = options.disk_offload and must_stream(self)  # each layer's weights, as it runs
        if self.streams:
            logger.warning("The weights do not fit, so every step reads them again, without graphs. This is slow.")
            self.device.captures = self.device.compiles = False
            self.options = self.device.options = dataclasses.replace(self.options, pages_by_default=False)
        self.most_tokens = settle_pool(self)
        if options.max_length is None and options.max_length_cap:  # last, since it gives way to a smaller pool too
            self.processor.limit_length(min(options.max_length_cap, self.processor.max_length))
            self.device.options = dataclasses.replace(self.device.options, max_length=self.processor.max_length)
            self.options = dataclasses.replace(self.options, max_length=self.processor.max_length)

    def load_engine(self) -> Engine:
        import torch

        from optimum_gen.engine.core import EngineCore
        from optimum_gen.engine.shapes import shapes_for
        from optimum_gen.loading.build import load_decoder
        from optimum_gen.loading.unmerged import attach
        from optimum_gen.loading.waiting import Waiting, load_or_stream

        source = self.source
        if source.family is None:
            from optimum_gen.fallback.loading import load_plain_engine

            return load_plain_engine(source, self.device, self.group, self.processor.vocabulary)
        with torch.inference_mode(False):
            checkpoint = source.open_checkpoint()
            if self.fp8 is not None:
                self.fp8.check_checkpoint(checkpoint)
            if self.assistant is not None:
                self.assistant.check(checkpoint)
            waiting: dict[str, Waiting] = {}
            model = (source.config, source.family, source.architecture, checkpoint)
            decoder = load_decoder(*model, self.device, self.group, waiting if self.fp8 or self.streams else None)
            if self.fp8 is None or self.fp8.measures:
                remedy = "Use --bf16, more cards with gaudi_spawn.py, or --disk_offload."
                with self.device.explaining_memory("loading the weights", remedy):
                    load_or_stream(waiting, decoder.layers if self.streams else (), self.device)
            if self.fp8 is not None:
                self.fp8.apply(decoder.model, waiting, checkpoint)
            if source.adapters:
                attach(source.adapters, decoder)
            proposer = self._load_proposer(self.assistant, decoder) if self.assistant else None
        buckets = shapes_for(self.options, source.architecture, self.device, self.most_tokens)
        return EngineCore(
            decoder,
            buckets,
            self.processor.vocabulary,
            measuring=self.fp8 is not None and self.fp8.measures,
            proposer=proposer,
        )

    def _load_proposer(self, assistant: Assistant, model: Decoder) -> Proposer:
        from optimum_gen.engine.speculative.draft_head import DraftHead
        from optimum_gen.engine.speculative.draft_model import DraftModel
        from optimum_gen.engine.speculative.shapes import AssistantShapes
        from optimum_gen.planning.drafts import cost_of

        cost, eos_ids = cost_of(assistant, self.source, self.device, self.group.size), self.processor.vocabulary.eos_ids
        if assistant.is_head:
            return DraftHead(assistant.load(model), eos_ids, cost)
        shapes = AssistantShapes(self.options, assistant.architecture, self.device)
        return DraftModel(assistant.load(model), eos_ids, cost, shapes)

    def save_measurements(self) -> None:
        if self.fp8 is not None:
            self.fp8.save()


def _read_source(options: Options, model: Any, tokenizer: Any, hub: dict[str, Any]) -> Source:
    from optimum_gen.loading.source import Source

    if isinstance(model, str):
        return Source.from_pretrained(model, tokenizer=tokenizer, peft_model=options.peft_model, **hub)
    source = Source.from_model(model, tokenizer)
    if options.peft_model:
        source.add_adapter(options.peft_model)
    return source
