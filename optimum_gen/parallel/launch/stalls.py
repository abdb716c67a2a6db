"""Notices, from a thread inside a rank, that the script waits for something that will never come."""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from optimum_gen.parallel.launch.events import Event
from optimum_gen.parallel.launch.job import Job, JobFolder

PATIENCE = 4.0
_INTERVAL = 0.5


def watch_for_stalls(job: Job, folder: JobFolder, report: Callable[[Event], None]) -> None:
    threading.Thread(target=lambda: report(_await_stall(job, folder)), name="stall-watch", daemon=True).start()


def _await_stall(job: Job, folder: JobFolder) -> Event:
    watched, since = None, 0.0
    while True:
        time.sleep(_INTERVAL)
        calls = _distributed_calls()
        port = _store_port(calls)
        if port not in (None, job.port):
            advice = f"meets its peers on port {port}, which the script chose; pass --master_port {port}"
            return Event("failed", number=2, summary=advice)
        if not calls or not os.path.exists(folder.peer_left) or not _needs_every_rank(calls[-1], job):
            watched = None
        elif calls[-1] is not watched:
            watched, since = calls[-1], time.monotonic()
        elif time.monotonic() - since >= PATIENCE:
            return Event("stalled", summary=f"waited in {calls[-1].f_code.co_name}")
        del calls  # Frames keep their tensors alive.


def _distributed_calls() -> list[FrameType]:
    """The main thread's open calls into torch.distributed, innermost first."""
    calls = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals.get("__name__") in ("torch.distributed.distributed_c10d", "torch.distributed.rendezvous"):
            calls.append(frame)
        frame = frame.f_back
    return calls


def _store_port(calls: list[FrameType]) -> int | None:
    """The port on which the script is looking for a store that it expects the launcher to serve."""
    for call in calls:
        if call.f_code.co_name == "_create_c10d_store" and call.f_globals["_torchelastic_use_agent_store"]():
            return call.f_locals.get("port")
    return None


def _needs_every_rank(call: FrameType, job: Job) -> bool:
    if call.f_code.co_name in ("<module>", "destroy_process_group") or call.f_code.co_name.startswith(("send", "recv")):
        return False
    group = call.f_locals.get("group")
    return group is None or not hasattr(group, "size") or group.size() == job.world_size
