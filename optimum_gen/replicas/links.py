"""Replicas as Ray's actors. Ray places them, carries their mail, and restarts their processes."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

import ray
import ray._private.worker

from optimum_gen.errors import first_line
from optimum_gen.replicas import cards
from optimum_gen.replicas.fleet import Events, Fleet
from optimum_gen.replicas.messages import Order
from optimum_gen.replicas.placement import CARDS
from optimum_gen.replicas.replica import MakeCopy, Replica
from optimum_gen.replicas.settings import TIMEOUT_SECONDS
from optimum_gen.replicas.state import Event

OPEN_CALLS = 3  # a collect, a post, and the begin that ends both


def start_fleet(
    make_copy: MakeCopy, count: int, resources: dict[str, int], is_live: bool, timeout: float = TIMEOUT_SECONDS
) -> Fleet:
    events, own = Events(), dict(resources)
    actor: Any = ray.remote(
        num_cpus=own.pop("CPU", 0),
        num_gpus=own.pop("GPU", 0),
        resources=own,
        max_restarts=-1,
        max_concurrency=OPEN_CALLS,
        enable_task_events=False,
    )(Replica)
    if CARDS["hpu"] in resources:
        make_copy = functools.partial(_with_module_ids, make_copy)
    links = [RayLink(actor.remote(make_copy, index, is_live, timeout), index, events) for index in range(count)]
    return Fleet(links, events, is_live)


def _with_module_ids(make_copy: MakeCopy, *arguments: Any) -> Any:
    """Runs in the replica. Only Ray knows whether it has handed out the node's own ids, or numbers from 0."""
    if ray._private.worker.global_worker.original_visible_accelerator_ids.get(CARDS["hpu"]) is None:
        cards.translate_indices()
    return make_copy(*arguments)


class RayLink:
    def __init__(self, actor: Any, index: int, events: Events) -> None:
        self._actor, self._index, self._events = actor, index, events

    def begin(self, epoch: int) -> None:
        """Of all calls, only this one waits for a restart."""
        self._report(self._actor.begin.options(max_task_retries=-1).remote(epoch), epoch, "begun", int)

    def post(self, epoch: int, orders: list[Order], mark: int) -> None:
        self._report(self._actor.post.remote(epoch, pickle.dumps(orders)), epoch, "posted", lambda _: mark)

    def collect(self, epoch: int) -> None:
        self._report(self._actor.collect.remote(epoch), epoch, "news", pickle.loads)

    def close(self) -> None:
        ray.kill(self._actor)

    def _report(
        self, call: Any, epoch: int, kind: Literal["begun", "posted", "news"], read: Callable[[Any], Any]
    ) -> None:
        def on_done(future: Future[Any]) -> None:
            try:
                event = Event(self._index, epoch, kind, read(future.result()))
            except Exception as error:
                event = Event(self._index, epoch, "died", _cause(error))
            self._events.put(event)

        call.future().add_done_callback(on_done)


def _cause(error: Exception) -> str:
    if isinstance(error, ray.exceptions.ActorUnavailableError | ConnectionResetError):
        return "Its process has ended, was killed because it hung, or cannot be reached."
    return str(error).strip() or first_line(error)
