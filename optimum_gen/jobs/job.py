"""A batch job on rank 0: from records to prompts, and from completions to results."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optimum_gen.engine.shapes import open_ended_length
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.openai_lines import ApiCall
from optimum_gen.jobs.output import Result, ResultWriter, heading
from optimum_gen.params import SAMPLING_ONLY, SamplingParams
from optimum_gen.request import Generate, ImageLoad, Output, PoolTask, Request
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.tools import response_schema

logger = logging.getLogger(__name__)

CALL_ID_LENGTH = 9  # what Mistral's templates demand


class Planned(NamedTuple):
    """A record, ready to run. One that cannot has an error in its result."""

    position: int
    result: Result  # what is known of it before generation
    tokens: list[int] | None = None
    params: SamplingParams | None = None
    chat: dict[str, Any] | None = None  # keywords of the reader's `chat`, if the answer is to be parsed
    columns: dict[str, Any] | None = None
    call: ApiCall | None = None
    request: Request | None = None  # of a text to embed


class Started(NamedTuple):
    """A record whose turn has come."""

    position: int
    requests: list[Request]
    finish: Callable[[list[Output]], Result]  # from each request's last output


@dataclass
class Outline:
    """What warm-up must know of a job. It grows with the number of different lengths, not of prompts."""

    batch_size: int
    has_slots: bool = False
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)
    samplers: set[int] = field(default_factory=set)
    beam_candidates: set[int] = field(default_factory=set)
    beams: int = 1
    needs_model: bool = False
    images: ImageLoad | None = None

    def add(self, request: Request, processor: InputProcessor) -> None:
        self.needs_model = True
        if isinstance(request.task, PoolTask):
            self.lengths[request.max_length, 0] = 1
        if not isinstance(request.task, Generate):
            return
        own = Workload.of([request], processor.vocabulary, processor.vocab_size)
        [(prompt, budget)] = own.lengths
        if self.has_slots and request.params.is_open_ended:
            # Only its first slot, since a whole context for each row may not fit, and few chats would use it.
            budget = min(budget, open_ended_length(prompt) - prompt)
        # Beyond one batch, more of a length reach no new shape.
        self.lengths[prompt, budget] = min(self.lengths[prompt, budget] + 1, self.batch_size + 1)
        self.samplers.update(own.samplers)
        self.beam_candidates.update(own.beam_candidates)
        self.beams = max(self.beams, own.beams)
        if own.images is not None:
            known = self.images.encoder_sizes if self.images else []
            self.images = own.images._replace(encoder_sizes=sorted({*known, *own.images.encoder_sizes}))

    def workload(self) -> Workload:
        """Warm-up also sizes the cache for the longest prompt, whose arrival would otherwise drop every graph."""
        return Workload(
            list(self.lengths.elements()), self.samplers, self.beam_candidates, self.beams, images=self.images
        )


class RecordPlanner(ABC):
    """Plans records one by one, and says where a bad one stands."""

    where: str

    def plan(self, records: Iterable[Record], output: ResultWriter) -> Iterator[Planned]:
        """Each record that has no result yet."""
        for index, record in enumerate(records):
            if index not in output:
                try:
                    yield self._plan(index, record)
                except InputError as error:
                    raise InputError(f"{self.where} {record.line}: {error}") from error

    @abstractmethod
    def _plan(self, index: int, record: Record) -> Planned: ...


@dataclass
class Planner(RecordPlanner):
    """Tokenizes and checks records. It needs no weights."""

    processor: InputProcessor
    defaults: SamplingParams
    encode_text: Callable[[str, str], tuple[list[int], bool]]  # (text, label) to tokens, and whether they were cut
    max_input_tokens: int
    outline: Outline
    where: str  # such as "prompts.csv, line"

    def start(self, planned: Planned) -> Started:
        request = self.processor.request(planned.tokens or [], planned.params)
        return Started(planned.position, [request], lambda outputs: self._result(planned, *outputs))

    def _plan(self, index: int, record: Record) -> Planned:
        params, result = self._params(index, record), heading(record)
        chat: dict[str, Any] | None = None
        messages = record.messages or [{"role": "user", "content": record.prompt}]
        if params.is_chat and (record.chat_options or params.constraint or self.processor.frames_answers):
            chat = {"messages": messages, **record.chat_options}
            chat["is_constrained"] = bool(params.constraint)
        elif unfit := sorted(record.chat_options.keys() - {"response_format"}):
            raise InputError(f"its {unfit[0]} needs messages, or --use_chat_template")
        elif (schema := response_schema(record.chat_options.get("response_format"))) is not None:
            if params.constraint:
                raise InputError(f"it has both response_format and {params.constraint}. Give one of them")
            params = replace(params, json_schema=schema)
        if chat:
            prepared = self.processor.chat(**chat)
            params = prepared.params(params)
        elif params.is_chat:
            params = self.processor.behind_reasoning(messages, params)
        if record.messages is not None or (chat and record.chat_options):
            text = prepared.text if chat else self.processor.render_chat(record.messages or [])
            tokens = self.processor.encode(text, "The chat", add_special_tokens=False)
            if 0 < self.max_input_tokens < len(tokens):
                cause = f"The chat has {len(tokens)} tokens, more than --max_input_tokens, and chats are not truncated."
                return Planned(index, result | {"error": cause} | carried(record.columns))
        else:
            tokens, is_cut = self.encode_text(record.prompt or "", f"Prompt {index + 1}")
            if is_cut:
                result["truncated_prompt"] = decode(self.processor.tokenizer, tokens, skip_special_tokens=True)
        try:
            request = self.processor.request(tokens, params)
        except InputError as error:
            if len(tokens) + (params.max_new_tokens or 1) <= self.processor.max_length:
                raise
            return Planned(index, result | {"error": str(error)} | carried(record.columns))
        self.outline.add(request, self.processor)
        return Planned(index, result, tokens, params, chat, record.columns)

    def _params(self, index: int, record: Record) -> SamplingParams:
        # The seed follows the place in the file, so batching and resuming cannot change a draw.
        seed, is_chat = (self.defaults.seed or 0) + index, self.defaults.is_chat or record.messages is not None
        params = record.params(self.defaults.updated(seed=seed, is_chat=is_chat))
        if params.num_return_sequences > 1:
            raise InputError("A job gives one result for each prompt. Repeat it, and drop num_return_sequences.")
        if not params.do_sample and "do_sample" not in record.settings and record.settings.keys() & SAMPLING_ONLY:
            logger.warning("No effect here, for lack of do_sample: the sampling settings of some records.")
        return params

    def _result(self, planned: Planned, last: Output) -> Result:
        if last.error:
            return planned.result | {"error": str(last.error)} | carried(planned.columns)
        completion = last.unwrap()[0]
        made: Result = {
            "text": completion.text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "logprobs": completion.logprobs,
            "top_logprobs": completion.top_logprobs,
            "prompt_tokens": len(completion.prompt_token_ids),
            "completion_tokens": len(completion.token_ids),
        }
        if planned.chat:
            made["message"] = message = self.processor.chat(**planned.chat).reply(completion).message
            for number, call in enumerate(message.get("tool_calls", ())):  # a random id would differ after resuming
                call["id"] = hashlib.sha256(f"{planned.position} {number}".encode()).hexdigest()[:CALL_ID_LENGTH]
        made = {name: value for name, value in made.items() if value is not None}
        return planned.result | made | carried(planned.columns)


def carried(columns: dict[str, Any] | None) -> Result:
    return {} if columns is None else {"columns": columns}
