"""The threads that parse requests and write large answers, so that the event loop never does slow work."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.sampling.trials import run_abandonable
from optimum_gen.server.choices import ChoiceOutput, Collector
from optimum_gen.server.protocols.tokenizing import tokenizer_info
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Responder, Route
from optimum_gen.server.response_store import ClientResponses, LargeReferenceError, ResponseStore
from optimum_gen.server.settings import GRAMMAR_THREADS, SMALL_BODY, Settings
from optimum_gen.text.spelling import Spelling

SMALL_ANSWER = 2048  # by ChoiceOutput.size


class ParserPool:
    """A thread for small bodies, one for large ones, and threads for grammars. Slow work holds up no quick work."""

    def __init__(self, processor: InputProcessor, settings: Settings) -> None:
        spelling = Spelling(processor.tokenizer, processor.vocabulary.special_tokens)
        self._small_thread = ThreadPoolExecutor(1, "small-bodies")
        self._small_parser = RequestParser(processor, spelling, settings)
        self._large_thread = ThreadPoolExecutor(1, "large-bodies")
        self._large_parser = RequestParser(processor, spelling, settings)
        if "generate" in processor.abilities:
            processor.grammars.prepare()  # it holds the interpreter for a while, which would pause every stream
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammars")
        self._responses = ResponseStore()
        self._reads_images = processor.vision is not None
        self.models = self._small_parser.models
        self.max_length = processor.max_length
        self.tokenizer_info = tokenizer_info(processor)

    async def parse(self, route: Route, body: bytes, api_key: bytes) -> tuple[Responder, Collector]:
        """Check and tokenize a body, and make its engine requests."""
        # A few bytes can name an image that takes long to fetch or to decode.
        may_have_images = self._reads_images and b"image" in body
        if len(body) <= SMALL_BODY and not may_have_images:
            stored = ClientResponses(self._responses, api_key, max_read=SMALL_BODY - len(body))
            with contextlib.suppress(LargeReferenceError):  # a body is as large as the conversation that it names
                return await self._parse_on(self._small_thread, self._small_parser.for_client(stored), route, body)
        stored = ClientResponses(self._responses, api_key)
        return await self._parse_on(self._large_thread, self._large_parser.for_client(stored), route, body)

    async def _parse_on(
        self, thread: ThreadPoolExecutor, parser: RequestParser, route: Route, body: bytes
    ) -> tuple[Responder, Collector]:
        responder = await asyncio.get_running_loop().run_in_executor(thread, route.parse, parser, body)
        if responder.constrained_by:
            thread = self._grammar_threads
        collector = await run_abandonable(thread, parser.collector, responder)
        return responder, collector

    async def write(self, writer: Callable[[list[ChoiceOutput]], bytes], outputs: list[ChoiceOutput]) -> bytes:
        """Call `writer`, on a thread if it has much to write."""
        if sum(each.size for each in outputs) <= SMALL_ANSWER:
            return writer(outputs)
        return await asyncio.get_running_loop().run_in_executor(self._large_thread, writer, outputs)

    def close(self) -> None:
        for thread in (self._small_thread, self._large_thread, self._grammar_threads):
            thread.shutdown(wait=False, cancel_futures=True)
