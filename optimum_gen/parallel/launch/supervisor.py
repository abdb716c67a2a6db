"""Runs a job from the user's process: starts the hosts, stops them at the first fault or signal, and says why."""

import contextlib
import dataclasses
import functools
import math
import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time

from optimum_gen.errors import InputError
from optimum_gen.parallel.launch import commands, environment
from optimum_gen.parallel.launch.events import Event, write
from optimum_gen.parallel.launch.faults import BAD_INPUT, CLOSED_PIPE, FAULT_GRACE, SHUTDOWN_GRACE, Fault, Witness
from optimum_gen.parallel.launch.job import Job
from optimum_gen.parallel.launch.processes import STOP_SIGNALS
from optimum_gen.parallel.store import SECRET_VARIABLE

_HOST_PROGRAM = [sys.executable, "-m", "optimum_gen.parallel.launch.host"]
_HOST_CLEANUP_TIME = 2.0
_INTERVAL = 0.1
_SERVICE_GRACE = 24 * 3600.0  # whoever stops a service decides how long to wait for it


class HostLink:
    """The process that runs one host's ranks. It has a session of its own, so Ctrl-C reaches only the supervisor."""

    def __init__(self, job: Job, inbox: "queue.SimpleQueue[tuple[HostLink, Event]]") -> None:
        self.name = list(job.slots)[job.host_index]
        self.ready: Event | None = None
        self.running = True
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        order_reader, self._order_writer = os.pipe()
        event_reader, event_writer = os.pipe()
        start = functools.partial(subprocess.Popen, start_new_session=True)
        if job.on_one_host:
            command = [*_HOST_PROGRAM, str(order_reader), str(event_writer)]
            self.process = start(command, env=environment.inherited(), pass_fds=[order_reader, event_writer])
        else:
            known = environment.inherited() if "PYTHONPATH" in job.to_expand else job.variables
            command = commands.ssh_command(self.name, [*_HOST_PROGRAM, "0", "1"], known.get("PYTHONPATH", ""))
            self.process = start(command, stdin=order_reader, stdout=event_writer)
        os.close(order_reader)
        os.close(event_writer)
        threading.Thread(target=self._listen, args=[event_reader, inbox], daemon=True).start()
        self.order(job.to_json())
        self._heartbeat.start()

    def order(self, line: str) -> None:
        write(self._order_writer, f"{line}\n".encode())

    def close(self) -> None:
        self._closing.set()
        self.order("stop 0")  # after an error of ours, such as a full disk, the host has not been told yet
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_HOST_CLEANUP_TIME)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._heartbeat.join()
        os.close(self._order_writer)

    def _beat(self) -> None:
        while not self._closing.wait(1):
            self.order("alive")

    def _listen(self, descriptor: int, inbox: "queue.SimpleQueue[tuple[HostLink, Event]]") -> None:
        with open(descriptor, "rb") as lines:
            for line in lines:
                if event := Event.decode(line):
                    inbox.put((self, event))
        inbox.put((self, Event("host_ended", number=self.process.wait())))


class Supervisor:
    def __init__(self, job: Job, is_service: bool = False) -> None:
        self._job = job
        self._is_service = is_service
        self._ranks_started = 0
        self._is_draining = False
        self._inbox: queue.SimpleQueue[tuple[HostLink, Event]] = queue.SimpleQueue()
        self._hosts: list[HostLink] = []
        self._witness = Witness(job.world_size)
        self._fault: Fault | None = None
        self._deadline = math.inf

    def run(self) -> Fault | None:
        signals: list[int] = []
        with contextlib.ExitStack() as cleanup:
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
                    previous = signal.signal(number, lambda received, _: signals.append(received))
                    cleanup.callback(signal.signal, number, previous)
            for index in range(len(self._job.slots)):
                self._hosts.append(HostLink(dataclasses.replace(self._job, host_index=index), self._inbox))
                cleanup.callback(self._hosts[-1].close)
            while any(host.running for host in self._hosts) and time.monotonic() < self._deadline:
                while signals:
                    self._on_signal(signal.Signals(signals.pop(0)))
                try:
                    self._on_event(*self._inbox.get(timeout=_INTERVAL))
                except queue.Empty:
                    pass
                except BrokenPipeError:  # The reader, such as `head`, has left.
                    self._stop(Fault(CLOSED_PIPE, ""), FAULT_GRACE)
                if self._fault is None and (fault := self._witness.verdict(time.monotonic())):
                    self._stop(fault, FAULT_GRACE)
        return self._fault or self._witness.verdict(math.inf)

    def _on_signal(self, received: signal.Signals) -> None:
        # Whoever presses Ctrl-C twice does not want to wait. `timeout` and others send SIGTERM twice unasked.
        impatient = (self._fault is not None or self._is_draining) and received == signal.SIGINT
        if self._is_service and self._ranks_started == self._job.world_size and not impatient:
            self._is_draining = True
            self._order(f"stop {_SERVICE_GRACE}")
            return
        fault = Fault(128 + received, f"error: the launcher received {received.name} and stopped every rank")
        self._stop(fault, 0 if impatient else SHUTDOWN_GRACE)

    def _on_event(self, host: HostLink, event: Event) -> None:
        place = "" if self._job.on_one_host else f"on {host.name}: "
        if event.kind == "ready":
            host.ready = event
            first = self._hosts[0].ready
            if first is not None and self._fault is None and all(host.ready for host in self._hosts):
                if not self._is_service:
                    print(first.text, file=self._job.announcement_stream, flush=True)
                self._order(str(first.number))
        elif event.kind == "refused":
            self._stop(Fault(BAD_INPUT, place + event.text, before_start=True), 0)
        elif event.kind == "output":
            sys.stdout.buffer.write(event.text.encode("latin-1"))
            sys.stdout.buffer.flush()
        elif event.kind == "host_ended":
            host.running = False
            if fault := self._fault_of_ended_host(host, event.number, place):
                self._stop(fault, FAULT_GRACE)
        elif event.kind == "started":
            self._ranks_started += 1
        else:
            self._witness.hear(event, time.monotonic())
            if event.kind == "finished" and len(self._witness.finished) == 1:
                self._order("peer-left")

    def _fault_of_ended_host(self, host: HostLink, status: int, place: str) -> Fault | None:
        if host.ready is None and not self._job.on_one_host:
            advice = f"It needs ssh without a password, the folder {os.getcwd()}, and optimum_gen in {sys.executable}."
            return Fault(BAD_INPUT, f"cannot start on {host.name} (status {status}). {advice}", before_start=True)
        index = self._hosts.index(host)
        counts = list(self._job.slots.values())
        ranks = range(sum(counts[:index]), sum(counts[: index + 1]))
        if status == 0 and self._witness.heard_from.issuperset(ranks):
            return None
        what = "the ssh connection was lost" if place and status == 255 else f"the {self._job.launcher} launcher ended"
        status = 128 - status if status < 0 else status
        return Fault(max(status, 1), f"error: {place}{what} (status {status})")

    def _stop(self, fault: Fault, grace: float) -> None:
        self._fault = self._fault or fault
        self._deadline = min(self._deadline, time.monotonic() + grace + _HOST_CLEANUP_TIME)
        self._order(f"stop {grace}")

    def _order(self, line: str) -> None:
        for host in self._hosts:
            host.order(line)


def supervise(job: Job, is_service: bool = False) -> int:
    """Run the job and return its exit status. Nothing of it is left running afterwards.

    A service behaves as its one process would: after a signal it takes its time, and the status is the ranks' own.
    """
    if not job.on_one_host:
        variables = {SECRET_VARIABLE: secrets.token_hex(32)} | environment.carried_to_other_hosts()
        job = dataclasses.replace(job, variables=variables, to_expand=environment.names_to_expand())
    fault = Supervisor(job, is_service).run()
    if fault is None:
        return 0
    if fault.before_start:
        raise InputError(fault.message)
    if fault.message:
        print(fault.message, file=sys.stderr, flush=True)
    return fault.status
