"""Where this process stands among the ranks, by the variables of whichever launcher started it."""

import os
import sys
from dataclasses import dataclass

from optimum_gen.errors import InputError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

_OTHER_NAMES = {
    "RANK": ["OMPI_COMM_WORLD_RANK"],
    "WORLD_SIZE": ["OMPI_COMM_WORLD_SIZE"],
    "LOCAL_RANK": ["OMPI_COMM_WORLD_LOCAL_RANK"],
    "LOCAL_WORLD_SIZE": ["OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_SIZE"],
}


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    on_one_host: bool = True


def read_placement() -> Placement:
    """Read the launcher's variables, and give Open MPI's and DeepSpeed's the names that torch expects."""
    for name, others in _OTHER_NAMES.items():
        for other in others:
            if other in os.environ:
                os.environ.setdefault(name, os.environ[other])
    size = _number("WORLD_SIZE", default=1)
    if size <= 1:
        return Placement()
    rank = _number("RANK", default=-1)
    if not 0 <= rank < size:
        raise InputError(
            f"WORLD_SIZE is {size}, but RANK is {os.environ.get('RANK') or 'not set'}. "
            "Start the ranks with gaudi_spawn.py, or unset WORLD_SIZE to run one process."
        )
    return Placement(rank, size, _number("LOCAL_RANK", default=rank), _number("LOCAL_WORLD_SIZE", default=0) == size)


def _number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise InputError(f"{name} must be a whole number, not {os.environ[name]!r}") from None
