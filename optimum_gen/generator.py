"""The front door: text in, text out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from optimum_gen.aio import Asynchronous
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError, require_integer
from optimum_gen.inputs.pooling import Truncate, able_to
from optimum_gen.inputs.processor import Params, as_list
from optimum_gen.options import Options
from optimum_gen.params import MAX_TOP_LOGPROBS, SamplingParams
from optimum_gen.progress import Progress
from optimum_gen.request import Output, Request, completions_of
from optimum_gen.results import Completion, Delta, Reply, Score
from optimum_gen.startup.build import build
from optimum_gen.startup.local import open_run
from optimum_gen.startup.state import Startup
from optimum_gen.text.answers import Parser
from optimum_gen.text.chat import Message
from optimum_gen.text.prompts import Prompt

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

BATCHES_HELD = 4


class Generator:
    """Generates text from one model, or embeds or reranks with it. Keywords carry the names of the command-line flags.

    `model` is a loaded transformers model. Its weights are copied, so later changes to it have no effect here.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        if isinstance(model, str | os.PathLike):
            raise InputError("Generator takes a loaded transformers model. For a name, use Generator.from_pretrained.")
        startup = open_run(Options.from_keywords(options), model, tokenizer)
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
        startup = open_run(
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
        """Load the weights, for a caller that checked its prompts first and may know its `longest` sequence."""
        generator = cls.__new__(cls)
        generator._start(startup, longest)
        return generator

    def _start(self, startup: Startup, longest: int | None = None) -> None:
        self.options, self.device, self.group = startup.options, startup.device, startup.group
        self.tokenizer, self.processor = startup.source.tokenizer, startup.processor
        with Progress("Loading the model"):
            self.session = build(startup, longest)
        self.engine = self.session.engine
        self.model = self.engine.model
        self.max_rows = startup.max_rows
        self._deployment = startup.deployment  # its replicas end when nothing holds it

    @property
    def graphs_built(self) -> int:
        """How many steps have been captured or compiled."""
        return self.session.stats().graphs_built

    @property
    def past_key_values(self) -> list[list[Tensor]] | None:
        """The engine's cache, while it has one. A tensor assigned into a pair is used from the next step on."""
        return None if self.is_asleep else self.engine.past_key_values

    @past_key_values.setter
    def past_key_values(self, pairs: abc.Sequence[abc.Sequence[Tensor]]) -> None:
        if self.past_key_values is None:
            raise InputError("The engine holds no cache now. It keeps one between calls with reuse_cache=True.")
        self.past_key_values[:] = [list(pair) for pair in pairs]

    def generate(self, prompts: abc.Iterable[Prompt], params: Params = None) -> list[Completion]:
        """Continue any number of prompts, with one `SamplingParams` for all or one each. Results come in order."""
        with self.session.refusing_together():
            requests = self.processor.requests(prompts, params)
        return self.complete(requests)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> abc.Generator[str, None, None]:
        """Pieces of text that join to what `generate` gives. No piece holds part of an end string that is cut."""
        with self.session.refusing_together():
            request = self.processor.single(prompt, params, streams=True)

        def pieces() -> abc.Generator[str, None, None]:
            with contextlib.closing(self._outputs(request)) as outputs:
                for output in outputs:
                    if output.text:
                        yield output.text
            output.unwrap()

        return pieces()

    def chat(self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any) -> Reply:
        """The assistant's next turn. The keywords are OpenAI's and vLLM's: `tools`, `response_format` and so on."""
        with self.session.refusing_together():
            chat, request = self.processor.single_chat(messages, params, False, keywords)
        return chat.reply(*self.complete([request]))

    def stream_chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any
    ) -> abc.Generator[Delta, None, None]:
        """Parts that join to what `chat` gives. The last one has the `finish_reason`."""
        with self.session.refusing_together():
            chat, request = self.processor.single_chat(messages, params, True, keywords)

        def deltas(parser: Parser) -> abc.Generator[Delta, None, None]:
            with contextlib.closing(self._outputs(request)) as outputs:
                for output in outputs:
                    if output.text and (delta := parser.feed(output.text)):
                        yield delta
            yield chat.last_delta(parser, *output.unwrap())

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
        groups = self.processor.score_requests(pairs, top_logprobs, adapter)
        scores: dict[int, Score] = {}
        for (_, indices), output in zip(groups, self._last_outputs([request for request, _ in groups]), strict=True):
            scores.update(zip(indices, output.unwrap(), strict=True))
        return [scores[index] for index in range(len(scores))]

    def embed(
        self,
        texts: abc.Iterable[Prompt],
        *,
        truncate: Truncate = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> list[list[float]]:
        """One vector for each text. `prompt_name` chooses one of the checkpoint's prompts to put before each.

        A text that is too long is refused, unless `truncate` is True or a number of tokens.
        """
        return self._pooled(able_to("embed", self.processor).embed_requests(texts, truncate, dimensions, prompt_name))

    def rerank(self, query: str, documents: abc.Iterable[str], *, truncate: Truncate = False) -> list[float]:
        """One score for each document, in their order. The higher it is, the better the document suits the query."""
        processor = able_to("rerank", self.processor)
        documents = [documents] if isinstance(documents, str) else as_list(documents, "documents")
        requests = processor.pair_requests([(query, document) for document in documents], truncate)
        return [score for [score] in self._pooled(requests)]

    def classify(self, texts: abc.Iterable[Prompt], *, truncate: Truncate = False) -> list[list[float]]:
        """For each text, a classifier's score of each label."""
        return self._pooled(able_to("classify", self.processor).embed_requests(texts, truncate))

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
            with self.session.refusing_together():
                requests = self.processor.requests(prompts, params)
            self.warm_up_for(requests, scoring=scoring, progress=progress)
        elif (length := self.options.max_length) is not None:
            images = self.processor.vision.any_images(length) if self.processor.vision else None
            workload = Workload.anything(length, self.options.batch_size, self.processor.vocab_size, scoring, images)
            self.session.warm_up(workload, progress)
        else:
            raise InputError("warm_up needs prompts, or a Generator with max_length.")

    def warm_up_for(self, requests: abc.Collection[Request], *, scoring: bool = False, progress: bool = False) -> None:
        if requests:
            workload = Workload.of(requests, self.processor.vocabulary, self.processor.vocab_size, scoring)
            self.session.warm_up(workload, progress)

    def update_weights(self, named_tensors: abc.Mapping[str, Tensor] | abc.Iterable[tuple[str, Tensor]]) -> None:
        """Give some or all weights new values, by transformers' names. Every graph is kept.

        The tensors are whole, and are copied. On several ranks, every rank passes the same ones. Unfinished requests
        first run to their end on the old weights, and the prefix cache is cleared. A refused update changes nothing.

        A tied weight may come under either name, or under both with equal values. An encoder's query, key and value
        must come together. Ranks compare the names that they were given, but not the values.
        """
        self.session.update_weights(named_tensors)

    def sleep(self) -> None:
        """Let unfinished requests end, and free the KV cache's memory until `wake`. Updates still work."""
        self.session.sleep()

    def wake(self) -> None:
        """Take back the memory that `sleep` has freed, and capture again any graph that had to go with it."""
        self.session.wake()

    @property
    def is_asleep(self) -> bool:
        return self.session.is_asleep

    def save_measurements(self) -> None:
        """Write what an FP8 measuring run has seen so far. Every rank calls it. In other runs it does nothing."""
        self.session.save_measurements()

    def as_finished(self, work: abc.Iterable[tuple[T, list[Request]]]) -> abc.Iterator[tuple[T, list[Output]]]:
        """Run any amount of work, holding a few batches at a time. Each item is a key and one or more requests.

        A key comes back with the last output of each of its requests, even if they failed.
        """
        places: dict[int, tuple[_Item[T], int]] = {}  # by an unfinished request's index: its item, and where in that
        indices = itertools.count()

        def requests() -> abc.Iterator[Request]:
            for key, own in work:
                item = _Item(key, len(own), {})
                for position, request in enumerate(own):
                    places[next(indices)] = item, position
                    yield request

        with contextlib.closing(self.session.run(requests(), BATCHES_HELD * self.max_rows)) as steps:
            for index, output in itertools.chain.from_iterable(steps):
                if output.is_last:
                    item, position = places.pop(index)
                    item.outputs[position] = output
                    if len(item.outputs) == item.size:
                        yield item.key, [item.outputs[position] for position in range(item.size)]

    def complete(self, requests: list[Request]) -> list[Completion]:
        """The completions of requests that generate, in order."""
        return completions_of(requests, self._last_outputs(requests))

    def steps(self, requests: list[Request]) -> abc.Generator[list[tuple[int, Output]], None, None]:
        """Each step's outputs, as `Session.run` gives them. A refusal is raised, before any work is done."""
        with contextlib.closing(self.session.run(requests)) as steps:
            for outputs in steps:
                for _, output in outputs:
                    if output.is_refusal:
                        output.unwrap()
                yield outputs

    def _outputs(self, request: Request) -> abc.Generator[Output, None, None]:
        with contextlib.closing(self.steps([request])) as steps:
            for _, output in itertools.chain.from_iterable(steps):
                yield output

    def _pooled(self, requests: list[Request]) -> list[list[float]]:
        return [output.unwrap()[0] for output in self._last_outputs(requests)]

    def _last_outputs(self, requests: list[Request]) -> list[Output]:
        last = dict(itertools.chain.from_iterable(self.steps(requests)))
        return [last[index] for index in range(len(requests))]


@dataclass
class _Item(Generic[T]):
    """One key of `as_finished`, and the last outputs that have come for it."""

    key: T
    size: int
    outputs: dict[int, Output]
