"""What /metrics reports."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.session import Session
from optimum_gen.replicas.state import ReplicaState
from optimum_gen.server.replica_reports import GAUGES

PREFIX = "optimum_gen"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    """The server's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace=PREFIX, registry=self.registry)
        histogram = partial(Histogram, namespace=PREFIX, registry=self.registry, buckets=SECONDS)
        self._gauge = partial(Gauge, namespace=PREFIX, registry=self.registry)
        self.responses = counter("responses", "Responses, by route and status.", ["route", "status"])
        self.abandoned = counter("abandoned_requests", "Requests whose client left before they were finished.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens submitted to the engine.")
        self.cached_prompt_tokens = counter("cached_prompt_tokens", "The sum of the cached_tokens that were reported.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token = histogram("first_token_seconds", "From a request's arrival to a choice's first token.")
        self.per_token = histogram("per_token_seconds", "From one token of a choice to the next.")
        self.open_requests = self._gauge("open_requests", "Requests that were admitted and are not yet answered.")

    def watch(self, loop: EngineLoop) -> None:
        """Add the engine's gauges. They read plain counts when they are scraped, so a step pays nothing for them."""
        stats = loop.session.stats
        rows = stats().rows
        self._gauge("open_choices", "Requests that the engine's thread holds.").set_function(lambda: loop.num_open)
        self._gauge("batch_size", "Rows of the batch.").set(rows)
        self._gauge("queue_length", "Sequences that wait for a row.").set_function(lambda: stats().waiting)
        self._gauge("batch_occupancy", "Share of the rows in use.").set_function(lambda: stats().running / rows)
        self._gauge("cache_pages", "Pages in the cache's pool.").set_function(lambda: stats().pages)
        self._gauge("cache_pages_held", "Pages neither free nor evictable.").set_function(lambda: stats().pages_held)
        self._gauge("set_aside", "Sequences that gave up their pages, ever.").set_function(lambda: stats().preempted)
        self._gauge("drafted_tokens", "Tokens that were drafted, ever.").set_function(lambda: stats().drafted)
        self._gauge("accepted_tokens", "Drafted tokens that were kept, ever.").set_function(lambda: stats().accepted)
        self._gauge("draft_acceptance", "The share of them that was kept.").set_function(
            lambda: stats().acceptance_rate
        )
        self._gauge("graphs_compiled", "Graphs built, warm-up included.").set_function(lambda: stats().graphs_built)

    def watch_replicas(self, replicas: list[ReplicaState]) -> None:
        for name, (meaning, read) in GAUGES.items():
            gauge = self._gauge(f"replica_{name}", meaning, ["replica"])
            for replica in replicas:
                gauge.labels(replica.index).set_function(partial(read, replica))

    def speak_vllm(self, session: Session, model: str, page_size: int | None) -> None:
        """The gauges that vLLM's routers and autoscalers read. Those see one endpoint, so these cover all replicas."""
        stats = session.stats

        def gauge(name: str, meaning: str, **labels: object) -> Gauge:
            return Gauge(f"vllm:{name}", meaning, list(labels), registry=self.registry).labels(**labels)

        def usage() -> float:
            now = stats()
            return now.pages_held / max(now.pages, 1) if page_size else now.running / now.rows

        gauge("num_requests_running", "Sequences in a batch.", model_name=model).set_function(lambda: stats().running)
        gauge("num_requests_waiting", "Sequences that wait.", model_name=model).set_function(lambda: stats().waiting)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):  # the second is its older name
            gauge(name, "Share of the cache in use, from 0 to 1.", model_name=model).set_function(usage)
