"""A replica's process, as Ray runs it. Ray's threads only pass mail, and one thread of its own drives the model."""

from __future__ import annotations

import logging
import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol

from optimum_gen.engine.collector import collecting_seldom
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Stats
from optimum_gen.engine.state import RequestState
from optimum_gen.errors import DeviceMemoryError, GenerationError, InputError
from optimum_gen.replicas.messages import (
    Answer,
    Call,
    Cancel,
    LastWords,
    Log,
    News,
    Order,
    Progress,
    Submit,
    progress_of,
)
from optimum_gen.replicas.settings import TIMEOUT_SECONDS
from optimum_gen.replicas.watchdog import Pulse

POLL_SECONDS = 5.0
REPLY_SECONDS = 0.2  # for Ray to send what a call has returned


class Copy(Protocol):
    """One copy of the model."""

    def start(self, order: Submit) -> RequestState: ...
    def cancel(self, request: RequestState) -> None: ...
    def step(self) -> list[RequestState]: ...
    def stats(self) -> Stats: ...


# From the replica's number, and the function that ends its process with an error.
MakeCopy = Callable[[int, Callable[[BaseException], NoReturn]], Copy]


class Replica:
    """Each start has an epoch, so that mail for a process that died never reaches the one that took its place."""

    def __init__(self, make_copy: MakeCopy, index: int, is_live: bool, timeout: float = TIMEOUT_SECONDS) -> None:
        """Unless `is_live`, a request is reported only at its end. `timeout` is the watchdog's."""
        self._pulse, self._timeout = Pulse(), timeout
        self._make_copy, self._index, self._is_live = make_copy, index, is_live
        self._epoch: int | None = None
        self._orders = queue.SimpleQueue[bytes]()
        self._news: list[News] = []
        self._changed = threading.Condition()
        self._requests: dict[int, RequestState] = {}
        self._reported: dict[RequestState, tuple[int, int]] = {}  # its key, and how many of its tokens the driver has

    def begin(self, epoch: int) -> int:
        """Returns the process id."""
        if self._epoch is None:
            self._epoch = epoch
            threading.Thread(target=self._run, name="engine", daemon=True).start()
        elif self._epoch != epoch:  # the driver lost touch and gave up on it. Ray repeats this call after the restart
            os._exit(1)
        return os.getpid()

    def post(self, epoch: int, orders: bytes) -> None:
        self._require(epoch)
        self._orders.put(orders)

    def collect(self, epoch: int) -> bytes:
        """Waits for news, and returns all that there is by then."""
        self._require(epoch)
        with self._changed:
            self._changed.wait_for(lambda: self._news, POLL_SECONDS)
            news, self._news = self._news, []
            self._changed.notify_all()
        return pickle.dumps(news)

    def _require(self, epoch: int) -> None:
        if epoch != self._epoch:
            raise ConnectionResetError("The replica was restarted.")

    def _tell(self, news: Iterable[News]) -> None:
        with self._changed:
            self._news += news
            self._changed.notify_all()

    def _die(self, error: BaseException) -> NoReturn:
        """After a failed step, neither the device nor the other ranks can be trusted. Ray starts a new process."""
        try:
            self._tell([LastWords(portable(error))])
            with self._changed:
                self._changed.wait_for(lambda: not self._news)  # a driver that is gone has its replicas killed
            time.sleep(REPLY_SECONDS)
        finally:
            os._exit(1)

    @collecting_seldom()
    def _run(self) -> None:
        logger = logging.getLogger("optimum_gen")
        logger.addHandler(_Forwarding(self._tell))
        logger.setLevel(logging.INFO)
        try:
            self._pulse.start_watchdog(self._timeout, lambda cause: self._die(GenerationError(cause)))
            with self._pulse.working(is_stage=True):
                copy = self._make_copy(self._index, self._die)
            while True:
                self._take_turn(copy)
        except BaseException as error:
            self._die(error)

    def _take_turn(self, copy: Copy) -> None:
        for _ in range(self._orders.qsize() or not self._requests):  # with nothing to do, it waits for an order
            for order in pickle.loads(self._orders.get()):
                with self._pulse.working(is_stage=isinstance(order, Call) and order.key is None):
                    self._obey(copy, order)
        with self._pulse.working():
            stepped = copy.step() if self._requests else []
        news: list[News] = [self._progress(each) for each in stepped if self._is_live or each.finished]
        if news or self._is_live or not self._requests:
            self._tell([*news, copy.stats()])

    def _obey(self, copy: Copy, order: Order) -> None:
        if isinstance(order, Submit):
            try:
                request = copy.start(order)
            except InputError as error:
                self._tell([Progress(order.key, finished=True, failure=error)])
            else:
                self._requests[order.key], self._reported[request] = request, (order.key, len(order.known))
        elif isinstance(order, Cancel):
            if order.key in self._requests:
                del self._reported[request := self._requests.pop(order.key)]
                copy.cancel(request)
        else:
            self._tell([Answer(order.key, order.function(copy)), copy.stats()])

    def _progress(self, request: RequestState) -> Progress:
        key, reported = self._reported[request]
        if request.finished:
            del self._requests[key], self._reported[request]
        elif isinstance(request, Sequence) and not request.is_beam:
            self._reported[request] = key, max(reported, len(request.token_ids))
        return progress_of(key, request, reported, self._is_live)


def portable(error: BaseException) -> BaseException:
    """One of our own errors as it is. Another becomes its traceback, since the driver may be unable to unpickle it."""
    if isinstance(error, InputError | GenerationError | DeviceMemoryError):
        return error
    return GenerationError("".join(traceback.format_exception(error)).rstrip())


class _Forwarding(logging.Handler):
    def __init__(self, tell: Callable[[Iterable[News]], None]) -> None:
        super().__init__()
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self._tell([Log(record.name, record.levelno, record.getMessage())])
