"""What the launcher starts for each rank: runs the script in a child, and reports how that ends.

It exits 0 whatever the script does. Otherwise each launcher would end the other ranks in its own way and time,
and bury the cause under its own report. Argument: the job's folder.
"""

import collections
import contextlib
import dataclasses
import os
import select
import signal
import sys
import time

from optimum_gen.parallel.launch.events import Event, ending, write
from optimum_gen.parallel.launch.job import Job, JobFolder
from optimum_gen.parallel.launch.script import run_script
from optimum_gen.parallel.meeting import FOLDER_VARIABLE
from optimum_gen.parallel.placement import read_placement

STDERR_DELAY = 1.0
_INTERVAL = 0.1


class Pipe:
    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()

    def drain(self) -> bytes:
        return os.read(self.reader, 1 << 20) if select.select([self.reader], [], [], 0)[0] else b""


class Keeper:
    """Holds a rank's stderr back for a moment, so that its last words are shown only if it is the first to fail."""

    def __init__(self, folder: JobFolder, rank: int) -> None:
        self.folder = folder
        self.rank = rank
        self.reports = Pipe()
        self.stderr = Pipe()
        self._unread_reports = b""
        self._held: collections.deque[tuple[float, bytes]] = collections.deque()
        self._finished = self._failed = False

    def watch(self, child: int) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: os.kill(child, number))
        launcher = os.getppid()
        self.send(Event("started", number=child, keeper=os.getpid()))
        while True:
            select.select([self.reports.reader, self.stderr.reader], [], [], _INTERVAL)
            ended, wait_status = os.waitpid(child, os.WNOHANG)
            self._collect()
            if ended:
                break
            self._release(older_than=STDERR_DELAY)
            if os.getppid() != launcher:
                os.kill(child, signal.SIGKILL)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        self._conclude(ending(os.waitstatus_to_exitcode(wait_status)))
        self._release(older_than=0)
        self.send(Event("gone"))

    def _collect(self) -> None:
        # Reports first: whatever was printed before one is then certain to be in the other pipe.
        *lines, self._unread_reports = (self._unread_reports + self.reports.drain()).split(b"\n")
        if (printed := self.stderr.drain()) and not self._failed:
            self._held.append((time.monotonic(), printed))
        for line in lines:
            if event := Event.decode(line + b"\n"):
                self._conclude(event)

    def _conclude(self, event: Event) -> None:
        if self._failed or (self._finished and event.kind == "finished"):
            return
        if event.kind in ("failed", "lost_peer"):
            self._failed = True
            last_words = b"".join(text for _, text in self._held).decode(errors="replace")
            self._held.clear()
            event = dataclasses.replace(event, text=last_words + event.text)
        self._finished |= event.kind == "finished"
        self.send(event)

    def _release(self, older_than: float) -> None:
        while self._held and time.monotonic() - self._held[0][0] >= older_than:
            write(2, self._held.popleft()[1])

    def send(self, event: Event) -> None:
        # One appending write, so that the ranks' lines do not mix.
        with contextlib.suppress(FileNotFoundError), open(self.folder.events, "ab", buffering=0) as file:
            file.write(dataclasses.replace(event, rank=self.rank).encode())


def main(folder: JobFolder) -> int:
    job = Job.from_json(folder.job.read_text())
    for name, value in job.rank_variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.environ[FOLDER_VARIABLE] = folder.path
    keeper = Keeper(folder, read_placement().rank)
    if child := os.fork():
        keeper.watch(child)
        return 0
    os.close(keeper.reports.reader)
    os.close(keeper.stderr.reader)
    if keeper.rank != 0:  # Rank 0 keeps the terminal, for its progress bars.
        os.dup2(keeper.stderr.writer, 2)
    return run_script(job, folder, lambda event: write(keeper.reports.writer, event.encode()))


if __name__ == "__main__":
    sys.exit(main(JobFolder(sys.argv[1])))
