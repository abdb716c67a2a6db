"""What /metrics reports: our own series, and those that vLLM's dashboards, routers and autoscalers read."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.interface import Stats
from optimum_gen.replicas.state import ReplicaState
from optimum_gen.server.replica_reports import REPLICA_SERIES

PREFIX = "optimum_gen"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
REQUEST_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
FINISH_REASONS = ("stop", "length", "abort", "error")

# These are read when they are scraped, so a step pays nothing for them. A name that ends in _total is a counter.
ENGINE_SERIES: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "batch_size": ("Rows of the batch.", lambda now: now.rows),
    "queue_length": ("Sequences that wait for a row.", lambda now: now.waiting),
    "batch_occupancy": ("Share of the rows in use.", lambda now: now.running / max(now.rows, 1)),
    "cache_pages": ("Pages in the KV cache's pool.", lambda now: now.pages),
    "cache_pages_held": ("Pages that are neither free nor evictable.", lambda now: now.pages_held),
    "preemptions_total": ("Times that a sequence was preempted.", lambda now: now.preempted),
    "drafted_tokens_total": ("Tokens that were drafted.", lambda now: now.drafted),
    "accepted_tokens_total": ("Drafted tokens that were kept.", lambda now: now.accepted),
    "draft_acceptance": ("Share of the drafted tokens that was kept.", lambda now: now.acceptance_rate),
    "graphs_compiled_total": ("Graphs built, warm-up included.", lambda now: now.graphs_built),
}
VLLM_NAMES = {
    "num_requests_waiting": "queue_length",
    "num_preemptions_total": "preemptions_total",
    "spec_decode_num_draft_tokens_total": "drafted_tokens_total",
    "spec_decode_num_accepted_tokens_total": "accepted_tokens_total",
}


class Metrics:
    """The server's Prometheus metrics, in a registry of their own."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace=PREFIX, registry=self.registry)
        histogram = partial(Histogram, namespace=PREFIX, registry=self.registry, buckets=SECONDS)
        gauge = partial(Gauge, namespace=PREFIX, registry=self.registry)
        self.responses = counter("responses", "Responses, by route and status.", ["route", "status"])
        self.abandoned = counter("abandoned_requests", "Requests whose client left before they were finished.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens submitted to the engine.")
        self.cached_prompt_tokens = counter("cached_prompt_tokens", "The sum of the cached_tokens that were reported.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token = histogram("first_token_seconds", "From a request's arrival to a choice's first token.")
        self.per_token = histogram("per_token_seconds", "From one token of a choice to the next.")
        self.open_requests = gauge("open_requests", "Requests that were admitted and are not yet answered.")
        self.vllm = VllmMetrics(self.registry, model_name)

    def watch(self, loop: EngineLoop, is_paged: bool = True, replicas: Sequence[ReplicaState] = ()) -> None:
        """Add the engine's series, once there is an engine."""
        self.registry.register(_EngineCollector(loop, self.vllm.model_name, is_paged, replicas))


class VllmMetrics:
    """vLLM's counters and histograms. As there, a request is one sequence, and the label is the first served name."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self.model_name = model_name

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = REQUEST_SECONDS) -> Histogram:
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model_name)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens submitted to the engine.")
        self.generated_tokens = counter("generation_tokens", "Tokens generated.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self.per_token = histogram("inter_token_latency_seconds", "From one token to the next.", SECONDS)
        self.mean_per_token = histogram(
            "request_time_per_output_token_seconds", "A sequence's mean time from one token to the next.", SECONDS
        )
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to a sequence's end.")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to a sequence's first step.")
        self.prefill_time = histogram("request_prefill_time_seconds", "From its first step to its first token.")
        self.decode_time = histogram("request_decode_time_seconds", "From its first token to its last.")
        self.inference_time = histogram("request_inference_time_seconds", "From its first step to its end.")
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a sequence's prompt.", TOKENS)
        self.generated_length = histogram("request_generation_tokens", "Tokens generated for a sequence.", TOKENS)
        self.longest_choice = histogram(
            "request_max_num_generation_tokens", "Tokens generated for an HTTP request's longest choice.", TOKENS
        )
        labels = ["model_name", "finished_reason"]
        finished = Counter(
            "vllm:request_success", "Sequences that have ended, by the cause.", labels, registry=registry
        )
        self.finished = {reason: finished.labels(model_name, reason) for reason in FINISH_REASONS}


class _EngineCollector:
    """Reads the engine's counts at each scrape. All but the `replica_` series cover the replicas together."""

    def __init__(self, loop: EngineLoop, model_name: str, is_paged: bool, replicas: Sequence[ReplicaState]) -> None:
        self._loop = loop
        self._model_name = model_name
        self._is_paged = is_paged
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        now = self._loop.session.stats()
        own = {name: (meaning, read(now)) for name, (meaning, read) in ENGINE_SERIES.items()}
        own["open_choices"] = ("Requests that the engine's thread holds.", self._loop.num_open)
        for name, (meaning, value) in own.items():
            yield _family(f"{PREFIX}_{name}", meaning, [], [([], value)])

        usage = now.pages_held / max(now.pages, 1) if self._is_paged else own["batch_occupancy"][1]
        vllm = {name: own[ours] for name, ours in VLLM_NAMES.items()}
        vllm["num_requests_running"] = ("Sequences in a batch.", now.running)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):  # the second is its older name
            vllm[name] = ("Share of the KV cache in use, from 0 to 1.", usage)
        for name, (meaning, value) in vllm.items():
            yield _family(f"vllm:{name}", meaning, ["model_name"], [([self._model_name], value)])

        if self._replicas:
            for name, (meaning, read) in REPLICA_SERIES.items():
                samples = [([str(replica.index)], read(replica)) for replica in self._replicas]
                yield _family(f"{PREFIX}_replica_{name}", meaning, ["replica"], samples)


def _family(name: str, meaning: str, labels: list[str], samples: list[tuple[list[str], float]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, meaning, labels=labels)
    for label_values, value in samples:
        family.add_metric(label_values, value)
    return family
