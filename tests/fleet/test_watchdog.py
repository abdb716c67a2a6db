"""A replica that hangs is ended, and one that is only slow is not."""

import itertools
import signal
import subprocess
import sys

import psutil
import pytest

from optimum_gen.replicas.watchdog import ADVANCED, BUSY_TIMEOUTS, IN_STAGE, IN_STEP, STAGE_TIMEOUTS, Judge, Usage

TIMEOUT = 60
SILENCE = b""
IDLE, BUSY = 0.01, 1.0  # shares of a core


def seconds_until_hung(beats, cpu_share, bytes_a_second=0, is_stopped=False):
    clock = itertools.count()

    def measure():
        now = next(clock)
        return Usage(now * cpu_share, now * bytes_a_second, is_stopped)

    judge = Judge(TIMEOUT, measure)
    ticks = itertools.islice(beats, 2 * STAGE_TIMEOUTS * TIMEOUT)
    return next((second for second, beat in enumerate(ticks) if judge.tick(beat)), None)


def then_silent(beat):
    return itertools.chain([beat], itertools.repeat(SILENCE))


@pytest.mark.parametrize(
    ("beats", "usage", "timeouts"),
    [
        pytest.param(itertools.repeat(ADVANCED), [IDLE], None, id="waits for requests"),
        pytest.param(itertools.cycle([IN_STEP] * 50 + [ADVANCED]), [IDLE], None, id="slow steps on a card"),
        pytest.param(itertools.cycle([SILENCE] * 900 + [ADVANCED]), [BUSY], None, id="a compiler holds the GIL"),
        pytest.param(itertools.cycle([IN_STEP] * 900 + [ADVANCED]), [0.1], None, id="long prefill on a busy host"),
        pytest.param(itertools.cycle([IN_STEP] * 900 + [ADVANCED]), [IDLE, 10**6], None, id="reads a slow disk"),
        pytest.param(then_silent(IN_STAGE), [BUSY], None, id="long warm-up"),
        pytest.param(itertools.repeat(SILENCE), [0], 1, id="frozen"),
        pytest.param(then_silent(IN_STAGE), [0], 1, id="frozen while it loads"),
        pytest.param(itertools.repeat(IN_STEP), [IDLE], 1, id="sleeps in a step"),
        pytest.param(itertools.repeat(IN_STEP), [BUSY, 0, True], 1, id="spins on a stopped rank"),
        pytest.param(itertools.repeat(IN_STEP), [BUSY], BUSY_TIMEOUTS, id="spins in a step"),
        pytest.param(itertools.repeat(IN_STAGE), [IDLE], STAGE_TIMEOUTS, id="sleeps while it loads"),
    ],
)
def test_when_a_replica_counts_as_hung(beats, usage, timeouts):
    assert seconds_until_hung(beats, *usage) == (timeouts and pytest.approx(timeouts * TIMEOUT, abs=1))


HANGS = """
import subprocess, sys, threading
from optimum_gen.replicas.watchdog import Pulse
pulse = Pulse()
pulse.start_watchdog(1, lambda cause: print(cause, flush=True))
with pulse.working():
    print(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL).pid, flush=True)
    threading.Event().wait()
"""


def test_a_hung_process_is_told_why_and_killed_with_its_children():
    with subprocess.Popen([sys.executable, "-c", HANGS], stdout=subprocess.PIPE, text=True) as replica:
        try:
            rank = psutil.Process(int(replica.stdout.readline()))
            assert replica.wait(timeout=120) == -signal.SIGKILL
        finally:
            replica.kill()
        assert replica.stdout.readline().startswith("It hung")
    psutil.wait_procs([rank], timeout=1)
    assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
