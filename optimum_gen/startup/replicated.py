"""Opens a run in replicas. This process is their driver: it checks prompts and writes results, and needs no card."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from optimum_gen.errors import InputError
from optimum_gen.fp8.config import named_config, read_config
from optimum_gen.inputs.pooling import PoolingProcessor
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.placement import read_placement
from optimum_gen.replicas.deployment import Deployment
from optimum_gen.replicas.host import AUTOLOAD
from optimum_gen.replicas.loader import Loader
from optimum_gen.replicas.settings import ReplicaOptions
from optimum_gen.startup.build import build
from optimum_gen.startup.state import Startup

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device, Memory


def open_replicated(
    replica_options: ReplicaOptions,
    open_one: Callable[[Options], Startup],
    options: Options,
    model: str,
    tokenizer: Any,
    is_live: bool,
    **hub: Any,
) -> Startup:
    """Start the replicas, and take over the config that they settle.

    Each replica calls `open_one`, which must be fit to pickle. `model`, `tokenizer` and `hub` name the same model.
    """
    _refuse_unfit(options)
    deployment = Deployment(replica_options, Loader(open_one, build), options, is_live)
    try:
        if "torch" not in sys.modules:  # it is imported next, and must leave the cards alone
            os.environ.setdefault(AUTOLOAD, "0")

        from optimum_gen.loading.pooling_source import PoolingSource, open_source

        source = open_source(model, options, tokenizer=tokenizer, **hub)
        config, dtype = deployment.open()
        source.add_unmerged(config.options)
        processor: InputProcessor
        if isinstance(source, PoolingSource):
            processor = PoolingProcessor(source)
        else:
            source.add_vision(config.options)
            processor = InputProcessor(source, None, config.options.ignore_generation_config)
        processor.limit_length(config.max_length, config.max_length_cause)
        processor.use_template(config.options.chat_template, config.options.tool_format)
    except BaseException:
        deployment.close()
        raise
    device = cast("Device", _RemoteDevice(config.options.device or "", dtype, deployment))
    return Startup(
        config=config, device=device, group=Group(), source=source, processor=processor, deployment=deployment
    )


def _refuse_unfit(options: Options) -> None:
    if read_placement().size > 1:
        raise InputError("--replicas starts its own ranks. Drop the launcher, and give --ranks_per_replica.")
    if (named := named_config(options)) and read_config(named).measures:
        raise InputError("FP8 measures one copy of the model, and the replicas would each see a part. Drop --replicas.")
    if options.save_quantized_model_with_inc:
        raise InputError("Every replica would save the model to the same folder. Save it in a run without --replicas.")
    if options.count_expert_load:
        raise InputError("--show_expert_load counts in one copy of the model. Drop it, or --replicas.")


class _RemoteDevice(NamedTuple):
    """As much of a replica's device as reports read."""

    name: str
    dtype: str
    deployment: Deployment

    def memory(self) -> Memory:
        return self.deployment.inspect(_memory)


def _memory(startup: Startup) -> Memory:
    return startup.device.memory()
