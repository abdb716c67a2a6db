"""What /health and /metrics say of each replica. Both read plain counts, which the engine's thread keeps."""

from collections.abc import Callable, Sequence
from typing import Any

from optimum_gen.replicas.lives import Life

GAUGES: dict[str, tuple[str, Callable[[Life], float]]] = {
    "ready": ("1 while it takes requests.", lambda life: life.state == "ready"),
    "deaths": ("Times that its process has ended.", lambda life: life.epoch),
    "running": ("Sequences in its batch.", lambda life: life.stats.running),
    "waiting": ("Sequences that it was sent and has yet to admit.", lambda life: life.stats.waiting),
    "requests": ("Sequences that it was sent, ever.", lambda life: life.requests),
    "cache_pages": ("Pages in its cache's pool.", lambda life: life.stats.pages),
    "cache_pages_held": ("Its pages that are neither free nor evictable.", lambda life: life.stats.pages_held),
    "graphs_compiled": ("Graphs that its process has built.", lambda life: life.stats.graphs_built),
}


def health(state: str, lives: Sequence[Life]) -> dict[str, Any]:
    """The server is ready while any replica is."""
    if not lives:
        return {"status": state}
    each = [{"replica": life.index, "status": life.state, "deaths": life.epoch} for life in lives]
    is_down = state == "ready" and all(own["status"] != "ready" for own in each)
    return {"status": "restarting" if is_down else state, "replicas": each}
