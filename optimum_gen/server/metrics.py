"""What /metrics reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

if TYPE_CHECKING:
    from optimum_gen.generator import Generator

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self._counter("responses", "Responses, by route and status.", "route", "status")
        self.abandoned = self._counter("abandoned_requests", "Requests whose client left before they were finished.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens submitted to the engine.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.first_token = self._histogram("first_token_seconds", "From a request's arrival to a choice's first token.")
        self.per_token = self._histogram("per_token_seconds", "From one token of a choice to the next.")
        self.open_requests = self._gauge("open_requests", "Requests that were admitted and are not yet answered.")
        self.open_choices = self._gauge("open_choices", "Choices that the engine's thread holds.")

    def watch(self, generator: Generator) -> None:
        """These gauges read plain counts when they are scraped, so a step pays nothing for them."""
        scheduler = generator.engine.scheduler
        slots = scheduler.buckets.slots  # 1 for a model without a family, whatever the batch size
        self._gauge("batch_size", "Slots of the batch.").set(slots)
        self._gauge("queue_length", "Sequences that wait for a slot.").set_function(lambda: len(scheduler.waiting))
        self._gauge("batch_occupancy", "Share of the slots in use.").set_function(
            lambda: len(scheduler.running) / slots
        )
        self._gauge("graphs_compiled", "Graphs captured or compiled, warm-up included.").set_function(
            lambda: generator.graphs_built
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"optimum_gen_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"optimum_gen_{name}", meaning, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"optimum_gen_{name}", meaning, buckets=SECONDS, registry=self.registry)
