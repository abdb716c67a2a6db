"""Inside a rank: runs the user's script as Python would, and reports at once when it ends or waits in vain."""

import os
import re
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from optimum_gen.parallel import meeting
from optimum_gen.parallel.launch.events import Event, ending
from optimum_gen.parallel.launch.job import Job, JobFolder

# Seconds in one call that needs a rank which has left. HCCL and NCCL queue collectives on the device, so a rank may
# instead wait in a later read such as .item(). Only the back end's own error or timeout ends that wait.
PATIENCE = 4.0
_INTERVAL = 0.5
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.rendezvous", meeting.__name__)
# How gloo, NCCL and the store say that the other end has gone.
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection was likely closed|remote process exited", re.IGNORECASE
)


def run_script(job: Job, folder: JobFolder, report: Callable[[Event], None]) -> int:
    """The exit status. The report goes out before Python shuts down, which is when peers begin to fail too."""
    threading.Thread(target=lambda: report(_await_stall(job, folder)), name="stall-watch", daemon=True).start()
    own_process = os.getpid()
    try:
        _run_as_main(job.program)
        outcome = Event("finished")
    except BaseException as error:
        if os.getpid() != own_process:  # a fork made by the script
            raise
        outcome = _describe_exit(error) if isinstance(error, SystemExit) else _describe_exception(error)
    if os.getpid() == own_process:
        report(outcome)
    return outcome.number


def _run_as_main(program: list[str]) -> None:
    if program[0] == "-m":
        sys.argv = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(program)
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def _describe_exit(request: SystemExit) -> Event:
    if isinstance(request.code, int | None):
        return ending((request.code or 0) % 256)
    return Event("failed", number=1, summary="exited with status 1", text=f"{request.code}\n")


def _describe_exception(error: BaseException) -> Event:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    first_line = str(error).strip().partition("\n")[0]
    return Event(
        "lost_peer" if isinstance(error, RuntimeError) and _PEER_IS_GONE.search(str(error)) else "failed",
        number=1,
        summary=f"raised {type(error).__name__}: {first_line}".removesuffix(": "),
        text="".join(traceback.format_exception(type(error), error, frames)),
    )


def _await_stall(job: Job, folder: JobFolder) -> Event:
    watched, since = None, 0.0
    while True:
        time.sleep(_INTERVAL)
        calls = _distributed_calls()
        port = _store_port(calls)
        if port not in (None, job.port):
            advice = f"meets its peers on port {port}, which the script chose; pass --master_port {port}"
            return Event("failed", number=2, summary=advice)
        if not calls or not folder.peer_left.exists() or not _needs_every_rank(calls[-1], job):
            watched = None
        elif calls[-1] is not watched:
            watched, since = calls[-1], time.monotonic()
        elif time.monotonic() - since >= PATIENCE:
            return Event("stalled", summary=f"waited in {_name_of(calls[-1])}")
        del calls  # Frames keep their tensors alive.


def _distributed_calls() -> list[FrameType]:
    """The main thread's open calls into torch.distributed or the ranks' meeting, innermost first."""
    calls = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals.get("__name__") in _WAITING_MODULES:
            calls.append(frame)
        frame = frame.f_back
    return calls


def _name_of(call: FrameType) -> str:
    return "join" if call.f_code.co_name in ("__init__", "connect") else call.f_code.co_name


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
