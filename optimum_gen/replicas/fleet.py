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
from optimum_gen.replicas.lives import Event, Life, Link, watch
from optimum_gen.replicas.messages import Answer, Call, Cancel, Log, News, Submit
from optimum_gen.replicas.prefixes import blocks_of
from optimum_gen.replicas.routing import DEATHS_TO_ISOLATE, Item, Router
from optimum_gen.request import Output, Request

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

WAIT_SECONDS = 0.5
SMALLEST_BLOCK = 16  # tokens
FIRST_ROOM = 4096  # blocks
Events = queue.SimpleQueue[Event | None]


class Fleet:
    """Where `is_live`, tokens come as they are made. Otherwise they come at a request's end."""

    model = decoder = past_key_values = None  # those are in the replicas

    def __init__(self, links: Listed[Link], events: Events, is_live: bool) -> None:
        self.lives = [Life(index, link) for index, link in enumerate(links)]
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
        while any(life.state == "placing" for life in self.lives):
            self._pump(wait=True)

    def share_prefixes(self, page_size: int) -> None:
        self._page_size = page_size

    def stage(self, function: Callable[[Any], Any]) -> list[Any]:
        """Every replica calls this on its copy, now and after each restart. The first error is raised."""
        self._stages.append(function)
        self._is_open = False
        for life in self.lives:
            if life.state in ("starting", "ready"):
                life.state = "starting"
                life.outbox.append(Call(None, function))
        while any(life.state != "ready" for life in self.lives):
            self._pump(wait=True)
        return [life.answers[-1] for life in self.lives]

    def ask(self, function: Callable[[Any], Any]) -> Any:
        """The least busy replica calls this on its copy."""
        for _ in range(DEATHS_TO_ISOLATE):
            while not (started := [life for life in self.lives if life.state == "ready"]):
                self._pump(wait=True)
            life = min(started, key=lambda each: self._router.lanes[each.index].load)
            key, epoch = next(self._keys), life.epoch
            life.outbox.append(Call(key, function))
            while life.epoch == epoch and key not in self._answers:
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
            scope = request.adapter, request.cache_salt or ""
            blocks = blocks_of(request.prompt.token_ids[:-1], scope, max(self._page_size, SMALLEST_BLOCK))
        flight = self._flights[request_id] = Flight(request, Item(request_id, blocks))
        self._router.add(flight.item)

    def cancel(self, request_id: int) -> None:
        self._outputs.pop(request_id, None)
        flight = self._flights.pop(request_id, None)  # it may have landed since the last step
        if flight is not None and (index := self._router.remove(flight.item)) is not None:
            self.lives[index].outbox.append(Cancel(request_id))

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
        total = Stats(*map(sum, zip(*(life.stats for life in self.lives), strict=True)))
        return total._replace(waiting=max(len(self._flights) - total.running, 0))

    def drop_graphs(self, cause: str) -> None:
        raise InputError("The graphs are in the replicas, and cannot be dropped from here.")

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        return self.ask(operator.methodcaller("prompt_logits", token_ids))

    def last_logits(self) -> dict[int, TokenLogits]:
        raise InputError("A step's logits stay in the replicas.")

    def _pump(self, wait: bool) -> None:
        """Sends what is due and takes in what has come. With `wait`, it waits a while if nothing has."""
        if not self._take_events(timeout=0) and wait:
            self._send()
            self._take_events(WAIT_SECONDS)
        self._send()
        watch(self.lives, needs_all=not self._is_open)

    def _take_events(self, timeout: float) -> bool:
        try:
            events = [self._events.get(timeout=timeout)]
        except queue.Empty:
            return False
        for event in events + [self._events.get() for _ in range(self._events.qsize())]:
            if event is not None and event.epoch == self.lives[event.replica].epoch:
                self._handle(self.lives[event.replica], event)
        return True

    def _send(self) -> None:
        for index, item in self._router.assign():
            self.lives[index].outbox.append(Submit(item.key, self._flights[item.key].depart()))
            self.lives[index].requests += 1
        for life, lane in zip(self.lives, self._router.lanes, strict=True):
            if (life.outbox or lane.is_paused) and not life.is_posting:
                life.post(self._deaths)

    def _handle(self, life: Life, event: Event) -> None:
        if event.kind == "news":
            life.link.collect(life.epoch)
            for news in event.value:
                self._read(life, news)
        elif event.kind == "posted":
            life.is_posting = False
            if event.value == self._deaths:
                self._router.lanes[life.index].is_paused = False
        elif event.kind == "begun":
            life.begin(event.value, self._stages)
        else:
            self._bury(life, life.last_words or GenerationError(event.value))

    def _read(self, life: Life, news: News) -> None:
        if isinstance(news, Output):
            if (flight := self._flights.get(news.id)) is not None:  # else it was cancelled
                self._outputs[news.id].append(flight.receive(news))
                if news.is_last:
                    self._router.remove(self._flights.pop(news.id).item)
        elif isinstance(news, Stats):
            life.stats = news if news.rows else life.stats
            if life.state == "starting" and len(life.answers) == len(self._stages):
                self._make_ready(life)
            if life.state == "ready":
                self._router.open(life.index, life.stats.rows, self._room(life.stats))
        elif isinstance(news, Answer):
            if news.key is None:
                life.answers.append(news.value)
            else:
                self._answers[news.key] = news.value
        elif isinstance(news, Log):
            if news.level >= logging.WARNING or life.index == 0:  # the others would say the same
                logging.getLogger(news.name).log(news.level, "%s", news.text)
        else:
            life.last_words = news.error
            # Another try would end the same way, as it does without replicas. A server goes on for its other users.
            is_final = isinstance(news.error, InputError | DeviceMemoryError) and life.state == "ready"
            if not self._is_open or (is_final and not self._is_live):
                raise news.error

    def _room(self, stats: Stats) -> int:
        """In blocks. A pool has no pages before its first request, and may grow with later ones."""
        size = self._page_size or 0
        return stats.pages * size // max(size, SMALLEST_BLOCK) or FIRST_ROOM

    def _make_ready(self, life: Life) -> None:
        life.state = "ready"
        if life.epoch and self._is_open:
            logger.info("Replica %d is ready again, as process %d.", life.index, life.pid)

    def _bury(self, life: Life, cause: BaseException) -> None:
        life.restart(cause)
        if (item := self._router.close(life.index)) is not None:
            del self._flights[item.key]
            message = f"{item.deaths} replicas died while they ran this request, the last with no other."
            error = GenerationError(" ".join([message, *str(cause).splitlines()[-1:]]))
            self._outputs[item.key].append(Output(item.key, error=error))
        # Replicas die together when their host does. Each must answer first, or its death would count against more.
        self._deaths += 1
        for lane in self._router.lanes:
            lane.is_paused = bool(lane.rows)
