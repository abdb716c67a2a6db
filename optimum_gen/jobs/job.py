"""A batch job on rank 0: from records to prompts, and from completions to results."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Session
from optimum_gen.engine.state import RequestState
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.openai_lines import ApiCall
from optimum_gen.jobs.output import Output, Result, heading
from optimum_gen.params import SAMPLING_ONLY, SamplingParams
from optimum_gen.text.detokenizer import decode
from optimum_gen.text.tools import response_schema

logger = logging.getLogger(__name__)

CALL_ID_LENGTH = 9  # what Mistral's templates demand


class Planned(NamedTuple):
    """A record, ready to run. One that cannot has neither tokens nor a call, and an error in its result."""

    position: int
    result: Result  # what is known of it before generation
    tokens: list[int] | None = None
    params: SamplingParams | None = None
    chat: dict[str, Any] | None = None  # keywords of the reader's `chat`, if the answer is to be parsed
    columns: dict[str, Any] | None = None
    call: ApiCall | None = None


class Started(NamedTuple):
    position: int
    requests: list[RequestState]
    finish: Callable[[BaseException | None], Result]  # once all have finished, or with the cause of one's failure


def run_all(session: Session, work: Iterator[Started], ahead: int) -> Iterator[tuple[Started, BaseException | None]]:
    """Each as it ends, with its failure. One that the engine refuses fails alone."""
    owners: dict[RequestState, Started] = {}
    held: set[int] = set()  # positions
    while True:
        due: list[Started] = []  # those that may have ended
        for started in itertools.islice(work, ahead - len(held)):
            held.add(started.position)
            for request in started.requests:
                owners[request] = started
                try:
                    session.submit(request)
                except InputError as error:
                    request.fail(error)
            if not started.requests or any(request.finished for request in started.requests):
                due.append(started)
        if not held:
            return
        due += [owners[request] for request in session.step() if request.finished]
        for started in sorted(due, key=lambda each: each.position):
            failure = next((request.failure for request in started.requests if request.failure), None)
            if started.position in held and (failure or all(request.finished for request in started.requests)):
                held.remove(started.position)
                for request in started.requests:
                    del owners[request]
                    session.cancel(request)
                yield started, failure


@dataclass
class Outline:
    """What warm-up must know of a job. It grows with the number of different lengths, not of prompts."""

    batch_size: int
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)
    samplers: set[int] = field(default_factory=set)
    beam_candidates: set[int] = field(default_factory=set)
    beams: int = 1
    needs_model: bool = False

    def add(self, sequence: Sequence | None, vocab_size: int) -> None:
        """A request that only scores its prompt has no sequence."""
        self.needs_model = True
        if sequence is None:
            return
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

    processor: InputProcessor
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

    def start(self, planned: Planned, session: Session) -> Started:
        sequence = self.processor.sequence(planned.tokens or [], planned.params)
        return Started(planned.position, [sequence], lambda failure: self._result(planned, sequence, failure))

    def _plan(self, index: int, record: Record) -> Planned:
        params, result = self._params(index, record), heading(record)
        chat: dict[str, Any] | None = None
        if params.is_chat and (record.chat_options or params.constraint):
            chat = {"messages": record.messages or [{"role": "user", "content": record.prompt}], **record.chat_options}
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
        if record.messages is not None or (chat and record.chat_options):
            text = prepared.text if chat else self.processor.render_chat(record.messages or [])
            tokens = self.processor.encode(text, "The chat", add_special_tokens=False)
            if 0 < self.max_input_tokens < len(tokens):
                cause = f"The chat has {len(tokens)} tokens, more than --max_input_tokens, and chats are not truncated."
                return Planned(index, result | {"error": cause} | _carried(record.columns))
        else:
            tokens, is_cut = self.encode_text(record.prompt or "", f"Prompt {index + 1}")
            if is_cut:
                result["truncated_prompt"] = decode(self.processor.tokenizer, tokens, skip_special_tokens=True)
        try:
            sequence = self.processor.sequence(tokens, params)
        except InputError as error:
            if len(tokens) + (params.max_new_tokens or 1) <= self.processor.max_length:
                raise
            return Planned(index, result | {"error": str(error)} | _carried(record.columns))
        self.outline.add(sequence, self.processor.vocab_size)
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

    def _result(self, planned: Planned, sequence: Sequence, failure: BaseException | None) -> Result:
        if failure:
            return planned.result | {"error": str(failure)} | _carried(planned.columns)
        completion = sequence.completion()
        made: Result = {
            "text": completion.text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "logprobs": completion.logprobs,
            "top_logprobs": completion.top_logprobs,
            "prompt_tokens": len(sequence.prompt),
            "completion_tokens": len(completion.token_ids),
        }
        if planned.chat:
            made["message"] = message = self.processor.chat(**planned.chat).reply(completion).message
            for number, call in enumerate(message.get("tool_calls", ())):  # a random id would differ after resuming
                call["id"] = hashlib.sha256(f"{planned.position} {number}".encode()).hexdigest()[:CALL_ID_LENGTH]
        made = {name: value for name, value in made.items() if value is not None}
        return planned.result | made | _carried(planned.columns)


def _carried(columns: dict[str, Any] | None) -> Result:
    return {} if columns is None else {"columns": columns}
