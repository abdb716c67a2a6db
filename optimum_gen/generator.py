"""The front door: text in, text out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import abc
from typing import TYPE_CHECKING, Any, TypeVar

from optimum_gen.aio import Asynchronous
from optimum_gen.engine.calls import Params, chat_sequence, completions, raise_failure, single
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Session
from optimum_gen.engine.state import RequestState
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError, require_integer
from optimum_gen.loading.startup import Startup
from optimum_gen.options import Options
from optimum_gen.params import MAX_TOP_LOGPROBS, SamplingParams
from optimum_gen.results import Completion, Delta, Reply, Score
from optimum_gen.text.answers import Parser
from optimum_gen.text.chat import Message
from optimum_gen.text.prompts import Prompt

if TYPE_CHECKING:
    from torch import Tensor

R = TypeVar("R", bound=RequestState)
T = TypeVar("T")

BATCHES_HELD = 4


class Generator:
    """Generates text from one model. Keywords carry the names of the command-line flags.

    `model` is a loaded transformers model. Its weights are copied, so later changes to it have no effect here.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        if isinstance(model, str | os.PathLike):
            raise InputError("Generator takes a loaded transformers model. For a name, use Generator.from_pretrained.")
        startup = Startup(Options.from_keywords(options), model, tokenizer)
        self._start(startup)
        startup.source.release_weights()

    @classmethod
    def from_pretrained(
        cls,
        model_name_or_path: str | os.PathLike[str],
        *,
        model_revision: str = "main",
        token: str | None = None,
        trust_remote_code: bool = False,
        trust_remote_code_tokenizer: bool = False,
        tokenizer: Any = None,
        subfolder: str = "",
        **options: Any,
    ) -> Generator:
        """Load a model from the Hub or a folder. Under a launcher, each rank loads its own slices.

        `tokenizer` is a name, a folder or a loaded tokenizer, to use in place of the model's own.
        """
        startup = Startup(
            Options.from_keywords(options),
            os.fspath(model_name_or_path),
            tokenizer,
            subfolder=subfolder,
            model_revision=model_revision,
            token=token,
            trust_remote_code=trust_remote_code,
            trust_remote_code_tokenizer=trust_remote_code_tokenizer,
        )
        return cls.from_startup(startup)

    @classmethod
    def from_startup(cls, startup: Startup, longest: int | None = None) -> Generator:
        """Load the weights, for a caller that checked its prompts first and may know its `longest` text."""
        generator = cls.__new__(cls)
        generator._start(startup, longest)
        return generator

    def _start(self, startup: Startup, longest: int | None = None) -> None:
        from optimum_gen.planning.fit import warn_if_too_large

        self.options, self.device, self.group = startup.options, startup.device, startup.group
        self.tokenizer, self.processor = startup.source.tokenizer, startup.processor
        warn_if_too_large(startup, longest)
        self.engine = startup.load_engine()
        self.model = self.engine.model
        self.session = Session(self.engine, self.group, self.processor.vocabulary, startup.save_measurements)

    @property
    def graphs_built(self) -> int:
        """How many steps have been captured or compiled."""
        return self.session.stats().graphs_built

    @property
    def past_key_values(self) -> list[list[Tensor]] | None:
        """The engine's cache, while it has one. A tensor assigned into a pair is used from the next step on."""
        return self.engine.past_key_values

    @past_key_values.setter
    def past_key_values(self, pairs: abc.Sequence[abc.Sequence[Tensor]]) -> None:
        if self.past_key_values is None:
            raise InputError("The engine holds no cache now. It keeps one between calls with reuse_cache=True.")
        self.past_key_values[:] = [list(pair) for pair in pairs]

    def generate(self, prompts: abc.Iterable[Prompt], params: Params = None) -> list[Completion]:
        """Continue any number of prompts, with one `SamplingParams` for all or one each. Results come in order."""
        return self._finish(self.processor.sequences(prompts, params))

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> abc.Generator[str, None, None]:
        """Pieces of text that join to what `generate` gives. No piece holds part of an end string that is cut."""
        return self.pieces(single(self.processor, prompt, params, streams=True))

    def chat(self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any) -> Reply:
        """The assistant's next turn. The keywords are OpenAI's and vLLM's: `tools`, `response_format` and so on."""
        chat, sequence = chat_sequence(self.processor, messages, params, False, keywords)
        return chat.reply(*self._finish([sequence]))

    def stream_chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any
    ) -> abc.Generator[Delta, None, None]:
        """Parts that join to what `chat` gives. The last one has the `finish_reason`."""
        chat, sequence = chat_sequence(self.processor, messages, params, True, keywords)

        def deltas(parser: Parser) -> abc.Generator[Delta, None, None]:
            with contextlib.closing(self.pieces(sequence)) as pieces:
                yield from filter(None, map(parser.feed, pieces))
            yield chat.last_delta(parser, sequence.completion())

        return deltas(chat.parser())

    @functools.cached_property
    def aio(self) -> Asynchronous:
        """`generate`, `stream`, `chat` and `stream_chat` for asyncio. Concurrent callers share the batch."""
        return Asynchronous(self.processor, self.session)

    def score(
        self, pairs: abc.Iterable[tuple[Prompt, Prompt]], top_logprobs: int = 0, adapter: str | None = None
    ) -> list[Score]:
        """How likely each continuation is after its context. A context that pairs share is computed once."""
        require_integer("top_logprobs", top_logprobs, 0, MAX_TOP_LOGPROBS)
        groups = self.processor.scorings(pairs, top_logprobs, adapter)
        for _ in self.run([scoring for scoring, _ in groups]):
            pass
        scores = {
            index: score for scoring, indices in groups for index, score in zip(indices, scoring.scores(), strict=True)
        }
        return [scores[index] for index in range(len(scores))]

    def warm_up(
        self,
        prompts: abc.Iterable[Prompt] | None = None,
        params: Params = None,
        *,
        scoring: bool = False,
        progress: bool = False,
    ) -> None:
        """Build the graphs that this job can reach or, without one, that any prompt within `max_length` can."""
        if prompts is not None:
            self.warm_up_for(self.processor.sequences(prompts, params), scoring=scoring, progress=progress)
        elif (length := self.options.max_length) is not None:
            workload = Workload.anything(length, self.options.batch_size, self.processor.vocab_size, scoring)
            self.session.warm_up(workload, progress)
        else:
            raise InputError("warm_up needs prompts, or a Generator with max_length.")

    def warm_up_for(
        self, sequences: abc.Collection[Sequence], *, scoring: bool = False, progress: bool = False
    ) -> None:
        if sequences:
            self.session.warm_up(Workload.of(sequences, self.processor.vocab_size, scoring), progress)

    def save_measurements(self) -> None:
        """Write what an FP8 measuring run has seen so far. Every rank calls it. In other runs it does nothing."""
        self.session.save_measurements()

    def run(self, requests: abc.Sequence[RequestState]) -> abc.Generator[list[RequestState], None, None]:
        """Step the engine until `requests` are done, yielding each step's news. Leaving early cancels the rest."""
        yield from self.session.run(requests)
        raise_failure(requests)

    def _finish(self, sequences: list[Sequence]) -> list[Completion]:
        for _ in self.session.run(sequences):
            pass
        return completions(sequences)

    def as_finished(self, keyed: abc.Iterable[tuple[R, T]]) -> abc.Iterator[tuple[R, T]]:
        """Run any number of requests, holding a few batches at a time. Each comes back with its key, even if failed."""
        held: dict[R, T] = {}

        def take() -> abc.Iterator[R]:
            for request, key in keyed:
                held[request] = key
                yield request

        with contextlib.closing(self.session.run(take(), BATCHES_HELD * self.options.batch_size)) as steps:
            for _ in steps:
                yield from [(request, held.pop(request)) for request in list(held) if request.finished]

    def pieces(self, sequence: Sequence) -> abc.Generator[str, None, None]:
        """Run a streaming sequence, and yield its text."""
        with contextlib.closing(self.run([sequence])) as steps:
            for _ in itertools.chain(steps, [None]):  # once more, since another caller's steps may have finished it
                with self.session.lock:
                    piece = sequence.take_text()
                if piece:
                    yield piece
