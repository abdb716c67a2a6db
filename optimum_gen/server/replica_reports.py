"""What /health and /metrics say of each replica. Both read plain counts, which the engine's thread keeps."""

from collections.abc import Callable, Sequence
from typing import Any

from optimum_gen.replicas.state import ReplicaState

# A name that ends in _total is a counter.
REPLICA_SERIES: dict[str, tuple[str, Callable[[ReplicaState], float]]] = {
    "ready": ("1 while it takes requests.", lambda replica: replica.state == "ready"),
    "deaths_total": ("Times that its process has ended.", lambda replica: replica.epoch),
    "running": ("Sequences in its batch.", lambda replica: replica.stats.running),
    "waiting": ("Sequences that it was sent and has yet to admit.", lambda replica: replica.stats.waiting),
    "requests_total": ("Sequences that it was sent.", lambda replica: replica.requests),
    "cache_pages": ("Pages in its cache's pool.", lambda replica: replica.stats.pages),
    "cache_pages_held": ("Its pages that are neither free nor evictable.", lambda replica: replica.stats.pages_held),
    "graphs_compiled_total": ("Graphs that its process has built.", lambda replica: replica.stats.graphs_built),
}


def health(state: str, replicas: Sequence[ReplicaState]) -> dict[str, Any]:
    """The server is ready while any replica is."""
    if not replicas:
        return {"status": state}
    each = [{"replica": replica.index, "status": replica.state, "deaths": replica.epoch} for replica in replicas]
    is_down = state == "ready" and all(own["status"] != "ready" for own in each)
    return {"status": "restarting" if is_down else state, "replicas": each}
