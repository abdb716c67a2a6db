"""Carries outputs from the engine's thread to a coroutine."""

import asyncio
import contextlib
import functools
import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """An unbounded queue that any thread fills and one coroutine empties, so the engine never waits for a reader.

    Make it on the event loop of its reader.
    """

    def __init__(self) -> None:
        self._items = deque[T]()
        self._has_items = asyncio.Event()
        self._alarm = _alarm_of(asyncio.get_running_loop())

    def put(self, item: T) -> None:
        self._items.append(item)
        self._alarm.ring(self._has_items)

    def take_now(self) -> list[T]:
        """All that has arrived since the last call."""
        return [self._items.popleft() for _ in range(len(self._items))]

    async def take(self) -> list[T]:
        """The same, after waiting for at least one item."""
        while not self._items:
            self._has_items.clear()
            await self._has_items.wait()
        return self.take_now()


class _Alarm:
    """Sets events on one event loop. A step has an output for each row, and waking the loop costs a system call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._due: list[asyncio.Event] = []

    def ring(self, event: asyncio.Event) -> None:
        with self._lock:
            self._due.append(event)
            is_first = len(self._due) == 1
        if is_first:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        with self._lock:
            due, self._due = self._due, []
        for event in due:
            event.set()


_alarm_of = functools.lru_cache(maxsize=8)(_Alarm)
