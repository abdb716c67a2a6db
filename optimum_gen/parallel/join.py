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
from typing import TypeVar

import torch
import torch.distributed as dist

from optimum_gen.errors import InputError
from optimum_gen.parallel import store
from optimum_gen.parallel.group import QUEUE_CUTS, Group
from optimum_gen.parallel.placement import LOOPBACK_INTERFACE, Placement, read_placement

T = TypeVar("T")

# One rank may still be compiling while the others wait for it in an all-reduce.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# A server's ranks wait in `share` for the next request. A dead peer ends the wait by closing its socket.
IDLE_TIMEOUT = timedelta(days=3650)
THREAD_GRACE_SECONDS = 0.25
DEFAULT_PORT = "29500"
DEEPSPEED_ACCELERATORS = {"gloo": "cpu", "hccl": "hpu", "nccl": "cuda"}

_joined: DistributedGroup | None = None


class DistributedGroup(Group):
    """Tensors travel over the device's back end, and objects over gloo, which leaves the device idle."""

    def __init__(
        self, sum_in_place: Callable[[torch.Tensor], object], cleanup: contextlib.ExitStack, backend: str = "gloo"
    ) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._sum_in_place = sum_in_place
        self._cleanup = cleanup
        self._backend = backend
        self._hosts: dist.ProcessGroup | None = dist.new_group(backend="gloo", timeout=IDLE_TIMEOUT)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._cut_queue()
        self._sum_in_place(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._cut_queue()
        dist.broadcast(tensor, src=0)

    def share(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._hosts, device=torch.device("cpu"))
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def barrier(self) -> None:
        dist.barrier(group=self._hosts)

    def close(self) -> None:
        global _joined
        if self._hosts is None:
            return
        # gloo's threads need the GIL to free the last call's tensors, and torch 2.7 holds it while it joins them.
        time.sleep(THREAD_GRACE_SECONDS)
        if dist.is_initialized():
            dist.destroy_process_group(self._hosts)
        self._hosts = _joined = None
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
            "DeepSpeed is not installed. Install it with `pip install 'optimum-gen[deepspeed]'` "
            "(on Gaudi, Intel's fork), or pass --parallel_strategy tp to run on plain torch.distributed."
        )
    cleanup = contextlib.ExitStack()
    if not adopted:
        _prepare_meeting(placement, cleanup)
        cleanup.callback(_destroy_default_group)
        if backend == "nccl":
            torch.cuda.set_device(placement.local_rank)
    with _stdout_to_stderr():
        if use_deepspeed:
            _joined = DistributedGroup(_start_deepspeed(backend, placement), cleanup, backend)
        else:
            if not adopted:
                dist.init_process_group(backend=backend, timeout=COLLECTIVE_TIMEOUT)
            _joined = DistributedGroup(_torch_all_reduce, cleanup, backend)
    atexit.register(_joined.close)
    return _joined


def _torch_all_reduce(tensor: torch.Tensor) -> None:
    dist.all_reduce(tensor)  # torch 2.7's dynamo knows the collective here, but not as an object's attribute


def _prepare_meeting(placement: Placement, cleanup: contextlib.ExitStack) -> None:
    """Fill in what a plain mpirun or deepspeed leaves open, and keep a one-host job on loopback."""
    os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
    if not placement.on_one_host:
        if "MASTER_ADDR" not in os.environ:
            raise InputError("MASTER_ADDR is not set. Set it, on every host, to the address of rank 0's host.")
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    address = os.environ.setdefault("MASTER_ADDR", store.LOOPBACK)
    if placement.rank == 0 and address == store.LOOPBACK and os.environ.get(store.STORE_IS_SERVED) != "True":
        kept = [store.serve(store.listen(address, int(os.environ["MASTER_PORT"])))]
        cleanup.callback(kept.clear)


def _start_deepspeed(backend: str, placement: Placement) -> Callable[[torch.Tensor], object]:
    os.environ.setdefault("DS_ACCELERATOR", DEEPSPEED_ACCELERATORS[backend])
    # A filter, because the import would overwrite a level.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.WARNING)
    import deepspeed

    # The shared-memory all-reduce takes minutes to build, spins while it waits, and hangs when a peer exits.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not dist.is_initialized():
        deepspeed.comm.comm.cdb = None  # Left from a group since destroyed, it would make the next call do nothing.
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
