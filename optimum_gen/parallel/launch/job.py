"""What to run, and where."""

import dataclasses
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TextIO

from optimum_gen.parallel.store import LOOPBACK

Launcher = Literal["deepspeed", "mpi", "torchrun"]
MOST_RANKS = 1024  # on one host


@dataclass(frozen=True)
class Job:
    """Travels as JSON and never on a command line, so no shell or launcher reinterprets the arguments."""

    launcher: Launcher
    slots: dict[str, int]  # ranks on each host, in rank order
    program: list[str]  # what would follow `python`: a script or `-m module`, then its arguments
    port: int = 0  # 0 until the first host has picked a free one
    host_index: int = 0
    variables: dict[str, str] = field(default_factory=dict)  # carried to other hosts
    to_expand: list[str] = field(default_factory=list)  # those of them that each host's shell expands
    rank_variables: dict[str, str | None] = field(default_factory=dict)  # what this host's ranks set; None unsets

    @property
    def world_size(self) -> int:
        return sum(self.slots.values())

    @property
    def local_size(self) -> int:
        return list(self.slots.values())[self.host_index]

    @property
    def on_one_host(self) -> bool:
        return len(self.slots) == 1

    @property
    def announcement_stream(self) -> TextIO:
        """A script's command line goes to stdout, as under optimum-habana. Our own commands keep that for results."""
        return sys.stderr if self.program[:2] == ["-m", "optimum_gen"] else sys.stdout

    @property
    def addresses(self) -> list[str]:
        return [LOOPBACK] if self.on_one_host else [host.rpartition("@")[2] for host in self.slots]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        return cls(**json.loads(text))


class JobFolder:
    """The private files through which the processes of one host talk."""

    def __init__(self, path: str) -> None:
        self.path, self.job, self.events = path, Path(path, "job.json"), Path(path, "events")
        self.peer_left = Path(path, "peer-left")  # exists once any rank's script has finished
