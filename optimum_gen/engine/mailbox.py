"""Carries outputs from the engine's thread to a coroutine."""

import asyncio
import contextlib
import functools
import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

# On a CPU, a reader that wakes for every token of a small model takes a core from the kernels each time.
GATHER_SECONDS = 0.02


class Mailbox(Generic[T]):
    """An unbounded queue that any thread fills and one coroutine empties, so the engine never waits for a reader.

    Make it on the event loop of its reader.
    """

    def __init__(self) -> None:
        self._items = deque[T]()
        self._has_items = asyncio.Event()
        self._alarm = _alarm_of(asyncio.get_running_loop())

    def put(self, item: T, can_wait: bool = False) -> None:
        """An item that `can_wait` may be held for GATHER_SECONDS, if such items are coming more often than that."""
        self._items.append(item)
        self._alarm.ring(self._has_items, can_wait)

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
        self._is_waking = False  # the loop has been asked to set them
        self._is_gathering = False  # a timer will set them
        self._has_stream = False  # one of them could have waited

    def ring(self, event: asyncio.Event, can_wait: bool) -> None:
        with self._lock:
            self._due.append(event)
            self._has_stream |= can_wait
            if self._is_waking or (can_wait and self._is_gathering):
                return
            self._is_waking = True
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._set_all, False)

    def _set_all(self, is_timer: bool) -> None:
        with self._lock:
            due, self._due = self._due, []
            if is_timer:
                self._is_gathering = False
            else:
                self._is_waking = False
            if self._has_stream and not self._is_gathering:
                self._is_gathering, self._has_stream = True, False
                self._loop.call_later(GATHER_SECONDS, self._set_all, True)
        for event in due:
            event.set()


_alarm_of = functools.lru_cache(maxsize=8)(_Alarm)
