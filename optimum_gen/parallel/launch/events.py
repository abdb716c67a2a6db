"""What ranks and hosts tell the supervisor, one line each."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

# A remote shell's start-up files may print on the same stream.
_MARK = b"optimum-gen event "

Kind = Literal[
    "ready",  # a host passed its checks; `number` is the port and `text` the command to show
    "refused",  # a host failed its checks; `text` says why
    "output",  # `text` holds bytes of another host's stdout, as Latin-1
    "kept",  # `number` is the process id of the rank's keeper
    "started",  # `number` is the process id of the rank's script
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

    def encode(self) -> bytes:
        return _MARK + json.dumps(dataclasses.asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Event | None":
        _, mark, fields = line.partition(_MARK)
        return cls(**json.loads(fields)) if mark and line.endswith(b"\n") else None
