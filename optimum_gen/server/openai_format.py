"""The JSON that OpenAI's protocols have in common: the envelope around the choices, and log-probabilities."""

from __future__ import annotations

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from optimum_gen.server.choices import ChoiceOutput, finite
from optimum_gen.server.generation import Generation
from optimum_gen.server.responder import Json, Responder, event
from optimum_gen.server.sampling_body import SamplingBody
from optimum_gen.text.spelling import Spelling


class OpenAiResponder(Responder):
    """Writes a list of choices with an id and the usage, whole or as a stream of chunks."""

    def __init__(self, generation: Generation, body: SamplingBody, id_prefix: str, kind: str) -> None:
        self.choices = generation.choices
        self.max_numbers = generation.max_numbers
        self._usage = generation.usage
        self._spelling = generation.spelling
        self._streams_usage = body.stream_options.include_usage
        self._repeats_usage = body.stream_options.continuous_usage_stats
        self._returns_token_ids = body.return_token_ids
        self._head = {
            "id": id_prefix + uuid.uuid4().hex,
            "object": kind,
            "created": int(time.time()),
            "model": generation.model,
        }

    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        return to_json(self._whole(outputs))

    def events(self, outputs: list[ChoiceOutput]) -> bytes:
        return b"".join(map(event, self._chunks(outputs)))

    def last_events(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._streams_usage:
            return done
        return event(self._head | {"choices": [], "usage": self._usage_json()}) + done

    @abstractmethod
    def _write_choices(self, choice_output: ChoiceOutput) -> Iterator[Json]:
        """One entry of `choices` for a whole answer. In a stream, one for each chunk, and maybe none."""

    def _whole(self, outputs: list[ChoiceOutput]) -> Json:
        choices = [choice for each in outputs for choice in self._write_choices(each)]
        return self._head | {"choices": choices, "usage": self._usage_json()}

    def _chunks(self, outputs: list[ChoiceOutput]) -> list[Json]:
        return [self._chunk(choice) for each in outputs for choice in self._write_choices(each)]

    def _chunk(self, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._streams_usage:
            chunk["usage"] = self._usage_json() if self._repeats_usage else None
        return chunk

    def _choice_json(
        self, choice_output: ChoiceOutput, logprobs: Json | None, finish_reason: str | None, **content: Any
    ) -> Json:
        choice: Json = {"index": choice_output.choice, **content}
        if self._returns_token_ids:
            choice["token_ids"] = choice_output.output.token_ids
        return choice | {"logprobs": logprobs, "finish_reason": finish_reason}

    def _prompt_logprobs(self, choice_output: ChoiceOutput, max_alternatives: int | None) -> list[Json | None]:
        """The prompt's scores in vLLM's shape. A token's rank is known only if it is among the alternatives."""
        prompt = self.choices[choice_output.choice].prompt
        entries: list[Json | None] = [None]  # nothing predicts the first token
        for token, logprob, alternatives in choice_output.scored_prompt(prompt, max_alternatives):
            ranks = {each: rank for rank, each in enumerate(alternatives, 1)}
            entry: Json = {}
            for each, value in ({token: logprob} | alternatives).items():
                name = self._spelling.name(each)
                entry[str(each)] = {"logprob": finite(value), "rank": ranks.get(each), "decoded_token": name}
            entries.append(entry)
        return entries

    def _usage_json(self) -> Json:
        return {
            "prompt_tokens": self._usage.prompt_tokens,
            "completion_tokens": self._usage.completion_tokens,
            "total_tokens": self._usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": self._usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._usage.reasoning_tokens},
        }


def logprob_entries(choice_output: ChoiceOutput, spelling: Spelling) -> list[Json]:
    """The new tokens of a reply, each with its log-probability and its alternatives."""

    def describe(token: int, logprob: float) -> Json:
        return {"token": spelling.name(token), "logprob": finite(logprob), "bytes": list(spelling.bytes_of(token))}

    return [
        describe(token, logprob) | {"top_logprobs": [describe(*each) for each in alternatives.items()]}
        for token, logprob, alternatives in choice_output.scored_tokens()
    ]
