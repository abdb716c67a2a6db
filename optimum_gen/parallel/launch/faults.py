"""Tells the first cause of a failed job from its consequences."""

import math
import signal
from dataclasses import dataclass

from optimum_gen.parallel.launch.events import Event

# Seconds. The longest chain of these, with a stall's patience, has to stay well under 15.
SHUTDOWN_GRACE = 10.0  # from a forwarded SIGTERM to SIGKILL: time for a server to finish its requests
FAULT_GRACE = 3.0  # the same after a fault, when no request can finish anyway
SETTLING_TIME = 3.0  # for the cause to be heard after its consequence, or for the other ranks to refuse too

BAD_INPUT = 2
CLOSED_PIPE = 128 + signal.SIGPIPE  # the reader of the output, such as `head`, has left


@dataclass(frozen=True)
class Fault:
    status: int
    message: str
    before_start: bool = False


class Witness:
    """Hears the ranks' events in order of arrival."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.finished: list[int] = []
        self._failures: list[Event] = []
        self._consequences: list[Event] = []
        self._first_trouble = math.inf

    @property
    def heard_from(self) -> set[int]:
        return {*self.finished, *(event.rank for event in self._failures + self._consequences)}

    def hear(self, event: Event, now: float) -> None:
        if event.kind == "finished":
            self.finished.append(event.rank)
        elif event.kind in ("failed", "lost_peer", "stalled"):
            (self._failures if event.kind == "failed" else self._consequences).append(event)
            self._first_trouble = min(self._first_trouble, now)

    def verdict(self, now: float) -> Fault | None:
        """None while all is well, or while it is too early to say."""
        settled = len(self.heard_from) == self._world_size or now - self._first_trouble >= SETTLING_TIME
        if self._failures:
            first = self._failures[0]
            if first.rank == 0 and first.number == CLOSED_PIPE:
                return Fault(CLOSED_PIPE, "")
            if first.number != BAD_INPUT:
                return _blame(first)
            return self._refusal() if settled else None
        if not self._consequences:
            return None
        first = self._consequences[0]
        if self.finished and (settled or first.kind == "stalled"):
            plight = first.summary if first.kind == "stalled" else "still needed it"
            leaver = self.finished[0]
            return Fault(1, f"error: rank {leaver} exited early with status 0, while rank {first.rank} {plight}")
        return _blame(first) if settled else None

    def _refusal(self) -> Fault:
        refusals = {event.rank: event for event in self._failures if event.number == BAD_INPUT}
        first = refusals.get(0, self._failures[0])
        if not first.summary.startswith("exited"):
            return _blame(first)
        if first.rank != 0:
            return Fault(BAD_INPUT, f"rank {first.rank} {first.summary}:\n{first.text}".rstrip(":\n"))
        # Rank 0's stderr is not held back, so its message is on the screen already.
        return Fault(BAD_INPUT, "") if any(event.text for event in refusals.values()) else _blame(first)


def _blame(event: Event) -> Fault:
    last_words = event.text.rstrip("\n") + "\n" if event.text else ""
    return Fault(event.number, f"{last_words}error: rank {event.rank} {event.summary}")
