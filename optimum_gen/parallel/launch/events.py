"""What ranks and hosts tell the supervisor, one line each."""

import contextlib
import dataclasses
import json
import signal
from dataclasses import dataclass
from typing import Literal

# A remote shell's start-up files may print on the same stream.
_MARK = b"optimum-gen event "

Kind = Literal[
    "ready",  # a host passed its checks; `number` is the port and `text` the command to show
    "refused",  # a host failed its checks; `text` says why
    "output",  # `text` holds bytes of another host's stdout, as Latin-1
    "started",  # `number` is the process id of the rank's script, and `keeper` that of its parent
    "finished",  # the rank's script ended well
    "failed",  # `number` is the exit status, `summary` says how, and `text` holds the rank's last words
    "lost_peer",  # like "failed", but only because another rank went away
    "stalled",  # the rank waits in a collective although another has finished
    "gone",  # the rank's process has ended
    "host_ended",  # `number` is the exit status
]


@dataclass(frozen=True)
class Event:
    kind: Kind
    rank: int = -1
    number: int = 0
    summary: str = ""
    text: str = ""
    keeper: int = 0

    def encode(self) -> bytes:
        return _MARK + json.dumps(dataclasses.asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Event | None":
        _, mark, fields = line.partition(_MARK)
        return cls(**json.loads(fields)) if mark and line.endswith(b"\n") else None


def ending(status: int) -> Event:
    """Of a script that exited with `status` or, below zero, was killed by that signal."""
    if status >= 0:
        return Event("failed", number=status, summary=f"exited with status {status}") if status else Event("finished")
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = ", as happens when the host runs out of memory" if name == "SIGKILL" else ""
    return Event("failed", number=128 - status, summary=f"was killed by {name}{hint}")


def write(descriptor: int, data: bytes) -> None:
    """A reader that has gone is no fault of the writer's, and is noticed elsewhere."""
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)
