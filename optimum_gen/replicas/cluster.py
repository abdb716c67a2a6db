"""The driver's connection to Ray, and the replicas' share of its nodes."""

import contextlib
import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator

import ray
import ray._private.worker
from ray._private.state import available_resources_per_node

from optimum_gen.devices import names_gaudi
from optimum_gen.errors import InputError, first_line
from optimum_gen.replicas.placement import CARDS, Share, share_of
from optimum_gen.replicas.settings import ReplicaOptions, host_and_port

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 5.0
SETTLE_SECONDS = 3.0  # for Ray to count as free what a command that just ended held


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    """Connect this process to the cluster at `address`, for the length of the block."""
    if ray.is_initialized():
        raise InputError("This process is connected to Ray already. Close its other replicas first.")
    with _notices_logged():
        _connect(address)
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _notices_logged() -> Iterator[None]:
    """Send Ray's notices, such as that of a worker's death, to our log.

    Ray has no setting for that, and they would land among a job's results.
    """
    original = ray._private.worker.print_to_stdstream
    ray._private.worker.print_to_stdstream = lambda notice, **_: logger.debug("Ray: %s", " ".join(notice["lines"]))
    try:
        yield
    finally:
        ray._private.worker.print_to_stdstream = original


def _connect(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray would keep trying for minutes
            socket.create_connection(host_and_port(address), CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address}: {first_line(error).rstrip('.')}. "
            "Start one with `ray start`, and run this command on one of its nodes."
        ) from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there


def find_share(replica_options: ReplicaOptions, device: str | None) -> Share:
    totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    present = (name for name, card in CARDS.items() if any(node.get(card) for node in totals))
    device = device or next(present, "hpu" if names_gaudi(None) else "cpu")
    share = share_of(replica_options, device, totals, totals)
    deadline = time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError):
            if share_of(replica_options, device, totals, list(available_resources_per_node().values())) == share:
                return share
        time.sleep(0.1)
    return share_of(replica_options, device, totals, list(available_resources_per_node().values()))
