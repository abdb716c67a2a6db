"""Which replica gets which request, and when. Plain bookkeeping: it knows neither Ray nor the engine."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Reversible
from dataclasses import dataclass, field

from optimum_gen.fair_queue import FairQueue, Ticket
from optimum_gen.replicas.prefixes import PrefixIndex

DEATHS_TO_ISOLATE = 2
LEAST_SLACK = 2  # requests


@dataclass(eq=False)
class Item:
    key: int
    blocks: list[int]
    ticket: Ticket = field(default_factory=Ticket)
    deaths: int = 0  # of replicas that were working on it
    lane: Lane | None = None


Queue = OrderedDict[Item, None]


@dataclass(eq=False)
class Lane:
    """One replica. Its queue stays in the driver, where a replica that runs dry can still take from it."""

    index: int
    rows: int = 0  # none until it is ready
    room: int = 0  # for blocks in its cache
    is_paused: bool = False
    is_isolating: bool = False  # it runs one suspect and nothing else, or empties in order to
    queue: FairQueue[Item] = field(default_factory=FairQueue)  # it counts those that were sent as running
    sent: Queue = field(default_factory=Queue)

    @property
    def load(self) -> int:
        return len(self.queue.waiting) + len(self.sent)


class Router:
    """A request follows its prefix. Where `is_live`, someone waits for it, so it leaves an overloaded replica at once.

    Otherwise it waits for that replica while the others have work, and each has its next batch at hand.
    """

    def __init__(self, replicas: int, is_live: bool) -> None:
        self.lanes, self._is_live = [Lane(index) for index in range(replicas)], is_live
        self._index = PrefixIndex(replicas)
        self._unrouted, self._suspects = Queue(), Queue()
        self.unsent = 0

    def add(self, item: Item) -> None:
        self._unrouted[item] = None
        self.unsent += 1

    def remove(self, item: Item) -> int | None:
        """Returns the replica that it was sent to, if it was."""
        if (lane := item.lane) is None:
            del (self._suspects if item in self._suspects else self._unrouted)[item]
        else:
            lane.queue.discard(item)
            if item in lane.sent:
                del lane.sent[item]
                return lane.index
        self.unsent -= 1
        return None

    def open(self, replica: int, rows: int, room: int) -> None:
        self.lanes[replica].rows, self.lanes[replica].room = rows, room

    def close(self, replica: int) -> Item | None:
        """The replica has died, and its requests go elsewhere. Returns the one to blame, which is dropped.

        A death among others proves nothing. So a request that has met two runs alone, and is blamed only if alone.
        """
        lane = self.lanes[replica]
        self.lanes[replica] = Lane(replica)
        self._index.forget(replica)
        self._reroute_waiting(lane)
        for item in lane.sent:
            item.deaths, item.lane = item.deaths + 1, None
        suspects = [item for item in lane.sent if item.deaths >= DEATHS_TO_ISOLATE]
        if suspects and len(lane.sent) == 1:
            return suspects[0]
        self.unsent += len(lane.sent)
        self._suspects.update(dict.fromkeys(suspects))
        self._reroute([item for item in lane.sent if item.deaths < DEATHS_TO_ISOLATE])
        return None

    def assign(self) -> list[tuple[int, Item]]:
        """What to send now, and to which replica."""
        if not self.unsent:
            return []
        ready = [lane for lane in self.lanes if lane.rows]
        sending = self._isolate(ready)
        if not (lanes := [lane for lane in ready if not lane.is_isolating]):
            return sending
        self._route(lanes)
        unpaused = [lane for lane in lanes if not lane.is_paused]
        for lane in unpaused:
            sending += self._take_own(lane, lane.rows)
        for lane in unpaused:
            while len(lane.sent) < lane.rows and self.unsent > len(self._suspects):
                sending.append(self._take_over(lane, max(lanes, key=lambda each: len(each.queue.waiting))))
        for lane in unpaused:
            sending += self._take_displacing(lane)
        # Near a job's end, what is left waits for whichever replica is free first.
        if not self._is_live and self.unsent >= sum(lane.rows for lane in lanes):
            for lane in unpaused:
                sending += self._take_own(lane, 2 * lane.rows)
        return sending

    def _isolate(self, ready: list[Lane]) -> list[tuple[int, Item]]:
        sending = []
        for lane in ready:
            if self._suspects and not lane.sent and not lane.is_paused:
                item, _ = self._suspects.popitem(last=False)
                lane.queue.add(item, item.ticket)
                sending.append(self._send(lane, item))
                self._set_apart(lane)
            elif lane.is_isolating and not self._suspects:
                lane.is_isolating = any(item.deaths >= DEATHS_TO_ISOLATE for item in lane.sent)
        if self._suspects and ready and not any(lane.is_isolating for lane in ready):
            self._set_apart(min(ready, key=lambda lane: len(lane.sent)))
        return sending

    def _set_apart(self, lane: Lane) -> None:
        lane.is_isolating = True
        self._reroute_waiting(lane)

    def _reroute_waiting(self, lane: Lane) -> None:
        items = list(lane.queue.waiting)
        for item in items:
            lane.queue.discard(item)
        self._reroute(items)

    def _reroute(self, items: Reversible[Item]) -> None:
        """Ahead of newer ones."""
        for item in reversed(items):
            item.lane, self._unrouted[item] = None, None
            self._unrouted.move_to_end(item, last=False)

    def _route(self, lanes: list[Lane]) -> None:
        among, loads = sum(1 << lane.index for lane in lanes), {lane.index: lane.load for lane in lanes}
        while self._unrouted:
            item, _ = self._unrouted.popitem(last=False)
            idlest = min(loads, key=loads.__getitem__)
            holders, chosen = self._index.longest(item.blocks, among), idlest
            if not holders >> idlest & 1:
                chosen = min((index for index in loads if holders >> index & 1), key=loads.__getitem__)
                if self._is_live and loads[chosen] - loads[idlest] > max(LEAST_SLACK, self.lanes[chosen].rows // 4):
                    chosen = idlest
            item.lane = lane = self.lanes[chosen]
            lane.queue.add(item, item.ticket, ahead=item.deaths > 0)  # after a death, its stream has begun
            loads[chosen] += 1
            self._index.note(chosen, item.blocks, lane.room)

    def _take_own(self, lane: Lane, up_to: int) -> list[tuple[int, Item]]:
        count = min(up_to - len(lane.sent), len(lane.queue.waiting))
        return [self._send(lane, lane.queue.first()) for _ in range(count)]

    def _take_over(self, lane: Lane, busiest: Lane) -> tuple[int, Item]:
        # In a job, the newest: it is the least likely to share a prefix with what that replica is running.
        item = busiest.queue.first() if self._is_live else next(reversed(busiest.queue.waiting))
        busiest.queue.discard(item)
        lane.queue.add(item, item.ticket)
        self._index.note(lane.index, item.blocks, lane.room)
        return self._send(lane, item)

    def _take_displacing(self, lane: Lane) -> list[tuple[int, Item]]:
        """Requests for a full replica, whose own scheduler will put them ahead of others that it has."""
        sending = []
        while len(lane.sent) < 2 * lane.rows and (displacement := lane.queue.displacement()):
            sending.append(self._send(lane, displacement[0]))
        return sending

    def _send(self, lane: Lane, item: Item) -> tuple[int, Item]:
        lane.queue.start(item)
        item.lane, lane.sent[item] = lane, None
        self.unsent -= 1
        return lane.index, item
