"""Opens a run in this process, in the order that Gaudi and early errors need.

Some imports are inside the functions, because the device must set its environment before torch is imported.
"""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any

from optimum_gen.config import PoolSize
from optimum_gen.devices import find_device, open_device
from optimum_gen.errors import InputError
from optimum_gen.fp8.config import QuantConfig, named_config, read_config, saved_config
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.planning.sizes import in_units
from optimum_gen.startup import defaults
from optimum_gen.startup.imports import import_libraries
from optimum_gen.startup.state import Startup

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device
    from optimum_gen.loading.source import Source

logger = logging.getLogger(__name__)

# The fp8 extra installs torchao, and transformers then imports it. On every rank, it would log these harmless lines.
logging.getLogger("torchao").addFilter(lambda record: not record.getMessage().startswith("Failed to load"))
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in record.getMessage())


def open_run(
    options: Options,
    model: Any,
    tokenizer: Any = None,
    group: Group | None = None,
    owns_process: bool = False,
    **hub: Any,
) -> Startup:
    """Open the device, join the other ranks, read the config and the tokenizer, and settle the options.

    `model` is a loaded model, or a name to which the keywords of `Source.from_pretrained` apply.
    `owns_process` is for a command that runs nobody else's code.
    """
    quant_config = _read_quant_config(options, model, hub.get("subfolder", ""))
    import_libraries(options, quant_config is not None, owns_process)
    source = None
    # The device needs the dtype and the fast path settled, and their defaults depend on the model's config.
    if options.follows_checkpoint_dtype or (options.wants_graphs and not options.asks_for_graphs):
        find_device(options)  # which prepares for importing torch, and names a missing card before any download
        source = _read_source(options, model, tokenizer, hub)
        options = _with_model_defaults(options, source, quant_config, is_loaded=not isinstance(model, str))
    if quant_config is not None:
        options = defaults.fit_options(options, quant_config)
    options = defaults.with_dtype_of_several_cards(options)
    device = open_device(options)

    from optimum_gen.fp8.runs import start_run
    from optimum_gen.loading.assistant import find_assistant
    from optimum_gen.loading.formats import weight_format
    from optimum_gen.loading.pooling_source import PoolingSource
    from optimum_gen.parallel.join import join
    from optimum_gen.planning.fit import RunParts, must_stream
    from optimum_gen.startup.pooling import open_pooling
    from optimum_gen.startup.resolve import Hardware, ModelFacts, resolve

    group = group or join(device.collective_backend, use_deepspeed=options.parallel_strategy != "tp")
    source = source or _read_source(options, model, tokenizer, hub)
    if isinstance(source, PoolingSource):
        return open_pooling(options, source, device, group, uses_fp8=quant_config is not None)
    if source.family is not None:
        source.architecture.shard(group.rank, group.size)  # refuses more ranks than heads
    weight_format(source.config, options.quantize)  # refuses what cannot be read or rounded
    source.add_unmerged(options)
    source.add_vision(options)
    processor = InputProcessor(source, options.max_length, options.ignore_generation_config)
    processor.use_template(options.chat_template, options.tool_format)
    assistant = None
    if quant_config is None or not quant_config.measures:  # measuring runs nothing but real text
        assistant = find_assistant(options, source, group.size, hub.get("token"))
    fp8 = None if quant_config is None else start_run(quant_config, source, device, group)

    lacks_room = options.disk_offload and must_stream(RunParts(options, device, group, source, fp8, assistant))
    if lacks_room:
        logger.warning("The weights do not fit, so every step reads them again, without graphs. This is slow.")
    facts = ModelFacts(
        config=source.config,
        family=source.family,
        architecture=source.architecture,
        adapters=source.held_adapters,
        assistant=assistant,
        quant_config=fp8.config if fp8 else None,
        vision=source.vision,
    )
    hardware = Hardware(device, group.size, lambda: _memory_of_a_rank(device, group), lacks_room)
    config = resolve(options, facts, hardware)
    if config.pool is not None:
        _check_pool(config.pool, device.name)
    device.configure(config)
    processor.limit_length(config.max_length, config.max_length_cause)
    return Startup(
        config=config, device=device, group=group, source=source, processor=processor, assistant=assistant, fp8=fp8
    )


def _read_quant_config(options: Options, model: Any, subfolder: str) -> QuantConfig | None:
    """The FP8 config of this run. Options that cannot go with it are refused."""
    named = named_config(options) or saved_config(options, model, subfolder)
    quant_config = read_config(named) if named else None
    if options.save_quantized_model_with_inc and (quant_config is None or quant_config.measures):
        raise InputError("--save_quantized_model_with_inc needs a QUANT_CONFIG that quantizes, such as maxabs_quant.")
    if options.adapters and quant_config is not None and quant_config.measures:
        raise InputError("FP8 measures the base model. Leave out adapters (--lora_modules) until it is quantized.")
    return quant_config


def _read_source(options: Options, model: Any, tokenizer: Any, hub: dict[str, Any]) -> Source:
    from optimum_gen.loading.pooling_source import open_source
    from optimum_gen.loading.source import Source

    if isinstance(model, str):
        return open_source(model, options, tokenizer=tokenizer, **hub)
    if options.task not in (None, "generate"):
        raise InputError(f"To {options.task}, a model is read from its files. Use Generator.from_pretrained.")
    source = Source.from_model(model, tokenizer)
    if options.peft_model:
        source.add_adapter(options.peft_model)
    return source


def _with_model_defaults(options: Options, source: Source, fp8: QuantConfig | None, is_loaded: bool) -> Options:
    from optimum_gen.loading.pooling_source import PoolingSource

    if not isinstance(source, PoolingSource):
        options = defaults.without_unusable_fast_path(options, has_family=source.family is not None)
    if options.follows_checkpoint_dtype:
        stored = source.stored_dtype()
        options = defaults.with_checkpoint_dtype(options, stored, fp8, is_loaded)
        if options.dtype != stored:
            logger.info("This %s checkpoint runs in %s here. --dtype chooses another.", stored, options.dtype)
    return options


def _memory_of_a_rank(device: Device, group: Group) -> int:
    """Rank 0's bytes, since the ranks must agree on every page. The ranks on one host share a CPU's memory."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or group.size) if device.name == "cpu" else 1
    return group.share(device.memory().total // sharers)


def _check_pool(pool: PoolSize, device_name: str) -> None:
    if pool.refusal:
        raise InputError(pool.refusal)
    if pool.tokens > pool.most_tokens:
        logger.warning(
            "A pool of %d tokens leaves little of the %s's %s for activations. Without cache_tokens it would hold %d.",
            *(pool.tokens, device_name, in_units(pool.memory), pool.most_tokens),
        )
