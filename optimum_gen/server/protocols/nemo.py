"""`PUT /generate`, with the keys of NeMo's text-generation server, and its defaults where the checkpoint has none."""

from __future__ import annotations

import itertools
import logging
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from optimum_gen.params import SamplingParams
from optimum_gen.sampling import faults
from optimum_gen.server.bodies import Body, EndStrings, parse
from optimum_gen.server.choices import Choice, ChoiceOutput, finite
from optimum_gen.server.errors import ApiError
from optimum_gen.server.request_parser import RequestParser, require_few_logprobs, seeded
from optimum_gen.server.responder import Responder, Route
from optimum_gen.text.stopping import EOS_ALIAS

logger = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 64
DEFAULT_TOP_P = 0.9


class GenerateBody(Body):
    """The body of `/generate`."""

    sentences: list[Any] = Field(min_length=1)
    tokens_to_generate: int | None = Field(default=None, ge=1)
    min_tokens_to_generate: int | None = Field(default=None, ge=0)
    temperature: float | None = Field(default=None, gt=0, le=100)
    top_k: int | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1)
    greedy: bool = False
    add_BOS: bool = False
    all_probs: bool = False
    compute_logprob: bool = False
    end_strings: EndStrings = Field(default=[EOS_ALIAS])
    random_seed: int | None = Field(default=None, ge=0)
    neighbors: int = Field(default=0, ge=0)  # read by retrieval models alone, in NeMo too


class NemoResponder(Responder):
    """Writes each sentence with its continuation, as rows of one length. It never streams."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(GenerateBody, data)
        self._body = body.trimmed()
        if "task_ids" in body.other_keys:
            raise ApiError("task_ids is not supported: this server has no prompt tables.", "task_ids")
        if body.other_keys:
            logger.warning("Ignoring unknown keys of /generate, as NeMo does: %.200r", list(body.other_keys)[:20])
        parser.require_few(len(body.sentences), "sentences")
        self._spelling = parser.spelling
        self._vocab_size = parser.processor.vocab_size
        eos = parser.tokenizer.eos_token_id
        self._filler: int = min(parser.processor.vocabulary.eos_ids, default=0) if eos is None else eos
        choices = [self._choice(parser, self._prompt(parser, index)) for index in range(len(body.sentences))]
        self.choices = seeded(choices, body.random_seed)
        self.max_numbers = require_few_logprobs(self.choices, "compute_logprob")
        if body.all_probs:
            self.max_numbers += self._require_small_distributions(parser.settings.max_all_probs)

    def answer(self, outputs: list[ChoiceOutput]) -> bytes:
        """The response, with rows filled by EOS, as in NeMo. The filler's log-probabilities are 0."""
        rows = [[*choice.prompt, *each.output.token_ids] for choice, each in zip(self.choices, outputs, strict=True)]
        length = max(map(len, rows))
        rows = [_filled(row, length, self._filler) for row in rows]
        words = {token: self._spelling.bytes_of(token).decode(errors="replace") for token in set().union(*rows)}
        widths = {token: 0 if token in self._spelling.special_ids else len(word) for token, word in words.items()}
        answer: dict[str, Any] = {
            "sentences": [
                prompt + each.output.text for prompt, each in zip(self._body.sentences, outputs, strict=True)
            ],
            "tokens": [[words[token] for token in row] for row in rows],
            "token_ids": rows,
            "offsets": [[0, *itertools.accumulate(widths[token] for token in row[:-1])] for row in rows],
            "logprob": None,
        }
        if self._body.compute_logprob:
            answer["logprob"] = [_filled(_logprobs(each), length - 1, 0.0) for each in outputs]
        if self._body.all_probs:
            zeros = [0.0] * self._vocab_size
            tables = [each.all_probs for each in outputs if each.all_probs is not None]
            if any(table.isnan().any() for table in tables):  # the engine checks only sampled and scored tokens
                raise ApiError(str(faults.explain(faults.NOT_FINITE)), status=500, code="generation_failed")
            answer["full_logprob"] = [_filled(list(table), length - 1, zeros) for table in tables]
        # Distributions become Python numbers one at a time, without digits that float32 never had.
        return to_json(answer, fallback=lambda values: values.double().round(decimals=7).tolist())

    def _prompt(self, parser: RequestParser, index: int) -> list[int]:
        sentence, label = self._body.sentences[index], f"sentences[{index}]"
        if not isinstance(sentence, str):
            raise ApiError(f"{label} must be a string.", "sentences")
        if self._body.add_BOS and not sentence:
            return [parser.document_start]
        tokens = parser.encode(sentence, "sentences", label, add_special_tokens=False)
        return [parser.document_start, *tokens] if self._body.add_BOS and tokens[0] != parser.document_start else tokens

    def _choice(self, parser: RequestParser, prompt: list[int]) -> Choice:
        body = self._body
        if body.tokens_to_generate is not None:
            parser.require_room(prompt, body.tokens_to_generate, "tokens_to_generate")
        budget = parser.budget(prompt, "sentences", body.tokens_to_generate, DEFAULT_NEW_TOKENS)
        if "" in body.end_strings:
            budget = 1  # every string ends with the empty string
        defaults, least = parser.processor.defaults, body.min_tokens_to_generate
        samples = not body.greedy and defaults.choose("temperature", body.temperature, 1.0) != 0
        params = SamplingParams(
            max_new_tokens=budget,
            min_new_tokens=None if least is None else min(least, budget),
            do_sample=samples,
            temperature=body.temperature,
            top_k=defaults.choose("top_k", body.top_k, 0) if samples else 0,
            top_p=defaults.choose("top_p", body.top_p, DEFAULT_TOP_P) or 1.0,
            repetition_penalty=body.repetition_penalty,
            end_strings=[end for end in body.end_strings if end],
            include_end_string=True,
            logprobs=body.compute_logprob,
            known_tokens_only=True,
        )
        return Choice(prompt, params, prompt_alternatives=0 if body.compute_logprob else None, all_probs=body.all_probs)

    def _require_small_distributions(self, limit: int) -> int:
        longest = max(
            len(choice.prompt) + (choice.params.max_new_tokens or 0) for choice in self.choices if choice.params
        )
        count = len(self.choices) * (longest - 1) * self._vocab_size
        if count > limit:
            shape = f"{len(self.choices)} x {longest - 1} x {self._vocab_size}"
            raise ApiError(f"all_probs could take {shape} = {count} numbers, but the limit is {limit}.", "all_probs")
        return count


def _logprobs(choice_output: ChoiceOutput) -> list[float]:
    of_prompt = choice_output.prompt_score.token_logprobs if choice_output.prompt_score else []
    return [finite(logprob) for logprob in (*of_prompt, *choice_output.output.logprobs)]


def _filled(values: list[Any], length: int, filler: Any) -> list[Any]:
    return values + [filler] * (length - len(values))


ROUTE = Route("PUT", "/generate", NemoResponder)
