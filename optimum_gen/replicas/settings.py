"""How many copies of the model run, and where. --help reads this, so it imports nothing heavy."""

from dataclasses import dataclass

from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import Vllm, check_values, declared, option

MOST = 4096
TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class ReplicaOptions:
    """The options of a run with replicas. Each field has the name of its command-line flag."""

    replicas: int | None = option(
        None,
        "data parallel: run N copies of the model, on Ray",
        least=1,
        most=MOST,
        vllm=Vllm("--data-parallel-size", {"1": None}, short="-dp"),
    )
    ranks_per_replica: int = option(1, "split each replica over N cards of one host (default: one)", least=1, most=MOST)
    cores_per_replica: int | None = option(
        None, "CPU cores for each replica (default: an equal share)", least=1, most=MOST
    )
    ray_address: str | None = option(None, "join the Ray cluster at HOST:PORT, or auto (default: start a private one)")
    hang_timeout: int = option(
        TIMEOUT_SECONDS, "restart a replica that makes no progress for this many seconds", least=5
    )

    def __post_init__(self) -> None:
        check_values(self)
        given = [name for name, each in declared(ReplicaOptions).items() if getattr(self, name) != each.default]
        if given and self.replicas is None:
            raise InputError(f"--{given[0]} needs --replicas.")
        if self.ray_address not in (None, "auto"):
            host_and_port(str(self.ray_address))


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise InputError(
            f"--ray_address takes the head's HOST:PORT, as in 10.0.0.1:6379, or auto; got {address!r:.60}. "
            "Run the command on one of the cluster's nodes."
        )
    return host.strip("[]"), int(port)
