"""`Startup` and `Generator` for a driver, which reads prompts and makes text, and needs no card."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from optimum_gen.engine.session import Session
from optimum_gen.errors import InputError
from optimum_gen.fp8.config import named_config, read_config
from optimum_gen.generator import Generator
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.loading.startup import Startup
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.placement import read_placement
from optimum_gen.replicas import host, private
from optimum_gen.replicas.fleet import Fleet
from optimum_gen.replicas.model_copy import Opened, open_copy
from optimum_gen.replicas.placement import CARDS
from optimum_gen.replicas.ranks import Start
from optimum_gen.replicas.settings import ReplicaOptions

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device, Memory

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Replicated(Startup):
    """Each replica runs `start`, which must be fit to pickle. `model`, `tokenizer` and `hub` name the same model."""

    def __init__(
        self,
        replica_options: ReplicaOptions,
        start: Start,
        options: Options,
        model: str,
        tokenizer: Any,
        is_live: bool,
        **hub: Any,
    ) -> None:
        _refuse_unfit(options)
        self.replica_options, self.group, self.fp8 = replica_options, Group(), None
        self._held = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._held.close)  # at exit, if not before
        try:
            self._start_replicas(start, options, is_live)
            if "torch" not in sys.modules:  # it is imported next, and must leave the cards alone
                os.environ.setdefault(host.AUTOLOAD, "0")

            from optimum_gen.loading.source import Source

            self.source = Source.from_pretrained(model, tokenizer=tokenizer, peft_model=options.peft_model, **hub)
            self._agree(self.fleet.stage(operator.methodcaller("open")))
        except BaseException:
            self.close()
            raise

    def load_engine(self) -> Fleet:
        self.fleet.stage(operator.methodcaller("load"))
        processes = ", ".join(str(replica.pid) for replica in self.fleet.replicas)
        logger.info("The replicas have loaded the model, as processes %s.", processes)
        return self.fleet

    def _start_replicas(self, start: Start, options: Options, is_live: bool) -> None:
        replica_options, variables = self.replica_options, host.carried_variables()
        assert replica_options.replicas is not None
        private.prepare(is_private=replica_options.ray_address is None)
        unwanted = {card: 0 for name, card in CARDS.items() if options.device not in (None, name)}
        address = replica_options.ray_address or self._held.enter_context(
            private.private_node({"CPU": private.cores_for(replica_options)} | unwanted)
        )

        from optimum_gen.replicas import cluster, links

        self._held.enter_context(cluster.joined(address))
        share = cluster.find_share(replica_options, options.device)
        worker_env = host.WorkerEnv(
            share, replica_options.ranks_per_replica, replica_options.ray_address is None, os.getcwd(), variables
        )
        make_copy = functools.partial(open_copy, start, dataclasses.replace(options, device=share.device), worker_env)
        self.fleet = links.start_fleet(
            make_copy, replica_options.replicas, share.resources, is_live, replica_options.hang_timeout
        )
        self.fleet.wait_for_places()  # they then open their devices while this process imports transformers

    def _agree(self, each: list[Opened]) -> None:
        """A request may go to any replica, so it must fit the one with the smallest pool."""
        opened = min(each, key=lambda each: each.max_length)
        self.options = options = opened.options
        self.device = cast("Device", _RemoteDevice(options.device or "", opened.dtype, self.fleet))
        self.source.add_unmerged(options)
        self.processor = InputProcessor(self.source, None)
        self.processor.limit_length(opened.max_length, opened.limit)
        self.processor.use_template(options.chat_template, options.tool_format)
        if options.page_size and options.prefix_caching is not False:
            self.fleet.share_prefixes(options.page_size)


class FleetGenerator(Generator):
    def _start(self, startup: Startup, longest: int | None = None) -> None:
        assert isinstance(startup, Replicated)
        self.options, self.device, self.group = startup.options, startup.device, startup.group
        self.tokenizer, self.processor = startup.source.tokenizer, startup.processor
        self.engine, self.model, self._startup = startup.load_engine(), None, startup
        self.session = Session(startup.fleet, self.group)
        self.max_rows = rows_of(startup)


def load_generator(startup: Startup) -> Generator:
    """Load the weights, here or in every replica."""
    return (FleetGenerator if isinstance(startup, Replicated) else Generator).from_startup(startup)


@contextlib.contextmanager
def closing(startup: Startup) -> Iterator[Startup]:
    """Ends its replicas and its private Ray, if it has any."""
    try:
        yield startup
    finally:
        if isinstance(startup, Replicated):
            startup.close()


def fleet_of(startup: Startup) -> Fleet | None:
    return startup.fleet if isinstance(startup, Replicated) else None


def rows_of(startup: Startup) -> int:
    """How many prompts run at once."""
    return startup.options.batch_size * (len(fleet.replicas) if (fleet := fleet_of(startup)) else 1)


def beside_model(startup: Startup, function: Callable[[Startup], T]) -> T:
    """Calls `function` in a process that has the device and the weights' files."""
    fleet = fleet_of(startup)
    return fleet.ask(operator.methodcaller("inspect", function)) if fleet else function(startup)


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
    """As much of a device as reports read."""

    name: str
    dtype: str
    fleet: Fleet

    def memory(self) -> Memory:
        return self.fleet.ask(operator.methodcaller("inspect", _memory))


def _memory(startup: Startup) -> Memory:
    return startup.device.memory()
