"""A private Ray node on loopback, as a process that prints its address and lives until its standard input closes.

That happens however the driver ends, so nothing is left behind. `ray.init` is not used: even with the dashboard and
usage statistics off, it starts the dashboard's server, which then asks three clouds' metadata addresses where it is.
"""

import json
import os
import signal
import sys
import tempfile
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams

from optimum_gen.extras import install_command
from optimum_gen.parallel.launch.processes import STOP_SIGNALS, adopt_orphans, kill_descendants
from optimum_gen.parallel.meeting import FOLDER_VARIABLE
from optimum_gen.parallel.store import LOOPBACK

OBJECT_STORE_BYTES = 128 << 20  # only mail passes through it


class _QuietNode(Node):  # type: ignore[misc]
    """Ray's node, without the dashboard's server."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        for name in ("start_api_server", "start_raylet"):  # if Ray renamed one, its override below would do nothing
            if not hasattr(Node, name):
                raise SystemExit(f"This Ray has no Node.{name}. Run `{install_command('ray')}` for one that has.")
        self._variables = dict(os.environ)
        super().__init__(*arguments, **keywords)

    def start_api_server(self, **_: Any) -> None:
        """That is the dashboard's server."""

    def start_raylet(self, *arguments: Any, **keywords: Any) -> None:
        """Ray has loaded Gaudi's bridge to count the cards. Replicas must not inherit what that has set."""
        os.environ.clear()
        os.environ.update(self._variables)
        super().start_raylet(*arguments, **keywords)


def run(resources: dict[str, int], head: str | None) -> None:
    """Ray counts the cards that `resources` does not name. With `head`, the node joins the one at that address."""
    with os.fdopen(os.dup(1), "w") as address, tempfile.TemporaryDirectory(prefix="optimum-gen-ray-") as private:
        # Ray opens its folder to all users, and its object store's socket asks for no token. So it gets an inner one.
        folder = os.path.join(private, "r")
        os.dup2(2, 1)
        os.environ[FOLDER_VARIABLE] = private  # so that nothing is left of a killed replica's ranks
        adopt_orphans()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: sys.exit(1))
        params = RayParams(
            gcs_address=head,
            node_ip_address=LOOPBACK,
            num_cpus=resources.pop("CPU"),
            num_gpus=resources.pop("GPU", None),
            resources=resources | {"TPU": 0},  # Ray takes any VFIO device for one, and asks Google's metadata server
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=folder,
            plasma_store_socket_name=os.path.join(folder, "store"),  # Ray's own names leave little of 107 bytes
            raylet_socket_name=os.path.join(folder, "raylet"),
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            node_manager_port=0,
            dashboard_agent_listen_port=0,
        )
        try:
            node = _QuietNode(params, head=head is None, shutdown_at_exit=False)
            print(node.gcs_address, file=address, flush=True)
            sys.stdin.read()
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            kill_descendants()


if __name__ == "__main__":
    run(*json.loads(sys.argv[1]))
