"""Joins the processes that a launcher started into one Group."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from optimum_gen.errors import InputError
from optimum_gen.extras import install_command
from optimum_gen.parallel.group import BEFORE_CLOSE, QUEUE_CUTS, Group
from optimum_gen.parallel.meeting import JOB_VARIABLE, Meeting
from optimum_gen.parallel.placement import LOOPBACK_INTERFACE, Placement, is_loopback, read_placement
from optimum_gen.parallel.signed_objects import SignedObjects
from optimum_gen.parallel.store import LOOPBACK

T = TypeVar("T")

# One rank may still be compiling while the others wait for it in an all-reduce.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
THREAD_GRACE_SECONDS = 0.25
DEFAULT_PORT = "29500"
DEEPSPEED_ACCELERATORS = {"gloo": "cpu", "hccl": "hpu", "nccl": "cuda"}

_joined: DistributedGroup | None = None


class DistributedGroup(Group):
    """Tensors travel over the device's back end, and objects from host to host, which leaves the device idle."""

    def __init__(
        self,
        sum_in_place: Callable[[torch.Tensor], object],
        cleanup: contextlib.ExitStack,
        backend: str,
        objects: Meeting | SignedObjects,
    ) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._sum_in_place = sum_in_place
        self._cleanup = cleanup
        self._backend = backend
        self._objects = objects
        self._is_open = True

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._cut_queue()
        self._sum_in_place(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._cut_queue()
        dist.broadcast(tensor, src=0)

    def share(self, value: T) -> T:
        return cast(T, self._objects.share(value))

    def gather(self, value: T) -> list[T]:
        return self._objects.gather(value)

    def barrier(self) -> None:
        self._objects.barrier()

    def close(self) -> None:
        global _joined
        if not self._is_open:
            return
        BEFORE_CLOSE.get(self._backend, lambda: None)()
        # gloo's threads need the GIL to free the last call's tensors, and torch 2.7 holds it while it joins them.
        time.sleep(THREAD_GRACE_SECONDS)
        self._is_open, _joined = False, None
        self._cleanup.close()

    def _cut_queue(self) -> None:
        QUEUE_CUTS.get(self._backend, lambda: None)()  # looked up now, since the device may have opened after the join


def join(backend: str, use_deepspeed: bool = True) -> Group:
    """The group of all ranks, or the group of one without a launcher. Later calls return the same group.

    A process group that the caller initialised is used as it is, and left for the caller to destroy.
    For "hccl", the device must have been set up first, since that registers the back end and its cut.
    """
    global _joined
    if _joined is not None:
        if dist.is_initialized():
            return _joined
        _joined.close()
    placement = read_placement()
    adopted = dist.is_available() and dist.is_initialized()
    if (dist.get_world_size() if adopted else placement.size) == 1:
        return Group()
    if use_deepspeed and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f"DeepSpeed is not installed. Install it with `{install_command('deepspeed')}` "
            "(on Gaudi, Intel's fork), or pass --parallel_strategy tp to run on plain torch.distributed."
        )
    is_on_one_host = _is_on_one_host(placement)
    if not (adopted or is_on_one_host or "MASTER_ADDR" in os.environ):
        raise InputError("MASTER_ADDR is not set. Set it, on every host, to the address of rank 0's host.")
    with contextlib.ExitStack() as cleanup, _stdout_to_stderr():
        if use_deepspeed:
            _import_deepspeed(backend)
        meeting = None
        if is_on_one_host and (not adopted or _is_launchers_group(placement)):
            os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
            rank = dist.get_rank() if adopted else placement.rank
            meeting = Meeting(rank, placement.size, COLLECTIVE_TIMEOUT.total_seconds(), cleanup)
        if not adopted:
            cleanup.callback(_destroy_default_group)
            _start_process_group(backend, placement, meeting)
        if meeting is not None:
            meeting.connect()
        sum_in_place = _start_deepspeed(backend, placement) if use_deepspeed else _torch_all_reduce
        objects = meeting or SignedObjects(cleanup)
        _joined = DistributedGroup(sum_in_place, cleanup.pop_all(), backend, objects)
    atexit.register(_joined.close)
    return _joined


def _torch_all_reduce(tensor: torch.Tensor) -> None:
    dist.all_reduce(tensor)  # torch 2.7's dynamo knows the collective here, but not as an object's attribute


def _is_on_one_host(placement: Placement) -> bool:
    if placement.on_one_host or JOB_VARIABLE in os.environ:
        return True
    # Ranks that were started by hand may not say how many share their host.
    return "LOCAL_WORLD_SIZE" not in os.environ and is_loopback(os.environ.get("MASTER_ADDR", ""))


def _is_launchers_group(placement: Placement) -> bool:
    """Whether the variables describe the caller's own group. Otherwise nothing tells its job from another."""
    return "MASTER_PORT" in os.environ and dist.get_world_size() == placement.size


def _start_process_group(backend: str, placement: Placement, meeting: Meeting | None) -> None:
    """Fills in what a plain mpirun or deepspeed leaves open. With a `meeting`, no store listens on the network."""
    os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
    store = None
    if meeting is not None:
        os.environ.setdefault("MASTER_ADDR", LOOPBACK)
        for library in ("GLOO", "NCCL", "HCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        store = dist.FileStore(meeting.lasting_store_path(), -1)  # type: ignore[attr-defined, unused-ignore]
        store.set_timeout(COLLECTIVE_TIMEOUT)
    if backend == "nccl":
        torch.cuda.set_device(placement.local_rank)
    dist.init_process_group(
        backend=backend, timeout=COLLECTIVE_TIMEOUT, store=store, rank=placement.rank, world_size=placement.size
    )


def _import_deepspeed(backend: str) -> None:
    os.environ.setdefault("DS_ACCELERATOR", DEEPSPEED_ACCELERATORS[backend])
    # A filter, because the import would overwrite a level.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.WARNING)
    import deepspeed

    # The shared-memory all-reduce takes minutes to build, spins while it waits, and hangs when a peer exits.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not dist.is_initialized():
        deepspeed.comm.comm.cdb = None  # Left from a group since destroyed, it would make the next call do nothing.


def _start_deepspeed(backend: str, placement: Placement) -> Callable[[torch.Tensor], object]:
    """On the process group that exists by now."""
    import deepspeed

    deepspeed.init_distributed(
        dist_backend=backend,
        auto_mpi_discovery=False,
        verbose=False,
        timeout=COLLECTIVE_TIMEOUT,
        rank=placement.rank,
        world_size=placement.size,
    )
    return deepspeed.comm.inference_all_reduce


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for results. DeepSpeed's logger holds on to the stream it finds; gloo prints from C++."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
