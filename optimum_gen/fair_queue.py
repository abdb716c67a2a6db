"""Whose turn it is: the one queue of every engine, of the replicas' router and of the server's threads.

The next turn goes to the tenant (an API key) with the least work running, then to that tenant's most urgent priority,
then to the call with the least work running, and then to that call's oldest item. Among equals it goes to the one
that has waited longest. Time is counted in events and never read from a clock, so all ranks decide alike.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from optimum_gen.ranking import Ranking

T = TypeVar("T", bound=Hashable)

# After so many later arrivals have overtaken it, a tenant's longest-waiting priority gets one turn.
PATIENCE = 16
# How often an item is stopped for its own tenant's sake, and how often for another's. It bounds the repeated work.
MAX_DISPLACEMENTS = 4


class Ticket(NamedTuple):
    """What decides an item's turn."""

    tenant: str = ""  # the name of its API key
    priority: int = 0  # lower goes first. It counts only within a tenant
    call: int | None = None  # the same for all prompts and choices of one HTTP request, or of one call from Python


@dataclass(eq=False)
class _Call(Generic[T]):
    """The items that have the same ticket."""

    ticket: Ticket
    tenant: _Tenant[T]
    since: int  # when it came, or when one of its items last finished
    waiting: OrderedDict[T, None] = field(default_factory=OrderedDict)
    num_running: int = 0


@dataclass(eq=False)
class _Level(Generic[T]):
    """A tenant's calls of one priority that have an item waiting."""

    arrival: int  # of its first item
    calls: Ranking[_Call[T]] = field(default_factory=Ranking)


@dataclass(eq=False)
class _Entry(Generic[T]):
    """One item, from its arrival to its end."""

    item: T
    call: _Call[T]
    arrival: int  # how many turns had been given by then, so that items that come together are of one age
    first_turn: int | None = None
    displaced_by_own: int = 0
    displaced_by_others: int = 0


class _Tenant(Generic[T]):
    """One tenant's items, and the order among those that wait."""

    def __init__(self, since: int) -> None:
        self.since = since  # when it came, or when one of its items last finished
        self.running: dict[T, _Entry[T]] = {}
        self.levels = OrderedDict[int, _Level[T]]()  # by priority. The first has gone longest without a turn
        self._priorities = Ranking[int]()
        self._overtaken = 0  # how often the first of `levels` has been

    @property
    def is_overdue(self) -> bool:
        return self._overtaken >= PATIENCE

    def next_priority(self) -> int:
        return next(iter(self.levels)) if self.is_overdue else self._priorities.first()

    def first(self) -> T:
        return next(iter(self.levels[self.next_priority()].calls.first().waiting))

    def upcoming(self) -> Iterator[T]:
        first = self.next_priority()
        others = (priority for priority in self._priorities if priority != first)
        for priority in itertools.chain([first], others):
            yield from _interleaved(iter(call.waiting) for call in self.levels[priority].calls)

    def note_turn(self, entry: _Entry[T]) -> None:
        priority = entry.call.ticket.priority
        longest_waiting = next(iter(self.levels))
        if priority == longest_waiting:
            if self.is_overdue:  # or the urgent work would take the turn straight back
                entry.displaced_by_own = MAX_DISPLACEMENTS
            self._overtaken = 0
        elif entry.arrival > self.levels[longest_waiting].arrival:
            self._overtaken += 1
        self.levels.move_to_end(priority)

    def rerank(self, entry: _Entry[T]) -> None:
        """Put this entry's call in its place, after a change."""
        call, priority = entry.call, entry.call.ticket.priority
        if call.waiting:
            if priority not in self.levels:
                self.levels[priority] = _Level(entry.arrival)
                self._priorities.put(priority, (priority,))
            self.levels[priority].calls.put(call, (call.num_running, call.since))
        elif (level := self.levels.get(priority)) is not None:
            level.calls.discard(call)
            if not level.calls:
                del self.levels[priority]
                self._priorities.discard(priority)


class FairQueue(Generic[T]):
    """Items that wait, and those that have started and not yet ended. A single call is first come, first served.

    Nothing starves as long as running items end. No operation costs more than a logarithm of the number that wait.
    """

    def __init__(self) -> None:
        self.waiting = OrderedDict[T, None]()  # in the order of arrival. Only the queue changes it
        self._entries: dict[T, _Entry[T]] = {}
        self._running: dict[T, _Entry[T]] = {}
        self._calls: dict[Ticket, _Call[T]] = {}
        self._tenants: dict[str, _Tenant[T]] = {}
        self._order = Ranking[_Tenant[T]]()  # of the tenants that have an item waiting
        self._clock = itertools.count(1)
        self._turns = 0

    def add(self, item: T, ticket: Ticket, ahead: bool = False) -> None:
        """Queue an item. One that began elsewhere goes `ahead` of its equals."""
        if ticket.tenant not in self._tenants:
            self._tenants[ticket.tenant] = _Tenant(next(self._clock))
        if ticket not in self._calls:
            self._calls[ticket] = _Call(ticket, self._tenants[ticket.tenant], next(self._clock))
        entry = self._entries[item] = _Entry(item, self._calls[ticket], self._turns)
        if ahead:
            entry.call.since = -next(self._clock)
        self._enqueue(entry, ahead)

    def first(self) -> T:
        """The waiting item whose turn it is."""
        return self._order.first().first()

    def upcoming(self) -> Iterator[T]:
        """The waiting items from `first` on, with tenants and calls alternating. Nothing may change meanwhile."""
        return _interleaved(tenant.upcoming() for tenant in self._order)

    def start(self, item: T) -> None:
        """Give a waiting item its turn."""
        entry = self._entries[item]
        entry.call.tenant.note_turn(entry)
        self._turns += 1
        if entry.first_turn is None:
            entry.first_turn = self._turns
        del self.waiting[item], entry.call.waiting[item]
        self._running[item] = entry.call.tenant.running[item] = entry
        entry.call.num_running += 1
        self._rerank(entry)

    def requeue(self, item: T, displaced_by: T | None = None) -> None:
        """Make a running item wait again, at the front of its call."""
        entry = self._entries[item]
        if displaced_by is not None:
            if self._entries[displaced_by].call.tenant is entry.call.tenant:
                entry.displaced_by_own += 1
            else:
                entry.displaced_by_others += 1
        self._stop(entry)
        self._enqueue(entry, ahead=True)

    def discard(self, item: T) -> None:
        """Forget an item. If it was running, its call and its tenant go behind their equals."""
        entry = self._entries.pop(item, None)
        if entry is None:
            return
        call = entry.call
        if item in self._running:
            self._stop(entry)
            call.since = call.tenant.since = next(self._clock)
        else:
            del self.waiting[item], call.waiting[item]
        self._rerank(entry)
        if not call.waiting and not call.num_running:
            del self._calls[call.ticket]
        if not call.tenant.levels and not call.tenant.running:
            del self._tenants[call.ticket.tenant]

    def displacement(self) -> tuple[T, T] | None:
        """A waiting item, and a running one that it has a better claim than. Ask when there is no room for `first`."""
        if not self.waiting or len(self._calls) == 1:
            return None
        # Out of turn, a tenant may still exchange one of its own items for another.
        contests = {self._order.first(): self._running}
        for entry in self._running.values():
            if entry.call.tenant.levels:
                contests.setdefault(entry.call.tenant, entry.call.tenant.running)
        for tenant, running in contests.items():
            claimant = self._entries[tenant.first()]
            if weaker := [entry for entry in running.values() if _may_displace(claimant.call, entry)]:
                return claimant.item, _least_entitled(weaker).item
        return None

    def least_entitled(self) -> T:
        """The running item to stop when they no longer all fit. The one that began first is spared, so it ends."""
        entries = sorted(self._running.values(), key=_first_turn)
        return _least_entitled(entries[1:] or entries).item

    def precedence(self, items: list[T]) -> dict[T, tuple[int, bool, int]]:
        """Sort keys for running items that compete for one step. No key depends on another tenant's priorities."""
        calls = {item: self._entries[item].call for item in items}
        most_urgent: dict[_Tenant[T], int] = {}
        for call in calls.values():
            most_urgent[call.tenant] = min(call.ticket.priority, most_urgent.get(call.tenant, call.ticket.priority))
        return {
            item: (len(call.tenant.running), call.ticket.priority > most_urgent[call.tenant], call.num_running)
            for item, call in calls.items()
        }

    def _enqueue(self, entry: _Entry[T], ahead: bool) -> None:
        for waiting in (self.waiting, entry.call.waiting):
            waiting[entry.item] = None
            waiting.move_to_end(entry.item, last=not ahead)
        self._rerank(entry)

    def _stop(self, entry: _Entry[T]) -> None:
        del self._running[entry.item], entry.call.tenant.running[entry.item]
        entry.call.num_running -= 1

    def _rerank(self, entry: _Entry[T]) -> None:
        tenant = entry.call.tenant
        tenant.rerank(entry)
        if tenant.levels:
            self._order.put(tenant, (len(tenant.running), tenant.since))
        else:
            self._order.discard(tenant)


def _may_displace(claimant: _Call[T], entry: _Entry[T]) -> bool:
    """A share changes hands only if that makes the two more even, so it never changes straight back."""
    holder = entry.call
    if holder.tenant is not claimant.tenant:
        has_more = len(holder.tenant.running) > len(claimant.tenant.running) + 1
        return has_more and entry.displaced_by_others < MAX_DISPLACEMENTS
    if entry.displaced_by_own >= MAX_DISPLACEMENTS:
        return False
    if holder.ticket.priority != claimant.ticket.priority:
        return holder.ticket.priority > claimant.ticket.priority
    return holder.num_running > claimant.num_running + 1


def _least_entitled(entries: list[_Entry[T]]) -> _Entry[T]:
    """Of the tenant with the most running, the least urgent item; among those, the newest of the largest call."""
    tenant = max(entries, key=lambda entry: (len(entry.call.tenant.running), _first_turn(entry))).call.tenant
    own = (entry for entry in entries if entry.call.tenant is tenant)
    return max(own, key=lambda entry: (entry.call.ticket.priority, entry.call.num_running, _first_turn(entry)))


def _first_turn(entry: _Entry[T]) -> int:
    assert entry.first_turn is not None
    return entry.first_turn


def _interleaved(iterators: Iterable[Iterator[T]]) -> Iterator[T]:
    """One item from each in turn. An iterator is not even asked for until its first turn."""
    unfinished = deque[Iterator[T]]()

    def again() -> Iterator[Iterator[T]]:
        while unfinished:
            yield unfinished.popleft()

    for iterator in itertools.chain(iterators, again()):
        for item in itertools.islice(iterator, 1):
            unfinished.append(iterator)
            yield item
