"""A pool of threads at which the API keys take turns."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from optimum_gen.fair_queue import FairQueue, Ticket

T = TypeVar("T")


@dataclass(eq=False)
class _Job:
    future: Future[Any]
    work: Callable[[], object]


class FairThreads:
    """Like a `ThreadPoolExecutor`, but a thread that comes free takes the job of the key whose turn it is."""

    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, name)
        self._lock = threading.Lock()
        self._jobs = FairQueue[_Job]()

    def executor_for(self, key_name: str) -> Executor:
        return _KeysExecutor(self, key_name)

    def submit(self, key_name: str, work: Callable[[], T]) -> Future[T]:
        job = _Job(Future(), work)
        with self._lock:
            self._threads.submit(self._run_next)  # once for each job, though it may run another
            self._jobs.add(job, Ticket(key_name))
        return job.future

    def close(self) -> None:
        """Cancel the jobs that have not begun, and wait for none."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            waiting = list(self._jobs.waiting)
        for job in waiting:
            job.future.cancel()

    def _run_next(self) -> None:
        with self._lock:
            job = self._jobs.first()
            self._jobs.start(job)
        try:
            if job.future.set_running_or_notify_cancel():
                job.future.set_result(job.work())
        except BaseException as error:
            job.future.set_exception(error)
        finally:
            with self._lock:
                self._jobs.discard(job)
            del job  # an error's traceback holds this frame, and a cycle would keep a large body alive


class _KeysExecutor(Executor):
    def __init__(self, threads: FairThreads, key_name: str) -> None:
        self._threads, self._key_name = threads, key_name

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return self._threads.submit(self._key_name, functools.partial(function, *arguments, **keywords))
