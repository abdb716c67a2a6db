"""Confines a replica's process to its share of a host, before torch is imported."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from optimum_gen.replicas import cards
from optimum_gen.replicas.placement import Share

# What may differ between hosts, such as paths to libraries and the visible cards, is left to each node.
CARRIED = ("QUANT_CONFIG", "PT_", "HCCL_", "HF_", "DATASETS_", "TRANSFORMERS_", "TOKENIZERS_", "OMP_", "LOGLEVEL")
AUTOLOAD = "PT_HPU_AUTOLOAD"  # of Gaudi's bridge, by `import torch`
OF_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_", "OMPI_COMM_", "MV2_COMM_", "PMI_", "SLURM_")  # that started the node


class WorkerEnv(NamedTuple):
    """What the process of a replica is to take from its host and from the driver."""

    share: Share
    ranks: int
    pins: bool  # only where the driver knows that all replicas share one host, and that it is theirs
    folder: str  # the driver's, against which relative paths are read
    variables: dict[str, str]


def carried_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(CARRIED) and name != AUTOLOAD}


def enter(worker_env: WorkerEnv, index: int) -> None:
    share = worker_env.share
    for name in [name for name in os.environ if name.startswith(OF_LAUNCHERS)]:
        del os.environ[name]
    os.environ["OMP_NUM_THREADS"] = str(max(1, share.cores // worker_env.ranks))
    os.environ.update(worker_env.variables)
    # On a CPU, the cache's pool divides the host's memory by this.
    os.environ["LOCAL_WORLD_SIZE"] = str(worker_env.ranks * (share.neighbours if share.device == "cpu" else 1))
    if share.device != "hpu":
        os.environ[AUTOLOAD] = "0"
    else:
        cards.claim()
    with contextlib.suppress(OSError):  # another host may lack it
        os.chdir(worker_env.folder)
    if worker_env.pins and share.device == "cpu" and sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0), key=_physical_core)
        own = cores[index * len(cores) // share.neighbours : (index + 1) * len(cores) // share.neighbours]
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, own)


def _physical_core(logical: int) -> tuple[int, ...]:
    """Sorts a core's hardware threads together."""
    topology = Path(f"/sys/devices/system/cpu/cpu{logical}/topology")
    try:
        return *(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), logical
    except OSError:
        return 0, logical
