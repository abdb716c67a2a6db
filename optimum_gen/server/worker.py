"""The one thread that drives the engine. Every rank runs it on rank 0's orders, so all make the same calls."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from optimum_gen.engine.request import Request, Scoring
from optimum_gen.engine.sequence import Sequence
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.tasks import LOWEST_LOGPROB, Cancel, Order, Submit, Task, Update

if TYPE_CHECKING:
    from torch import Tensor

    from optimum_gen.generator import Generator

HEARTBEAT_SECONDS = 2.0  # an idle rank 0 sends an empty message this often, which fails if a rank has died


class _Choice:
    """A task in the engine: a sequence, a scoring of its prompt, or both side by side."""

    def __init__(self, generator: Generator, order: Submit, index: int) -> None:
        self.generator, self.job, self.index = generator, order.job, index
        self.task: Task = order.tasks[index]
        self.sequence: Sequence | None = None
        self.scoring: Scoring | None = None
        prompt, alternatives = self.task.prompt, self.task.prompt_alternatives
        if self.task.params is not None:
            self.sequence = generator.reader.sequence(prompt, self.task.params, streams=self.task.streams)
        if alternatives is not None and len(prompt) > 1:
            [(self.scoring, _)] = generator.reader.scorings([(prompt[:1], prompt[1:])], alternatives)
        self.requests: list[Request] = [each for each in (self.scoring, self.sequence) if each is not None]
        self._reported = self._timed = 0
        self._timed_at = order.arrived

    def time_new_tokens(self, metrics: Metrics, now: float) -> None:
        """A device that is read every few steps delivers several tokens at once, which share the wait."""
        new = len(self.sequence.token_ids) - self._timed if self.sequence else 0
        if not new:
            return
        metrics.generated_tokens.inc(new)
        if self._timed:
            for _ in range(new):
                metrics.per_token.observe((now - self._timed_at) / new)
        else:
            metrics.first_token.observe(now - self._timed_at)
        self._timed, self._timed_at = self._timed + new, now

    def take_update(self) -> Update | None:
        sequence, scoring = self.sequence, self.scoring
        if failure := next((request.failure for request in self.requests if request.failure), None):
            return Update(self.job, self.index, "", [], [], [], None, failure=failure)
        if scoring is not None and not scoring.finished:
            return None  # the prompt's scores go first
        if sequence is not None and not (sequence.finished or self.task.streams):
            return None
        score, self.scoring = scoring.scores()[0] if scoring else None, None
        if sequence is None:
            return Update(self.job, self.index, "", [], [], [], "length", score)
        new, self._reported = slice(self._reported, None), len(sequence.token_ids)
        wants_all = self.task.all_probs and sequence.finished
        return Update(
            job=self.job,
            choice=self.index,
            text=sequence.take_text(),
            token_ids=sequence.token_ids[new],
            logprobs=sequence.logprobs[new],
            top_logprobs=sequence.top_logprobs[new],
            finish_reason=sequence.finish_reason,
            prompt_score=score,
            all_probs=_all_probs(self.generator, sequence.prompt + sequence.token_ids[:-1]) if wants_all else None,
        )


def _all_probs(generator: Generator, tokens: list[int]) -> Tensor:
    """The engine keeps only the likeliest tokens, so whole distributions take a pass of their own."""
    import torch

    with torch.no_grad():
        logits = generator.model(torch.tensor([tokens], device=generator.device.torch_device)).logits
    return logits.cpu()[0].float().log_softmax(-1).clamp(min=LOWEST_LOGPROB)


class Worker:
    """Only rank 0 reads `orders`. `deliver` gets a step's updates in one call, and must not block."""

    def __init__(
        self,
        generator: Generator,
        orders: queue.SimpleQueue[Order],
        deliver: Callable[[list[Update]], object],
        metrics: Metrics,
    ) -> None:
        self._generator, self._orders, self._deliver, self._metrics = generator, orders, deliver, metrics
        self._jobs: dict[int, dict[int, _Choice]] = {}  # the unfinished choices, by job and index
        self._owners: dict[Request, _Choice] = {}
        self._stopping = False
        metrics.watch(generator)

    def run(self) -> None:
        """Serve until told to stop. An error of the engine or of a rank ends it."""
        group, engine = self._generator.group, self._generator.engine
        while self._jobs or not self._stopping:
            for order in group.share(self._collect_orders() if group.rank == 0 else []):
                self._obey(order)
            if self._jobs:
                self._report(dict.fromkeys(self._owners[request] for request in engine.step()))

    def _collect_orders(self) -> list[Order]:
        orders = []
        if not self._jobs:
            with contextlib.suppress(queue.Empty):
                orders.append(self._orders.get(timeout=HEARTBEAT_SECONDS))
        return orders + [self._orders.get() for _ in range(self._orders.qsize())]

    def _obey(self, order: Order) -> None:
        if isinstance(order, Submit):
            self._submit(order)
        elif isinstance(order, Cancel):
            for choice in list(self._jobs.get(order.job, {}).values()):
                self._forget(choice)
        else:
            self._stopping = True

    def _submit(self, order: Submit) -> None:
        choices = [_Choice(self._generator, order, index) for index in range(len(order.tasks))]
        self._jobs[order.job] = dict(enumerate(choices))
        self._metrics.open_choices.inc(len(choices))
        self._metrics.prompt_tokens.inc(sum(len(task.prompt) for task in order.tasks))
        for choice in choices:
            for request in choice.requests:
                self._owners[request] = choice
                self._generator.engine.submit(request)
        self._report(choice for choice in choices if not choice.requests)  # a bare echo needs no model

    def _report(self, choices: Iterable[_Choice]) -> None:
        now, updates = time.monotonic(), []
        for choice in choices:
            choice.time_new_tokens(self._metrics, now)
            if update := choice.take_update():
                updates.append(update)
                if update.finish_reason or update.failure:
                    self._forget(choice)
        if updates:
            self._deliver(updates)

    def _forget(self, choice: _Choice) -> None:
        for request in choice.requests:
            self._generator.engine.cancel(request)
            del self._owners[request]
        del self._jobs[choice.job][choice.index]
        if not self._jobs[choice.job]:
            del self._jobs[choice.job]
        self._metrics.open_choices.dec()
