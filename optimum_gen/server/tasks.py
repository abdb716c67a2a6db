"""What passes between the HTTP side and the engine's thread. Orders also travel to the other ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from optimum_gen.params import SamplingParams
from optimum_gen.results import FinishReason, Score

if TYPE_CHECKING:
    from torch import Tensor

LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


@dataclass(frozen=True)
class Task:
    """One choice of an answer. It has been checked, and its seed is set, so every rank makes the same of it."""

    prompt: list[int]
    params: SamplingParams | None  # None generates nothing
    streams: bool = False
    prompt_alternatives: int | None = None  # how many to list for each token of the prompt; None leaves it unscored
    all_probs: bool = False


class Submit(NamedTuple):
    job: int
    tasks: list[Task]
    arrived: float  # by time.monotonic


class Cancel(NamedTuple):
    job: int


class Stop:
    """Finish what has been submitted, then return."""


Order = Submit | Cancel | Stop


class Update(NamedTuple):
    """What a task has produced since its last update. A task that does not stream has only one."""

    job: int
    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason | None
    prompt_score: Score | None = None  # in the first update, from the prompt's second token on
    all_probs: Tensor | None = None  # in the last update, [tokens - 1, vocabulary]
    failure: BaseException | None = None  # why the task has no right answer. No update follows

    @property
    def size(self) -> int:
        """Roughly how many tokens and numbers it takes to write this out."""
        score, size = self.prompt_score, 1 + len(self.token_ids) + sum(map(len, self.top_logprobs))
        if score is not None:
            size += len(score.token_logprobs) + sum(map(len, score.top_logprobs or ()))
        return size if self.all_probs is None else size + self.all_probs.numel()


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN fails the test too
