"""Whether a cluster's nodes can place the replicas, and what each one then gets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.replicas.settings import ReplicaOptions

CARDS = {"hpu": "HPU", "cuda": "GPU"}  # Ray's names
Node = Mapping[str, float]


class Share(NamedTuple):
    """One replica's part of a node."""

    device: str
    resources: dict[str, int]  # what Ray sets aside for it
    cores: int
    neighbours: int  # the most replicas that one node may hold


def share_of(replica_options: ReplicaOptions, device: str, totals: Sequence[Node], free: Sequence[Node]) -> Share:
    """Refuses replicas that would have to wait for a place."""
    assert replica_options.replicas is not None
    count, card = replica_options.replicas, CARDS.get(device)
    resources = {card: replica_options.ranks_per_replica} if card else {}
    if replica_options.cores_per_replica or not card:
        resources["CPU"] = replica_options.cores_per_replica or _equal_share(count, free)
    places = [min(int(node.get(name, 0) // need) for name, need in resources.items()) for node in free]
    if sum(places) < count:
        each = " and ".join(f"{need} {name}" for name, need in resources.items())
        has = "; ".join(_holdings(name, totals, free) for name in resources)
        raise InputError(
            f"--replicas {count} asks for {count} x {each}, each on one node, but the cluster has room for "
            f"{sum(places)}: {has}. Ask for fewer, or add nodes."
        )
    neighbours = min(max(places), count)
    cores = resources.get("CPU") or min(node.get("CPU", 0) for node in totals if card in node) // neighbours
    return Share(device, resources, max(int(cores), 1), neighbours)


def _equal_share(count: int, free: Sequence[Node]) -> int:
    cores = [int(node.get("CPU", 0)) for node in free]
    fitting = (each for each in range(max(cores, default=0), 0, -1) if sum(own // each for own in cores) >= count)
    return next(fitting, 1)


def _holdings(name: str, totals: Sequence[Node], free: Sequence[Node]) -> str:
    counts = [int(node[name]) for node in totals if node.get(name)]
    if not counts:
        return f"it has no {name}"
    spare = sum(int(node.get(name, 0)) for node in free)
    nodes = "on one node" if len(counts) == 1 else f"on {len(counts)} nodes, at most {max(counts)} on one"
    return f"it has {sum(counts)} {name} {nodes}, of which {spare} free"
