"""The interface for asyncio. One thread steps the engine for all callers, so they share the batch."""

from __future__ import annotations

import asyncio
import contextlib
from collections import abc, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from optimum_gen.engine.calls import Params, chat_sequence, completions, raise_failure, single
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.session import Session
from optimum_gen.errors import InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion, Delta, Reply
from optimum_gen.text.chat import Message
from optimum_gen.text.prompts import Prompt


class _Caller:
    def __init__(self, sequences: list[Sequence]) -> None:
        self.unfinished = deque(sequences)
        self.news = asyncio.Queue[str | BaseException | None]()  # None is the end
        self._loop = asyncio.get_running_loop()

    def tell(self, news: str | BaseException | None) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self.news.put_nowait, news)


class Asynchronous:
    """`Generator`'s calls of the same names. Cancelling a task, or closing a stream, frees what it held."""

    def __init__(self, processor: InputProcessor, session: Session) -> None:
        if session.group.size > 1:  # the order in which tasks arrive would differ between ranks
            raise InputError("generator.aio does not run on several ranks. Use generate, stream and chat, or serve.")
        self._processor, self._session = processor, session
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optimum_gen")
        self._callers: dict[_Caller, None] = {}  # this and the next belong to that thread
        self._is_stepping = False

    async def generate(self, prompts: abc.Iterable[Prompt], params: Params = None) -> list[Completion]:
        return await self._finish(await asyncio.to_thread(self._processor.sequences, prompts, params))

    async def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> abc.AsyncGenerator[str, None]:
        sequence = await asyncio.to_thread(single, self._processor, prompt, params, True)
        async with contextlib.aclosing(self._run([sequence])) as pieces:
            async for piece in pieces:
                yield piece
        raise_failure([sequence])

    async def chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any
    ) -> Reply:
        chat, sequence = await asyncio.to_thread(chat_sequence, self._processor, messages, params, False, keywords)
        return chat.reply(*await self._finish([sequence]))

    async def stream_chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any
    ) -> abc.AsyncGenerator[Delta, None]:
        chat, sequence = await asyncio.to_thread(chat_sequence, self._processor, messages, params, True, keywords)
        parser = chat.parser()
        async with contextlib.aclosing(self._run([sequence])) as pieces:
            async for piece in pieces:
                if delta := parser.feed(piece):
                    yield delta
        raise_failure([sequence])
        yield chat.last_delta(parser, sequence.completion())

    async def _finish(self, sequences: list[Sequence]) -> list[Completion]:
        async for _ in self._run(sequences):
            pass
        return completions(sequences)

    async def _run(self, sequences: list[Sequence]) -> abc.AsyncGenerator[str, None]:
        self._thread.submit(self._join, caller := _Caller(sequences))
        try:
            while isinstance(news := await caller.news.get(), str):
                yield news
        except (asyncio.CancelledError, GeneratorExit):
            await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._leave, caller)))
            raise
        if news is not None:
            raise news

    def _join(self, caller: _Caller) -> None:
        self._callers[caller] = None
        try:
            for sequence in caller.unfinished:
                self._session.submit(sequence)
        except BaseException as error:
            self._leave(caller, error)
        if not self._is_stepping:
            self._step_later()

    def _leave(self, caller: _Caller, error: BaseException | None = None) -> None:
        self._callers.pop(caller, None)
        try:
            while caller.unfinished:
                self._session.cancel(caller.unfinished.pop())
        finally:
            caller.tell(error)

    def _step_later(self) -> None:
        """Behind those who wait to join or leave."""
        self._is_stepping = bool(self._callers)
        if self._is_stepping:
            self._thread.submit(self._step)

    def _step(self) -> None:
        try:
            with self._session.lock:
                self._session.step()
                for caller in list(self._callers):
                    self._report(caller)
        except BaseException as error:
            for caller in list(self._callers):
                self._leave(caller, error)
        finally:
            self._step_later()

    def _report(self, caller: _Caller) -> None:
        unfinished = caller.unfinished
        if unfinished and unfinished[0].streams and (piece := unfinished[0].take_text()):
            caller.tell(piece)
        while unfinished and unfinished[0].finished:
            unfinished.popleft()
        if not unfinished:
            self._leave(caller)
