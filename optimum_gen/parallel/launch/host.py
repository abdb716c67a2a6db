"""One host's share of a job: checks the host, starts the launcher, passes events on, and leaves no process behind.

Arguments: the descriptors on which orders arrive and events leave. The orders are lines: the job, then its port,
then any of `peer-left` and `stop SECONDS`. The end of the orders means that the supervisor has died. Over ssh,
`alive` comes every second, because a cut network ends nothing.
"""

import contextlib
import dataclasses
import ipaddress
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import IO

from optimum_gen.errors import InputError
from optimum_gen.parallel import store
from optimum_gen.parallel.launch import commands, environment
from optimum_gen.parallel.launch.events import Event, write
from optimum_gen.parallel.launch.faults import FAULT_GRACE, SHUTDOWN_GRACE
from optimum_gen.parallel.launch.hardware import choose_device
from optimum_gen.parallel.launch.job import Job, JobFolder
from optimum_gen.parallel.launch.processes import STOP_SIGNALS, guarded_folder, is_running, kill_descendants

_SILENCE_LIMIT = 8.0
_FLUSH_TIME = 1.5
_INTERVAL = 0.05


class Uplink:
    """The connection to the supervisor."""

    def __init__(self, orders: int, events: int, guard: int) -> None:
        self.guard = guard  # the process id of our parent, through which the supervisor holds us
        self.orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.over_ssh = events == sys.stdout.fileno()
        self._last_heard = time.monotonic()
        self._events = events
        self._lock = threading.Lock()
        threading.Thread(target=self._read_orders, args=[orders], daemon=True).start()

    def is_cut_off(self) -> bool:
        return self.over_ssh and time.monotonic() - self._last_heard > _SILENCE_LIMIT

    def send(self, event: Event) -> None:
        with self._lock:
            write(self._events, event.encode())

    def relay_output(self, output: IO[bytes]) -> None:
        while data := os.read(output.fileno(), 1 << 16):
            self.send(Event("output", text=data.decode("latin-1")))

    def _read_orders(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), open(descriptor, closefd=False) as lines:
            for line in lines:
                self._last_heard = time.monotonic()
                if line != "alive\n":
                    self.orders.put(line.strip())
        self.orders.put(f"stop {FAULT_GRACE}")


class LocalRanks:
    """Follows this host's ranks until they have ended or their time is up."""

    def __init__(self, folder: JobFolder, uplink: Uplink) -> None:
        self._folder = folder
        self._uplink = uplink
        self._running: dict[int, Event] = {}  # each rank's "started", until it is gone
        self._asked_to_stop: set[int] = set()
        self._gone = 0
        self._deadline = math.inf
        self._read_so_far = 0

    def follow(self, launcher: "subprocess.Popen[bytes]") -> int:
        while launcher.poll() is None and time.monotonic() < self._deadline and os.getppid() == self._uplink.guard:
            with contextlib.suppress(queue.Empty):
                self._obey(self._uplink.orders.get(timeout=_INTERVAL))
            self._pass_events_on()
            if self._uplink.is_cut_off():
                self._end_within(FAULT_GRACE)
            if self._deadline < math.inf:
                self._ask_to_stop()
        self._pass_events_on()
        return launcher.returncode or 0

    def _obey(self, order: str) -> None:
        if order == "peer-left":
            self._folder.peer_left.touch()
        elif order.startswith("stop "):
            self._end_within(float(order.split()[1]))

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _ask_to_stop(self) -> None:
        """Only the scripts get the signal. The launcher stays, because they may still need its store."""
        for rank in self._running.keys() - self._asked_to_stop:
            self._asked_to_stop.add(rank)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._running[rank].number, signal.SIGTERM)
        if not self._running:
            self._end_within(_FLUSH_TIME if self._gone else 0)

    def _pass_events_on(self) -> None:
        # Looked up first, so that a keeper that left in good order has its last event read below.
        dead_keepers = [rank for rank, started in self._running.items() if not is_running(started.keeper)]
        with open(self._folder.events, "rb") as file:
            file.seek(self._read_so_far)
            for line in file:
                if (event := Event.decode(line)) is None:
                    break
                self._read_so_far += len(line)
                if event.kind == "started":
                    self._running[event.rank] = event
                elif event.kind == "gone":
                    self._gone += 1
                    del self._running[event.rank]
                self._uplink.send(event)
        for rank in dead_keepers:
            if self._running.pop(rank, None):
                self._uplink.send(Event("failed", rank, 128 + signal.SIGKILL, "was killed"))


def _store_address(job: Job) -> str:
    try:
        return str(ipaddress.IPv4Address(job.addresses[0]))
    except ValueError:
        return ""  # A name can stand for different addresses here and on the other hosts.


def _run(job: Job, uplink: Uplink, folder: JobFolder) -> int:
    environment.take_carried(job)
    commands.check_installed(job)
    if job.program[0] != "-m" and not os.path.exists(job.program[0]):
        raise InputError(f"cannot find the script {job.program[0]}")
    listener = store.listen(_store_address(job), job.port) if job.host_index == 0 else None
    device = choose_device(job.program, job.local_size)
    if listener is not None:
        job = dataclasses.replace(job, port=listener.getsockname()[1])
    uplink.send(Event("ready", number=job.port, text=commands.announcement(commands.with_program(job, job.program))))
    order = uplink.orders.get()
    if not order.isdigit():
        return 0
    job = dataclasses.replace(job, port=int(order))
    folder.job.write_text(dataclasses.replace(job, rank_variables=environment.for_ranks(job, device)).to_json())
    folder.events.touch()
    descriptors = [] if listener is None else [listener.fileno()]
    launcher = subprocess.Popen(
        [
            *(sys.executable, "-m", "optimum_gen.parallel.launch.launcher", str(descriptors[0] if descriptors else -1)),
            *commands.with_program(job, ["-m", "optimum_gen.parallel.launch.rank", folder.path]),
        ],
        # torchrun and mpirun keep files, which would be left behind when they are killed.
        env=environment.inherited()
        | environment.LAUNCHER_ONLY
        | {"PET_LOG_DIR": folder.path, "OMPI_MCA_orte_tmpdir_base": folder.path},
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL if uplink.over_ssh else None,
        stdout=subprocess.PIPE if uplink.over_ssh else None,
    )
    if listener is not None:
        listener.close()
    relay = threading.Thread(target=uplink.relay_output, args=[launcher.stdout], daemon=True)
    if uplink.over_ssh:
        relay.start()
    status = LocalRanks(folder, uplink).follow(launcher)
    kill_descendants()
    if uplink.over_ssh:
        relay.join()
    return status if status >= 0 else 128 - status


def main(orders: int, events: int) -> int:
    guard = os.getpid()
    with guarded_folder() as path:
        uplink = Uplink(orders, events, guard)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: uplink.orders.put(f"stop {SHUTDOWN_GRACE}"))
        order = uplink.orders.get()
        try:
            return 0 if order.startswith("stop ") else _run(Job.from_json(order), uplink, JobFolder(path))
        except (InputError, OSError) as error:  # such as a full disk under the folder
            uplink.send(Event("refused", text=str(error)))
            return 2


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), int(sys.argv[2])))  # A normal exit would trip over the thread that reads orders.
