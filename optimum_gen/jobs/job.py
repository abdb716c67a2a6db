"""A batch job on rank 0: from records to tasks, and from completions to results."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from optimum_gen.errors import GenerationError, InputError
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.output import Output, Result, heading
from optimum_gen.jobs.running import Outline, Task
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.prompts import PromptReader

logger = logging.getLogger(__name__)

SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p")


class Place(NamedTuple):
    """Where a result goes, and what is known of it before generation."""

    position: int
    result: Result


@dataclasses.dataclass
class Planner:
    """Tokenizes and checks records. It needs no weights."""

    reader: PromptReader
    defaults: SamplingParams
    encode_text: Callable[[str, str], tuple[list[int], bool]]  # (text, label) to tokens, and whether they were cut
    max_input_tokens: int
    outline: Outline
    where: str  # such as "prompts.csv, line"

    def plan(self, records: Iterable[Record], output: Output) -> Iterator[Task[Place] | Place]:
        """A task for each record that has no result yet or, for one that is too long, its finished result."""
        for index, record in enumerate(records):
            if index not in output:
                try:
                    yield self._plan(index, record)
                except InputError as error:
                    raise InputError(f"{self.where} {record.line}: {error}") from error

    def _plan(self, index: int, record: Record) -> Task[Place] | Place:
        params, result = self._params(index, record), heading(record)
        if record.messages is not None:
            tokens = self.reader.encode_chat(record.messages)
            if 0 < self.max_input_tokens < len(tokens):
                cause = f"The chat has {len(tokens)} tokens, more than --max_input_tokens, and chats are not truncated."
                return Place(index, result | {"error": cause})
        else:
            tokens, is_cut = self.encode_text(record.prompt or "", f"Prompt {index + 1}")
            if is_cut:
                result["truncated_prompt"] = decode(self.reader.tokenizer, tokens, skip_special_tokens=True)
        try:
            sequence = self.reader.sequence(tokens, params)
        except InputError as error:
            if len(tokens) + (params.max_new_tokens or 1) <= self.reader.max_length:
                raise
            return Place(index, result | {"error": str(error)})
        self.outline.add(sequence, self.reader.vocab_size)
        return Task(Place(index, result), tokens, params)

    def _params(self, index: int, record: Record) -> SamplingParams:
        # The seed follows the place in the file, so batching and resuming cannot change a draw.
        seed, is_chat = (self.defaults.seed or 0) + index, self.defaults.is_chat or record.messages is not None
        params = record.params(dataclasses.replace(self.defaults, seed=seed, is_chat=is_chat))
        if params.num_return_sequences > 1:
            raise InputError("A job gives one result for each prompt. Repeat it, and drop num_return_sequences.")
        if not params.do_sample and "do_sample" not in record.settings and record.settings.keys() & SAMPLING_ONLY:
            logger.warning("No effect here, for lack of do_sample: the sampling settings of some records.")
        return params


def finished_result(place: Place, completion: Completion | GenerationError) -> Result:
    if isinstance(completion, GenerationError):
        return place.result | {"error": str(completion)}
    result = place.result | {
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
    }
    asked = {"logprobs": completion.logprobs, "top_logprobs": completion.top_logprobs}
    return result | {name: values for name, values in asked.items() if values is not None}
