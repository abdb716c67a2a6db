"""A replica's process, as Ray runs it. Ray's threads only pass mail, and one thread of its own drives the model."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn, Protocol

from optimum_gen.engine.collector import collecting_seldom
from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.interface import Stats
from optimum_gen.engine.session import Session
from optimum_gen.errors import DeviceMemoryError, GenerationError, InputError
from optimum_gen.replicas.messages import Answer, Call, LastWords, Log, News, Order, Submit
from optimum_gen.replicas.settings import TIMEOUT_SECONDS
from optimum_gen.replicas.watchdog import Pulse
from optimum_gen.request import Generate, Output, Request

POLL_SECONDS = 5.0
GRAMMAR_THREADS = 64  # most only wait for their turn
REPLY_SECONDS = 0.2  # for Ray to send what a call has returned


class Copy(Protocol):
    """One copy of the model."""

    session: Session | None  # once it is loaded

    def with_grammar(self, request: Request) -> Request:
        """The request with its constraint compiled again, since that does not travel."""


# From the replica's number, and the function that ends its process with an error.
MakeCopy = Callable[[int, Callable[[BaseException], NoReturn]], Copy]


class Replica:
    """Each start has an epoch, so that mail for a process that died never reaches the one that took its place."""

    _copy: Copy

    def __init__(self, make_copy: MakeCopy, index: int, is_live: bool, timeout: float = TIMEOUT_SECONDS) -> None:
        """Unless `is_live`, a request is reported only at its end. `timeout` is the watchdog's."""
        self._pulse, self._timeout = Pulse(), timeout
        self._make_copy, self._index, self._is_live = make_copy, index, is_live
        self._epoch: int | None = None
        self._orders = queue.SimpleQueue[bytes]()
        self._news: list[News] = []
        self._changed = threading.Condition()
        self._loop: EngineLoop | None = None  # once the copy is loaded
        self._ids: dict[int, int] = {}  # of the unfinished requests, by the driver's keys
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammars")
        self._compiling: dict[int, Future[Request]] = {}  # by the driver's keys
        self._outputs: list[Output] = []  # since the last report. They are not sent if the step then fails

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
        if self._loop is not None:
            self._loop.post(self._obey_waiting)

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
                self._copy = self._make_copy(self._index, self._die)
            while self._loop is None:
                self._obey_all(self._orders.get())
            self._loop.post(self._obey_waiting)  # those that came before `post` could see the loop
            self._loop.run()
        except BaseException as error:
            self._die(error)

    def _obey_waiting(self) -> None:
        while not self._orders.empty():
            self._obey_all(self._orders.get())

    def _obey_all(self, orders: bytes) -> None:
        for order in pickle.loads(orders):
            with self._pulse.working(is_stage=isinstance(order, Call) and order.key is None):
                self._obey(order)
        if self._loop is not None:
            self._loop.post(self._report)  # once the loop has taken these in, since no step may follow

    def _obey(self, order: Order) -> None:
        if isinstance(order, Call):
            self._tell([Answer(order.key, order.function(self._copy)), self._stats()])
            if self._loop is None and self._copy.session is not None:
                self._loop = EngineLoop(self._copy.session, self._stepping)
            return
        assert self._loop is not None
        if not isinstance(order, Submit):
            if order.key in self._compiling:
                self._compiling.pop(order.key).cancel()
            elif order.key in self._ids:
                self._loop.cancel(self._ids.pop(order.key))
        elif isinstance(order.request.task, Generate) and order.request.params.constraint:
            # On another thread, so that a slow grammar does not pause the batch.
            compiled = self._grammar_threads.submit(self._copy.with_grammar, order.request)
            self._compiling[order.key] = compiled
            post, admit = self._loop.post, functools.partial(self._admit_compiled, order.key, compiled)
            compiled.add_done_callback(lambda _: post(admit))
        else:
            self._admit(order.key, order.request)

    def _admit_compiled(self, key: int, compiled: Future[Request]) -> None:
        if self._compiling.get(key) is not compiled:  # it was cancelled meanwhile
            return
        del self._compiling[key]
        try:
            self._admit(key, compiled.result())
        except InputError as error:
            self._outputs.append(Output(key, error=error))
        assert self._loop is not None
        self._loop.post(self._report)

    def _admit(self, key: int, request: Request) -> None:
        assert self._loop is not None
        [self._ids[key]] = self._loop.submit([request], functools.partial(self._receive, key))

    def _receive(self, key: int, _index: int, output: Output) -> None:
        if output.is_last:
            self._ids.pop(key, None)
        if self._is_live:
            self._outputs.append(output._replace(id=key))
        elif output.is_last:
            self._outputs.append(output.whole()._replace(id=key))

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with self._pulse.working():
            yield
        self._report()

    def _report(self) -> None:
        outputs, self._outputs = self._outputs, []
        if outputs or self._is_live or not self._ids:
            self._tell([*outputs, self._stats()])

    def _stats(self) -> Stats:
        session = self._copy.session
        return session.stats() if session else Stats(0, 0, 0)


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
