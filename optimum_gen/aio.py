"""`Generator.aio`, the interface for asyncio. One thread steps the engine for all callers, so they share the batch."""

import contextlib
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.mailbox import Mailbox
from optimum_gen.engine.session import Session
from optimum_gen.errors import DroppedError, InputError
from optimum_gen.inputs.processor import InputProcessor, Params
from optimum_gen.params import SamplingParams
from optimum_gen.request import Output, Request, completions_of
from optimum_gen.results import Completion, Delta, Reply
from optimum_gen.sampling.trials import run_abandonable
from optimum_gen.text.chat import Message
from optimum_gen.text.prompts import Prompt


class Asynchronous:
    """`Generator`'s calls of the same names. Cancelling a task, or closing a stream, frees what it held."""

    def __init__(self, processor: InputProcessor, session: Session) -> None:
        if session.group.size > 1:  # the order in which tasks arrive would differ between ranks
            raise InputError("generator.aio does not run on several ranks. Use generate, stream and chat, or serve.")
        self._processor = processor
        self._loop = EngineLoop(session)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optimum_gen")

    async def generate(self, prompts: abc.Iterable[Prompt], params: Params = None) -> list[Completion]:
        return await self._complete(await run_abandonable(None, self._processor.requests, prompts, params))

    async def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> abc.AsyncGenerator[str, None]:
        request = await run_abandonable(None, self._processor.single, prompt, params, True)
        async with contextlib.aclosing(self._outputs([request])) as outputs:
            async for _, output in outputs:
                if output.text:
                    yield output.text
        output.unwrap()

    async def chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any
    ) -> Reply:
        chat, request = await run_abandonable(None, self._processor.single_chat, messages, params, False, keywords)
        return chat.reply(*await self._complete([request]))

    async def stream_chat(
        self, messages: abc.Sequence[Message], params: SamplingParams | None = None, **keywords: Any
    ) -> abc.AsyncGenerator[Delta, None]:
        chat, request = await run_abandonable(None, self._processor.single_chat, messages, params, True, keywords)
        parser = chat.parser()
        async with contextlib.aclosing(self._outputs([request])) as outputs:
            async for _, output in outputs:
                if output.text and (delta := parser.feed(output.text)):
                    yield delta
        yield chat.last_delta(parser, *output.unwrap())

    async def _complete(self, requests: list[Request]) -> list[Completion]:
        async with contextlib.aclosing(self._outputs(requests)) as outputs:
            last = {index: output async for index, output in outputs}
        return completions_of(requests, [last[index] for index in range(len(requests))])

    async def _outputs(self, requests: list[Request]) -> abc.AsyncGenerator[tuple[int, Output], None]:
        """Each output behind its request's index. Of a request that does not stream, only the last one comes."""
        mailbox = Mailbox[tuple[int, Output]]()

        def receive(index: int, output: Output) -> None:
            if output.is_last or requests[index].streams:
                mailbox.put((index, output))

        unfinished = set(self._loop.submit(requests, receive))
        self._run_loop()
        try:
            while unfinished:
                for index, output in await mailbox.take():
                    if output.is_last:
                        unfinished.remove(output.id)
                    _raise_if_fatal(output)
                    yield index, output
        finally:
            if unfinished:
                freed = Mailbox[None]()
                self._loop.cancel(*unfinished)
                self._loop.post(lambda: freed.put(None))
                self._run_loop()
                await freed.take()

    def _run_loop(self) -> None:
        """The thread runs only while there is work, so it keeps no generator alive. Errors arrive as outputs."""
        self._thread.submit(self._loop.run, until_idle=True)


def _raise_if_fatal(output: Output) -> None:
    """A refusal or a failed step ends the whole call. No caller ran that step, so each one gets its cause."""
    if isinstance(output.error, DroppedError) and isinstance(output.error.__cause__, Exception):
        raise output.error.__cause__
    if output.is_refusal:
        output.unwrap()
