"""Streams and events. The stand-in runs every op at once, but a download arrives only when it is waited for."""

import contextlib
import time

from gaudi_standin import execution


class Stream:
    def synchronize(self):
        execution.wait_for_device("Stream.synchronize")


_only_stream = Stream()


def current_stream(device=None):
    return _only_stream


default_stream = current_stream


def stream(stream):
    return contextlib.nullcontext()


class Event:
    def __init__(self, enable_timing=False):
        self._timed, self._recorded_at = enable_timing, None
        self._marker = None

    def record(self, stream=None):
        execution.mark_step()
        self._recorded_at, self._marker = time.perf_counter(), execution.mark_queue()

    def wait(self, stream=None):
        """The work is already done."""

    def query(self):
        return True

    def synchronize(self):
        execution.wait_for_device("Event.synchronize", self._marker)

    def elapsed_time(self, end_event):
        if not all(event._timed and event._recorded_at is not None for event in (self, end_event)):
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end_event._recorded_at - self._recorded_at) * 1000
