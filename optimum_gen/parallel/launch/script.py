"""Runs the user's script as Python would, but reports its end at once and leaves the printing to the supervisor."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable

from optimum_gen.parallel.launch.events import Event

# How gloo, NCCL and the store say that the other end has gone.
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection was likely closed|remote process exited", re.IGNORECASE
)


def run_script(program: list[str], report: Callable[[Event], None]) -> int:
    """The exit status. The report goes out before Python shuts down, which is when peers begin to fail too."""
    own_process = os.getpid()
    try:
        _run_as_main(program)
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
    if request.code is not None and not isinstance(request.code, int):
        return Event("failed", number=1, summary="exited with status 1", text=f"{request.code}\n")
    status = (request.code or 0) % 256
    return Event("failed", number=status, summary=f"exited with status {status}") if status else Event("finished")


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
