"""Starts and ends the process of a private Ray node. Ray reads these variables as it is imported."""

import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from optimum_gen.errors import GenerationError, InputError
from optimum_gen.extras import install_command
from optimum_gen.parallel.launch.environment import inherited
from optimum_gen.parallel.launch.hardware import usable_cores
from optimum_gen.replicas.settings import ReplicaOptions

FOR_DRIVERS = {
    # Ray then takes loopback for this host's address. Otherwise it looks up its route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a late call would start a cluster with Ray's defaults
    "RAY_USAGE_STATS_ENABLED": "0",
}
FOR_PRIVATE_CLUSTERS = {
    "RAY_AUTH_MODE": "token",  # any user of the host can reach loopback
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",  # it would keep an idle Python for each core
    "RAY_prestart_worker_first_driver": "0",
}

# Another cluster's node may have set these, and they would tie this one to it.
NOT_INHERITED = ("RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_OVERRIDE_RESOURCES")


# Never one from the environment, which may be empty or known to all users of another cluster. Ray reads it only once.
_TOKEN = secrets.token_hex(32)


def prepare(is_private: bool) -> None:
    if importlib.util.find_spec("ray") is None:
        raise InputError(f"--replicas needs Ray. Run `{install_command('ray')}`.")
    os.environ.update(FOR_DRIVERS)
    if is_private:
        if "ray" in sys.modules and not FOR_PRIVATE_CLUSTERS.items() <= os.environ.items():
            raise InputError("Ray was imported too early to keep a private cluster to this host. Give ray_address.")
        os.environ.update(FOR_PRIVATE_CLUSTERS)
        os.environ["RAY_AUTH_TOKEN"] = _TOKEN


def cores_for(replica_options: ReplicaOptions) -> int:
    """The physical cores or, where those are too few, as many hardware threads as the replicas ask for."""
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(usable_cores(), min((replica_options.replicas or 1) * (replica_options.cores_per_replica or 1), threads))


@contextlib.contextmanager
def private_node(resources: dict[str, int], head: str | None = None, **variables: str) -> Iterator[str]:
    """Yields the cluster's address. Ctrl-C does not reach the node, since a server needs it to finish its requests."""
    command = [sys.executable, "-m", "optimum_gen.replicas.node", json.dumps([resources, head])]
    environment = {name: value for name, value in inherited().items() if name not in NOT_INHERITED} | variables
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, start_new_session=True) as node,
    ):
        try:
            assert node.stdout is not None
            if not (address := node.stdout.readline().decode().strip()):
                log.seek(0)
                raise GenerationError(f"Ray did not start. {log.read()[-2000:]}")
            yield address
        finally:
            node.terminate()  # a child that this process forked would keep its input open
