"""A batch job on rank 0: from records to prompts, and from completions to results."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optimum_gen.engine.reader import RequestReader
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.output import Output, Result, heading
from optimum_gen.params import SAMPLING_ONLY, SamplingParams
from optimum_gen.text.detokenizer import decode

logger = logging.getLogger(__name__)


class Planned(NamedTuple):
    """A record, ready to run. One that cannot has no tokens, and an error in its result."""

    position: int
    result: Result  # what is known of it before generation
    tokens: list[int] | None = None
    params: SamplingParams | None = None


@dataclass
class Outline:
    """What warm-up must know of a job. It grows with the number of different lengths, not of prompts."""

    batch_size: int
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)
    samplers: set[int] = field(default_factory=set)
    beam_candidates: set[int] = field(default_factory=set)
    beams: int = 1

    def add(self, sequence: Sequence, vocab_size: int) -> None:
        own = Workload.of([sequence], vocab_size)
        for length in own.lengths:  # beyond one batch, more of a length reach no new shape
            self.lengths[length] = min(self.lengths[length] + 1, self.batch_size + 1)
        self.samplers.update(own.samplers)
        self.beam_candidates.update(own.beam_candidates)
        self.beams = max(self.beams, own.beams)

    def workload(self) -> Workload:
        """Warm-up also sizes the cache for the longest prompt, whose arrival would otherwise drop every graph."""
        return Workload(list(self.lengths.elements()), self.samplers, self.beam_candidates, self.beams)


@dataclass
class Planner:
    """Tokenizes and checks records. It needs no weights."""

    reader: RequestReader
    defaults: SamplingParams
    encode_text: Callable[[str, str], tuple[list[int], bool]]  # (text, label) to tokens, and whether they were cut
    max_input_tokens: int
    outline: Outline
    where: str  # such as "prompts.csv, line"

    def plan(self, records: Iterable[Record], output: Output) -> Iterator[Planned]:
        """Each record that has no result yet."""
        for index, record in enumerate(records):
            if index not in output:
                try:
                    yield self._plan(index, record)
                except InputError as error:
                    raise InputError(f"{self.where} {record.line}: {error}") from error

    def _plan(self, index: int, record: Record) -> Planned:
        params, result = self._params(index, record), heading(record)
        if record.messages is not None:
            tokens = self.reader.encode_chat(record.messages)
            if 0 < self.max_input_tokens < len(tokens):
                cause = f"The chat has {len(tokens)} tokens, more than --max_input_tokens, and chats are not truncated."
                return Planned(index, result | {"error": cause})
        else:
            tokens, is_cut = self.encode_text(record.prompt or "", f"Prompt {index + 1}")
            if is_cut:
                result["truncated_prompt"] = decode(self.reader.tokenizer, tokens, skip_special_tokens=True)
        try:
            sequence = self.reader.sequence(tokens, params)
        except InputError as error:
            if len(tokens) + (params.max_new_tokens or 1) <= self.reader.max_length:
                raise
            return Planned(index, result | {"error": str(error)})
        self.outline.add(sequence, self.reader.vocab_size)
        return Planned(index, result, tokens, params)

    def _params(self, index: int, record: Record) -> SamplingParams:
        # The seed follows the place in the file, so batching and resuming cannot change a draw.
        seed, is_chat = (self.defaults.seed or 0) + index, self.defaults.is_chat or record.messages is not None
        params = record.params(replace(self.defaults, seed=seed, is_chat=is_chat))
        if params.num_return_sequences > 1:
            raise InputError("A job gives one result for each prompt. Repeat it, and drop num_return_sequences.")
        if not params.do_sample and "do_sample" not in record.settings and record.settings.keys() & SAMPLING_ONLY:
            logger.warning("No effect here, for lack of do_sample: the sampling settings of some records.")
        return params


def finished_result(planned: Planned, sequence: Sequence) -> Result:
    if sequence.failure:
        return planned.result | {"error": str(sequence.failure)}
    completion = sequence.completion()
    result = planned.result | {
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
    }
    asked = {"logprobs": completion.logprobs, "top_logprobs": completion.top_logprobs}
    return result | {name: values for name, values in asked.items() if values is not None}
