"""All replicas as one engine. One thread drives it, and Ray's threads only put events in its queue."""

from __future__ import annotations

import itertools
import logging
import operator
import queue
from collections import defaultdict
from collections.abc import Callable
from collections.abc import Sequence as Listed
from typing import TYPE_CHECKING, Any

from optimum_gen.engine.interface import Stats, TokenLogits
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import DeviceMemoryError, GenerationError, InputError
from optimum_gen.replicas.flight import Flight
from optimum_gen.replicas.messages import Answer, Call, Cancel, Log, News, Submit
from optimum_gen.replicas.prefixes import blocks_of
from optimum_gen.replicas.routing import DEATHS_TO_ISOLATE, Item, Router
from optimum_gen.replicas.state import Event, Link, ReplicaState, watch
from optimum_gen.request import Output, Request, prefix_key

if TYPE_CHECKING:
    from torch import Tensor

    from optimum_gen.loading.updating.catalog import Catalog

logger = logging.getLogger(__name__)

WAIT_SECONDS = 0.5
SMALLEST_BLOCK = 16  # tokens
FIRST_ROOM = 4096  # blocks
Events = queue.SimpleQueue[Event | None]


class Fleet:
    """Where `is_live`, tokens come as they are made. Otherwise they come at a request's end."""

    model = decoder = past_key_values = None  # those are in the replicas

    def __init__(self, links: Listed[Link], events: Events, is_live: bool) -> None:
        self.replicas = [ReplicaState(index, link) for index, link in enumerate(links)]
        self._events, self._is_live, self._router = events, is_live, Router(len(links), is_live)
        self._stages: list[Callable[[Any], Any]] = []
        self._is_open = False  # for requests
        self._page_size: int | None = None
        self._keys = itertools.count()
        self._flights: dict[int, Flight] = {}  # of the unfinished requests, by id
        self._answers: dict[int, Any] = {}
        self._outputs: dict[int, list[Output]] = defaultdict(list)  # since the last step, by id
        self._deaths = 0
        for link in links:
            link.begin(0)

    def wait_for_places(self) -> None:
        while any(replica.state == "placing" for replica in self.replicas):
            self._pump(wait=True)

    def share_prefixes(self, page_size: int) -> None:
        self._page_size = page_size

    def stage(self, function: Callable[[Any], Any]) -> list[Any]:
        """Every replica calls this on its copy, now and after each restart. The first error is raised."""
        self._stages.append(function)
        self._is_open = False
        for replica in self.replicas:
            if replica.state in ("starting", "ready"):
                replica.state = "starting"
                replica.outbox.append(Call(None, function))
        while any(replica.state != "ready" for replica in self.replicas):
            self._pump(wait=True)
        return [replica.answers[-1] for replica in self.replicas]

    def ask(self, function: Callable[[Any], Any]) -> Any:
        """The least busy replica calls this on its copy."""
        for _ in range(DEATHS_TO_ISOLATE):
            while not (started := [replica for replica in self.replicas if replica.state == "ready"]):
                self._pump(wait=True)
            replica = min(started, key=lambda each: self._router.lanes[each.index].load)
            key, epoch = next(self._keys), replica.epoch
            replica.outbox.append(Call(key, function))
            while replica.epoch == epoch and key not in self._answers:
                self._pump(wait=True)
            if key in self._answers:
                return self._answers.pop(key)
        raise GenerationError(f"{DEATHS_TO_ISOLATE} replicas died while they worked on this request.")

    def wake(self) -> None:
        """Ends a step's wait. Any thread may call it."""
        self._events.put(None)

    def submit(self, request_id: int, request: Request) -> None:
        self._is_open = True
        blocks = []
        if self._page_size:
            scope = request.adapter, request.cache_scope
            key = prefix_key(request.prompt.token_ids[:-1], request.prompt.images)
            blocks = blocks_of(key, scope, max(self._page_size, SMALLEST_BLOCK))
        flight = self._flights[request_id] = Flight(request, Item(request_id, blocks, request.ticket))
        self._router.add(flight.item)

    def cancel(self, request_id: int) -> None:
        self._outputs.pop(request_id, None)
        flight = self._flights.pop(request_id, None)  # it may have landed since the last step
        if flight is not None and (index := self._router.remove(flight.item)) is not None:
            self.replicas[index].outbox.append(Cancel(request_id))

    def step(self) -> list[Output]:
        self._pump(wait=bool(self._flights) and not self._outputs)
        outputs = [output for own in self._outputs.values() for output in own]
        self._outputs.clear()
        return outputs

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        self.stage(operator.methodcaller("warm_up", workload))

    def open(self) -> None:
        """Starting is over. From here on, the replicas that are left go on without those that fail."""
        self._is_open = True

    def stats(self) -> Stats:
        # A counter that fell when one replica died would look like a restart of all to Prometheus.
        total = Stats.summed(stats for replica in self.replicas for stats in (replica.stats, replica.past_stats))
        return total._replace(waiting=max(len(self._flights) - total.running, 0))

    def drop_graphs(self, cause: str) -> None:
        raise InputError("The graphs are in the replicas, and cannot be dropped from here.")

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        return self.ask(operator.methodcaller("prompt_logits", token_ids))

    def last_logits(self) -> dict[int, TokenLogits]:
        raise InputError("A step's logits stay in the replicas.")

    def weight_catalogs(self) -> list[Catalog]:
        raise InputError("The weights are in the replicas, and cannot be updated from here.")

    def forget_results(self) -> None:
        raise InputError("The prefix caches are in the replicas, and cannot be cleared from here.")

    def free_cache(self) -> None:
        raise InputError("Replicas cannot sleep: each has its cards to itself. Close them to free the cards.")

    def restore_cache(self) -> None:
        """Replicas never sleep."""

    def _pump(self, wait: bool) -> None:
        """Sends what is due and takes in what has come. With `wait`, it waits a while if nothing has."""
        if not self._take_events(timeout=0) and wait:
            self._send()
            self._take_events(WAIT_SECONDS)
        self._send()
        watch(self.replicas, needs_all=not self._is_open)

    def _take_events(self, timeout: float) -> bool:
        try:
            events = [self._events.get(timeout=timeout)]
        except queue.Empty:
            return False
        for event in events + [self._events.get() for _ in range(self._events.qsize())]:
            if event is not None and event.epoch == self.replicas[event.replica].epoch:
                self._handle(self.replicas[event.replica], event)
        return True

    def _send(self) -> None:
        for index, item in self._router.assign():
            self.replicas[index].outbox.append(Submit(item.key, self._flights[item.key].depart()))
            self.replicas[index].requests += 1
        for replica, lane in zip(self.replicas, self._router.lanes, strict=True):
            if (replica.outbox or lane.is_paused) and not replica.is_posting:
                replica.post(self._deaths)

    def _handle(self, replica: ReplicaState, event: Event) -> None:
        if event.kind == "news":
            replica.link.collect(replica.epoch)
            for news in event.value:
                self._read(replica, news)
        elif event.kind == "posted":
            replica.is_posting = False
            if event.value == self._deaths:
                self._router.lanes[replica.index].is_paused = False
        elif event.kind == "begun":
            replica.begin(event.value, self._stages)
        else:
            self._bury(replica, replica.last_words or GenerationError(event.value))

    def _read(self, replica: ReplicaState, news: News) -> None:
        if isinstance(news, Output):
            if (flight := self._flights.get(news.id)) is not None:  # else it was cancelled
                self._outputs[news.id].append(flight.receive(news))
                if news.is_last:
                    self._router.remove(self._flights.pop(news.id).item)
        elif isinstance(news, Stats):
            replica.stats = news if news.rows else replica.stats
            if replica.state == "starting" and len(replica.answers) == len(self._stages):
                self._make_ready(replica)
            if replica.state == "ready":
                self._router.open(replica.index, replica.stats.rows, self._room(replica.stats))
        elif isinstance(news, Answer):
            if news.key is None:
                replica.answers.append(news.value)
            else:
                self._answers[news.key] = news.value
        elif isinstance(news, Log):
            if news.level >= logging.WARNING or replica.index == 0:  # the others would say the same
                logging.getLogger(news.name).log(news.level, "%s", news.text)
        else:
            replica.last_words = news.error
            # Another try would end the same way, as it does without replicas. A server goes on for its other users.
            is_final = isinstance(news.error, InputError | DeviceMemoryError) and replica.state == "ready"
            if not self._is_open or (is_final and not self._is_live):
                raise news.error

    def _room(self, stats: Stats) -> int:
        """In blocks. A pool has no pages before its first request, and may grow with later ones."""
        size = self._page_size or 0
        return stats.pages * size // max(size, SMALLEST_BLOCK) or FIRST_ROOM

    def _make_ready(self, replica: ReplicaState) -> None:
        replica.state = "ready"
        if replica.epoch and self._is_open:
            logger.info("Replica %d is ready again, as process %d.", replica.index, replica.pid)

    def _bury(self, replica: ReplicaState, cause: BaseException) -> None:
        replica.restart(cause)
        if (item := self._router.close(replica.index)) is not None:
            del self._flights[item.key]
            message = f"{item.deaths} replicas died while they ran this request, the last with no other."
            error = GenerationError(" ".join([message, *str(cause).splitlines()[-1:]]))
            self._outputs[item.key].append(Output(item.key, error=error))
        # Replicas die together when their host does. Each must answer first, or its death would count against more.
        self._deaths += 1
        for lane in self._router.lanes:
            lane.is_paused = bool(lane.rows)
