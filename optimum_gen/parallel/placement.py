"""Where this process stands among the ranks, by the variables of whichever launcher started it."""

import ipaddress
import os
import sys
from dataclasses import dataclass

from optimum_gen.errors import InputError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# The same four under Open MPI, MVAPICH, and MPICH or Intel MPI.
_MPI_NAMES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from this number on: a batch script, or salloc's shell


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    on_one_host: bool = True


def other_launchers() -> list[dict[str, str]]:
    """What MPI and Slurm say of this process, under torch's names. MPI comes first, since it may run inside Slurm."""
    found = [[os.environ.get(name) for name in names] for names in _MPI_NAMES] + [_slurm_task()]
    named = [{name: value for name, value in zip(_NAMES, values, strict=False) if value} for values in found]
    return [each for each in named if "RANK" in each and "WORLD_SIZE" in each]


def _slurm_task() -> list[str | None]:
    """A batch script and the shell of `srun --pty` count the job's tasks too, but are alone."""
    get = os.environ.get
    is_step = 0 <= _number("SLURM_STEP_ID", default=-1) < _SLURM_SPECIAL_STEPS
    is_task = is_step or ("SLURM_STEP_NUM_TASKS" in os.environ and not get("SLURM_STEP_ID"))
    size = get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS")
    if not (is_task or _number("SLURM_PROCID", default=0)) or size == "1" or get("SLURM_PTY_PORT"):
        return []
    hosts = get("SLURM_STEP_NUM_NODES") or get("SLURM_NNODES")
    return [get("SLURM_PROCID"), size, get("SLURM_LOCALID"), size if hosts == "1" else None]


def read_placement() -> Placement:
    """Read the launcher's variables, and give them the names that torch expects."""
    if "LOCAL_SIZE" in os.environ:  # DeepSpeed's
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])
    for variables in other_launchers():
        # One that disagrees is an outer launcher, such as the srun that started torchrun.
        if all(os.environ.get(name, variables[name]) == variables[name] for name in ("RANK", "WORLD_SIZE")):
            os.environ.update({name: value for name, value in variables.items() if name not in os.environ})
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


def is_loopback(host: str) -> bool:
    """Whether this name or address means this very host, whatever a DNS server says."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def _number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise InputError(f"{name} must be a whole number, not {os.environ[name]!r}") from None
