"""The choices of an answer: which engine requests each one takes, and how their outputs are put together."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.request import Output, Request, ScoreTask
from optimum_gen.results import Score
from optimum_gen.server.caller import Caller

if TYPE_CHECKING:
    from torch import Tensor

LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it
NOTHING_GENERATED = Output(id=-1, finish_reason="length", result=[])


@dataclass(frozen=True)
class Choice:
    """What a client asks of one choice. It is within the server's limits."""

    prompt: list[int]
    params: SamplingParams | None  # None generates nothing
    streams: bool = False
    prompt_alternatives: int | None = None  # how many to list for each token of the prompt; None leaves it unscored
    all_probs: bool = False
    adapter: str | None = None  # that scores the prompt
    priority: int = 0

    def requests(self, processor: InputProcessor) -> list[Request]:
        """Its engine requests, with the grammar compiled: to score the prompt, to continue it, both or neither."""
        requests = []
        if self.prompt_alternatives is not None and len(self.prompt) > 1:
            pair = self.prompt[:1], self.prompt[1:]
            [(scoring, _)] = processor.score_requests([pair], self.prompt_alternatives, self.adapter)
            requests.append(scoring)
        if self.params is not None:
            requests.append(processor.request(self.prompt, self.params, streams=self.streams))
        return requests


class ScoredToken(NamedTuple):
    """A token, its log-probability, and those of the likeliest tokens at its position."""

    token: int
    logprob: float
    alternatives: dict[int, float]


class ChoiceOutput(NamedTuple):
    """The engine's output for one choice. A choice that does not stream has only one, which is whole."""

    choice: int
    output: Output
    prompt_score: Score | None = None  # with the first output, from the prompt's second token on
    all_probs: Tensor | None = None  # with the last output, [tokens - 1, vocabulary]

    @property
    def size(self) -> int:
        """Roughly how many tokens and numbers it takes to write this out."""
        size = 1 + len(self.output.token_ids) + sum(map(len, self.output.top_logprobs))
        size += sum(len(pooled) for pooled in self.output.result or () if isinstance(pooled, list))
        if (score := self.prompt_score) is not None:
            size += len(score.token_logprobs) + sum(map(len, score.top_logprobs or ()))
        return size if self.all_probs is None else size + self.all_probs.numel()

    def scored_tokens(self) -> list[ScoredToken]:
        """The new tokens."""
        output = self.output
        alternatives = output.top_logprobs or [{} for _ in output.token_ids]
        return [ScoredToken(*each) for each in zip(output.token_ids, output.logprobs, alternatives, strict=True)]

    def scored_prompt(self, prompt: list[int], max_alternatives: int | None) -> list[ScoredToken]:
        """The prompt's tokens from the second on."""
        score = self.prompt_score or Score(0.0, True, [])
        tables = score.top_logprobs or [{} for _ in prompt[1:]]
        alternatives = [dict(itertools.islice(table.items(), max_alternatives)) for table in tables]
        return [ScoredToken(*each) for each in zip(prompt[1:], score.token_logprobs, alternatives, strict=True)]


class Collector:
    """The engine requests of all choices of one answer. It turns their outputs into those of the choices."""

    def __init__(
        self,
        choices: list[Choice],
        processor: InputProcessor,
        reports_cached_tokens: bool,
        caller: Caller | None = None,
    ) -> None:
        """A batch file has no `caller`, and its requests run in the file's order."""
        self.choices = choices
        self.requests: list[Request] = []
        self._reports_cached_tokens = reports_cached_tokens
        self.owners: list[int] = []  # each request's choice
        self._held: dict[int, list[Output]] = {}  # by choice: generated outputs that wait for the prompt's score
        self._scores: dict[int, Score] = {}  # by choice, until they go out
        for index, choice in enumerate(choices):
            for request in choice.requests(processor):
                self.requests.append(replace(request, ticket=caller.ticket(choice.priority)) if caller else request)
                self.owners.append(index)
                if isinstance(request.task, ScoreTask):
                    self._held[index] = [] if choice.params else [NOTHING_GENERATED]

    def without_engine(self) -> list[ChoiceOutput]:
        """The outputs of the choices that have no request."""
        busy = set(self.owners)
        return [ChoiceOutput(index, NOTHING_GENERATED) for index in range(len(self.choices)) if index not in busy]

    def cached_tokens(self, request_index: int, output: Output) -> int:
        """The count that clients and /metrics may see.

        Requests without a salt share one cache, so their count would confirm a guess at another client's prompt.
        """
        return output.cached_tokens if self._reports_cached_tokens or self.requests[request_index].cache_salt else 0

    def add(self, request_index: int, output: Output) -> list[ChoiceOutput]:
        """What can be written now that one request has given this output, which is no error."""
        index, request = self.owners[request_index], self.requests[request_index]
        if isinstance(request.task, ScoreTask):
            [self._scores[index]] = output.unwrap()
            ready = self._held.pop(index)
        elif request.streams or output.is_last:
            output = output if request.streams else output.whole()
            ready = [output._replace(cached_tokens=self.cached_tokens(request_index, output))]
            if index in self._held:
                self._held[index] += ready
                return []
        else:
            return []
        return [ChoiceOutput(index, each, self._scores.pop(index, None)) for each in ready]


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN fails the test too
