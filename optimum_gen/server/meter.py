"""Counts and times the tokens of one HTTP request, for /metrics and for its line in the log."""

import time
from dataclasses import dataclass

from optimum_gen.request import Output
from optimum_gen.server.choices import Collector
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.request_record import RequestRecord


@dataclass
class _Progress:
    """How far one choice has got. The times are by `time.monotonic`."""

    open_requests: int = 0  # it has two in the engine if it both scores its prompt and generates
    tokens: int = 0
    started: float | None = None
    first_token: float | None = None
    last_token: float = 0.0
    is_cut: bool = False  # by its budget


class Meter:
    """Only the engine's thread calls it, but for `end_early`."""

    def __init__(self, collector: Collector, metrics: Metrics, record: RequestRecord) -> None:
        self._collector = collector
        self._metrics = metrics
        self._record = record
        self._progress = [_Progress() for _ in collector.choices]
        for choice in collector.owners:
            self._progress[choice].open_requests += 1

    def accept(self) -> None:
        """The engine has taken all of the requests."""
        tokens = sum(len(choice.prompt) for choice in self._collector.choices)
        self._record.choices, self._record.prompt_tokens = len(self._progress), tokens
        self._metrics.prompt_tokens.inc(tokens)
        self._metrics.vllm.prompt_tokens.inc(tokens)

    def add(self, request_index: int, output: Output) -> None:
        """Take one output of one of the requests, which is no error."""
        now = time.monotonic()
        choice = self._collector.owners[request_index]
        progress = self._progress[choice]
        if progress.started is None:
            progress.started = max(now - output.running_seconds, self._record.arrived)
            waited = progress.started - self._record.arrived
            if self._record.queue_seconds is None or waited < self._record.queue_seconds:
                self._record.queue_seconds = waited
        if output.token_ids:
            if progress.first_token is None:
                self._metrics.cached_prompt_tokens.inc(self._collector.cached_tokens(request_index, output))
            self._add_tokens(progress, len(output.token_ids), now)
        if output.is_last:
            progress.is_cut |= output.finish_reason == "length"
            progress.open_requests -= 1
            if not progress.open_requests:
                self._finish(progress, len(self._collector.choices[choice].prompt), now)

    def end_early(self, reason: str) -> None:
        """Count the choices that will never finish, under vLLM's `reason` for that."""
        if self._record.choices:
            self._metrics.vllm.finished[reason].inc(sum(each.open_requests > 0 for each in self._progress))

    def _add_tokens(self, progress: _Progress, count: int, now: float) -> None:
        """Tokens that come in one output share the wait for it."""
        self._record.generated_tokens += count
        waited = now - self._record.arrived
        if self._record.first_token_seconds is None:
            self._record.first_token_seconds = waited
        for series in (self._metrics, self._metrics.vllm):
            series.generated_tokens.inc(count)
            if progress.first_token is None:
                series.first_token.observe(waited)
            else:
                for _ in range(count):
                    series.per_token.observe((now - progress.last_token) / count)
        if progress.first_token is None:
            progress.first_token = now
        progress.tokens += count
        progress.last_token = now

    def _finish(self, progress: _Progress, prompt_length: int, now: float) -> None:
        assert progress.started is not None
        vllm = self._metrics.vllm
        vllm.finished["length" if progress.is_cut else "stop"].inc()
        vllm.prompt_length.observe(prompt_length)
        vllm.generated_length.observe(progress.tokens)
        first_token = now if progress.first_token is None else progress.first_token
        vllm.latency.observe(now - self._record.arrived)
        vllm.queue_time.observe(progress.started - self._record.arrived)
        vllm.prefill_time.observe(first_token - progress.started)
        vllm.decode_time.observe(now - first_token)
        vllm.inference_time.observe(now - progress.started)
        if progress.tokens > 1:
            vllm.mean_per_token.observe((progress.last_token - first_token) / (progress.tokens - 1))
        if not any(each.open_requests for each in self._progress):
            vllm.longest_choice.observe(max(each.tokens for each in self._progress))
