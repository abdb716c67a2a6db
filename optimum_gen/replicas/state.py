"""The state of each replica, as the driver sees it: placed, started in stages, ready, dead, and started again."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from optimum_gen.engine.interface import Stats
from optimum_gen.errors import GenerationError
from optimum_gen.replicas.messages import Call, Order

logger = logging.getLogger(__name__)

FAILED_STARTS = 3  # in a row, after which a replica is given up
NOTICE_SECONDS = 30.0
PLACE_SECONDS = 300.0  # for Ray to find a place, while nothing else can go on

Status = Literal["placing", "starting", "ready", "gone"]


class Event(NamedTuple):
    replica: int
    epoch: int
    kind: Literal["begun", "posted", "news", "died"]
    value: Any  # the process id; the mark of the post; a list of news; the cause


class Link(Protocol):
    """The way to one replica. No call waits: each ends in an event, which is `died` if it failed."""

    def begin(self, epoch: int) -> None: ...
    def post(self, epoch: int, orders: list[Order], mark: int) -> None: ...
    def collect(self, epoch: int) -> None: ...
    def close(self) -> None: ...


@dataclass(eq=False)
class ReplicaState:
    """The driver's record of one replica, across all its restarts."""

    index: int
    link: Link
    state: Status = "placing"
    epoch: int = 0  # how often it has died
    pid: int = 0
    failed_starts: int = 0
    requests: int = 0  # that it was sent, ever
    answers: list[Any] = field(default_factory=list)  # one for each stage that it has been through
    stats: Stats = field(default_factory=lambda: Stats(0, 0, 0))
    past_stats: Stats = field(default_factory=lambda: Stats(0, 0, 0))  # the totals of its processes that have died
    outbox: list[Order] = field(default_factory=list)
    is_posting: bool = False  # one post at a time keeps orders in order, and lets them gather
    last_words: BaseException | None = None
    since: float = field(default_factory=time.monotonic)
    noticed: float = field(default_factory=time.monotonic)

    def begin(self, pid: int, stages: list[Callable[[Any], Any]]) -> None:
        self.state, self.pid, self.outbox = "starting", pid, [Call(None, stage) for stage in stages]
        self.link.collect(self.epoch)

    def post(self, mark: int) -> None:
        orders, self.outbox, self.is_posting = self.outbox, [], True
        self.link.post(self.epoch, orders, mark)

    def restart(self, cause: BaseException) -> None:
        self.failed_starts = 0 if self.state == "ready" else self.failed_starts + 1
        self.epoch, self.answers, self.outbox, self.is_posting = self.epoch + 1, [], [], False
        past_stats = Stats.summed([self.past_stats, self.stats.only_totals()])
        self.past_stats, self.stats = past_stats, Stats(0, 0, self.stats.rows)
        self.last_words, self.pid = cause, 0
        self.since = self.noticed = time.monotonic()
        if self.failed_starts >= FAILED_STARTS:
            logger.error("Replica %d failed to start %d times, and is given up. %s", self.index, FAILED_STARTS, cause)
            self.state = "gone"
            self.link.close()
        else:
            logger.warning("Replica %d died (%d so far), and is restarted. %s", self.index, self.epoch, cause)
            self.state, self.last_words = "placing", None
            self.link.begin(self.epoch)


def watch(replicas: list[ReplicaState], needs_all: bool) -> None:
    """Says who waits for a place, and raises where waiting has no end in sight."""
    now = time.monotonic()
    placing = [replica for replica in replicas if replica.state == "placing"]
    for replica in placing:
        if now - replica.noticed > NOTICE_SECONDS:
            replica.noticed = now
            logger.warning("Replica %d has waited %d s for Ray to place it.", replica.index, now - replica.since)
    lost = [replica for replica in replicas if replica.state == "gone"]
    lost += [replica for replica in placing if now - replica.since > PLACE_SECONDS]
    if len(lost) == len(replicas) or (lost and needs_all):
        cause = lost[0].last_words or f"Ray found no place for it in {PLACE_SECONDS:.0f} s."
        raise GenerationError(f"{len(lost)} of {len(replicas)} replicas cannot run. Replica {lost[0].index}: {cause}")
