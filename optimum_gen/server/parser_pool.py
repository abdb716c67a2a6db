"""The threads that parse requests and write large answers, so that the event loop never does slow work."""

import asyncio
import contextlib
from collections.abc import Callable

from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.sampling.trials import TENANT, run_abandonable
from optimum_gen.server.caller import Caller
from optimum_gen.server.choices import ChoiceOutput, Collector
from optimum_gen.server.fair_threads import FairThreads
from optimum_gen.server.protocols.tokenizing import tokenizer_info
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Responder, Route
from optimum_gen.server.response_store import ClientResponses, LargeReferenceError, ResponseStore
from optimum_gen.server.settings import GRAMMAR_THREADS, MAX_STORED_BYTES, SMALL_BODY, Settings
from optimum_gen.text.spelling import Spelling

SMALL_ANSWER = 2048  # by ChoiceOutput.size


class ParserPool:
    """A thread for small bodies, one for large ones, and threads for grammars. Slow work holds up no quick work.

    The API keys take turns at each.
    """

    def __init__(self, processor: InputProcessor, settings: Settings) -> None:
        spelling = Spelling(processor.tokenizer, processor.vocabulary.special_tokens)
        self._small_thread = FairThreads(1, "small-bodies")
        self._small_parser = RequestParser(processor, spelling, settings)
        self._large_thread = FairThreads(1, "large-bodies")
        self._large_parser = RequestParser(processor, spelling, settings)
        if "generate" in processor.abilities:
            processor.grammars.prepare()  # it holds the interpreter for a while, which would pause every stream
        self._grammar_threads = FairThreads(GRAMMAR_THREADS, "grammars")
        key_names = list(settings.keys) or [""]
        self._responses = {name: ResponseStore(max_bytes=MAX_STORED_BYTES // len(key_names)) for name in key_names}
        self._reads_images = processor.vision is not None
        self.models = self._small_parser.models
        self.max_length = processor.max_length
        self.tokenizer_info = tokenizer_info(processor)

    async def parse(self, route: Route, body: bytes, caller: Caller) -> tuple[Responder, Collector]:
        """Check and tokenize a body, and make its engine requests."""
        store = self._responses[caller.key_name]
        # A few bytes can name an image that takes long to fetch or to decode.
        may_have_images = self._reads_images and b"image" in body
        if len(body) <= SMALL_BODY and not may_have_images:
            stored = ClientResponses(store, caller.sent_key, max_read=SMALL_BODY - len(body))
            parser = self._small_parser.for_client(stored)
            with contextlib.suppress(LargeReferenceError):  # a body is as large as the conversation that it names
                return await self._parse_on(self._small_thread, parser, route, body, caller)
        parser = self._large_parser.for_client(ClientResponses(store, caller.sent_key))
        return await self._parse_on(self._large_thread, parser, route, body, caller)

    async def _parse_on(
        self, thread: FairThreads, parser: RequestParser, route: Route, body: bytes, caller: Caller
    ) -> tuple[Responder, Collector]:
        executor = thread.executor_for(caller.key_name)
        responder = await asyncio.get_running_loop().run_in_executor(executor, route.parse, parser, body)
        if responder.constrained_by:
            executor = self._grammar_threads.executor_for(caller.key_name)
            TENANT.set(caller.key_name)
        collector = await run_abandonable(executor, parser.collector, responder, caller)
        return responder, collector

    async def write(
        self, writer: Callable[[list[ChoiceOutput]], bytes], outputs: list[ChoiceOutput], key_name: str
    ) -> bytes:
        """Call `writer`, on a thread if it has much to write."""
        if sum(each.size for each in outputs) <= SMALL_ANSWER:
            return writer(outputs)
        return await asyncio.get_running_loop().run_in_executor(
            self._large_thread.executor_for(key_name), writer, outputs
        )

    def close(self) -> None:
        for thread in (self._small_thread, self._large_thread, self._grammar_threads):
            thread.close()
