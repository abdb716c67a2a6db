"""`Deployment`: the replicas of one run, with the Ray that they run on."""

import contextlib
import dataclasses
import functools
import logging
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from optimum_gen.options import Options
from optimum_gen.replicas import host, private
from optimum_gen.replicas.fleet import Fleet
from optimum_gen.replicas.loader import Loader
from optimum_gen.replicas.model_copy import Opened, open_copy
from optimum_gen.replicas.placement import CARDS
from optimum_gen.replicas.settings import ReplicaOptions

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Deployment:
    """Replicas that Ray has placed. They open their devices meanwhile, and live until `close`."""

    def __init__(self, replica_options: ReplicaOptions, loader: Loader, options: Options, is_live: bool) -> None:
        self.replica_options = replica_options
        self._held = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._held.close)  # at exit, if not before
        try:
            self.fleet = self._start_fleet(loader, options, is_live)
            self.fleet.wait_for_places()
        except BaseException:
            self.close()
            raise

    def open(self) -> Opened:
        """What the replica with the smallest pool has settled, since a request may go to any."""
        each: list[Opened] = self.fleet.stage(operator.methodcaller("open"))
        opened = min(each, key=lambda own: own.config.max_length)
        options = opened.config.options
        if options.page_size and options.prefix_caching is not False:
            self.fleet.share_prefixes(options.page_size)
        return opened

    def load(self) -> Fleet:
        """Load the weights in every replica."""
        self.fleet.stage(operator.methodcaller("load"))
        processes = ", ".join(str(replica.pid) for replica in self.fleet.replicas)
        logger.info("The replicas have loaded the model, as processes %s.", processes)
        return self.fleet

    def inspect(self, function: Callable[[Any], T]) -> T:
        """Call `function` in one replica, on the run that it has opened."""
        return self.fleet.ask(operator.methodcaller("inspect", function))

    def _start_fleet(self, loader: Loader, options: Options, is_live: bool) -> Fleet:
        asked = self.replica_options
        assert asked.replicas is not None
        variables = host.carried_variables()
        is_private = asked.ray_address is None
        private.prepare(is_private)
        unwanted = {card: 0 for name, card in CARDS.items() if options.device not in (None, name)}
        address = asked.ray_address or self._held.enter_context(
            private.private_node({"CPU": private.cores_for(asked)} | unwanted)
        )

        from optimum_gen.replicas import cluster, links  # these import Ray, which reads what `prepare` has set

        self._held.enter_context(cluster.joined(address))
        share = cluster.find_share(asked, options.device)
        worker_env = host.WorkerEnv(share, asked.ranks_per_replica, is_private, os.getcwd(), variables)
        make_copy = functools.partial(open_copy, loader, dataclasses.replace(options, device=share.device), worker_env)
        return links.start_fleet(make_copy, asked.replicas, share.resources, is_live, asked.hang_timeout)
