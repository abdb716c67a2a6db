"""What passes between the HTTP side and the engine's thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from optimum_gen.engine.session import Session
from optimum_gen.engine.state import RequestState, Scoring
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.results import FinishReason, Score
from optimum_gen.server.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


@dataclass(frozen=True)
class Task:
    """One choice of an answer. It is within the server's limits."""

    prompt: list[int]
    params: SamplingParams | None  # None generates nothing
    streams: bool = False
    prompt_alternatives: int | None = None  # how many to list for each token of the prompt; None leaves it unscored
    all_probs: bool = False
    adapter: str | None = None  # that scores the prompt


class Update(NamedTuple):
    """What a task has produced since its last update. A task that does not stream has only one."""

    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason | None
    prompt_score: Score | None = None  # in the first update, from the prompt's second token on
    all_probs: Tensor | None = None  # in the last update, [tokens - 1, vocabulary]
    cached_tokens: int = 0  # of the prompt

    @property
    def size(self) -> int:
        """Roughly how many tokens and numbers it takes to write this out."""
        score, size = self.prompt_score, 1 + len(self.token_ids) + sum(map(len, self.top_logprobs))
        if score is not None:
            size += len(score.token_logprobs) + sum(map(len, score.top_logprobs or ()))
        return size if self.all_probs is None else size + self.all_probs.numel()


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN fails the test too


class Choice:
    """A task in the engine: a sequence, a scoring of its prompt, or both side by side. Making one checks it."""

    def __init__(
        self, processor: InputProcessor, task: Task, index: int, arrived: float, report_cached_tokens: bool = False
    ) -> None:
        self._report_cached_tokens = report_cached_tokens
        self.task, self._index, self._timed_at = task, index, arrived  # by time.monotonic
        self._reported = self._timed = 0
        self.sequence = processor.sequence(task.prompt, task.params, streams=task.streams) if task.params else None
        self._scoring: Scoring | None = None
        if task.prompt_alternatives is not None and len(task.prompt) > 1:
            pair = task.prompt[:1], task.prompt[1:]
            [(self._scoring, _)] = processor.scorings([pair], task.prompt_alternatives, task.adapter)
        self.requests: list[RequestState] = [each for each in (self._scoring, self.sequence) if each is not None]

    @property
    def cached_tokens(self) -> int:
        """The count that clients and /metrics may see.

        Requests without a salt share one cache, so their count would confirm a guess at another client's prompt.
        """
        if self.sequence is None or not (self.sequence.salt or self._report_cached_tokens):
            return 0
        return self.sequence.cached_tokens

    def time_new_tokens(self, metrics: Metrics, now: float) -> None:
        """A device that is read every few steps delivers several tokens at once, which share the wait."""
        new = len(self.sequence.token_ids) - self._timed if self.sequence else 0
        if not self.sequence or not new:
            return
        metrics.generated_tokens.inc(new)
        if self._timed:
            for _ in range(new):
                metrics.per_token.observe((now - self._timed_at) / new)
        else:
            metrics.first_token.observe(now - self._timed_at)
            metrics.cached_prompt_tokens.inc(self.cached_tokens)
        self._timed, self._timed_at = self._timed + new, now

    def take_update(self, session: Session) -> Update | None:
        sequence, scoring = self.sequence, self._scoring
        if scoring is not None and not scoring.finished:
            return None  # the prompt's scores go first
        if sequence is not None and not (sequence.finished or self.task.streams):
            return None
        score, self._scoring = scoring.scores()[0] if scoring else None, None
        if sequence is None:
            return Update(self._index, "", [], [], [], "length", score)
        new, self._reported = slice(self._reported, None), len(sequence.token_ids)
        tokens = sequence.token_ids[new], sequence.logprobs[new], sequence.top_logprobs[new]
        table = None
        if self.task.all_probs and sequence.finished:
            table = session.logits(sequence.prompt + sequence.token_ids[:-1]).log_softmax(-1).clamp(min=LOWEST_LOGPROB)
        return Update(
            self._index, sequence.take_text(), *tokens, sequence.finish_reason, score, table, self.cached_tokens
        )
