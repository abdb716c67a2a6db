"""The way back from the engine's thread to the coroutine that answers one HTTP request."""

import functools
import logging
import time
from collections.abc import AsyncIterator

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.mailbox import Mailbox
from optimum_gen.errors import DroppedError, GenerationError
from optimum_gen.request import Output
from optimum_gen.server.choices import LOWEST_LOGPROB, ChoiceOutput, Collector
from optimum_gen.server.errors import ApiError, engine_failed, generation_failed
from optimum_gen.server.metrics import Metrics

logger = logging.getLogger(__name__)


class Submission:
    """One answer's requests in the engine. Outputs pile up here, so the engine never waits for a slow client."""

    def __init__(self, loop: EngineLoop, collector: Collector, metrics: Metrics, arrived: float) -> None:
        """Submits the requests. `arrived` is the HTTP request's time, by `time.monotonic`."""
        self._loop = loop
        self._collector = collector
        self._metrics = metrics
        self._mailbox = Mailbox[ChoiceOutput | ApiError | None]()  # None says that all requests were accepted
        self._unfinished = len(collector.choices)  # as the event loop knows it
        self._is_over = False  # every choice has finished in the engine, or the answer has failed
        # These belong to the engine's thread.
        self._arrived = arrived
        self._last_token_at: dict[int, float] = {}
        self._unposted = len(collector.choices)
        self._ids: list[int] = []  # a refusal may come before the next line ends, and `abandon` then cancels the rest
        self._ids = loop.submit(collector.requests, self._receive)
        loop.post(self._accept)

    async def outputs(self) -> AsyncIterator[list[ChoiceOutput]]:
        """Each time, all that has come since the last. The first, maybe empty, says that nothing was refused."""
        while self._unfinished:
            items = await self._mailbox.take()
            outputs = [item for item in items if isinstance(item, ChoiceOutput)]
            self._unfinished -= sum(each.output.is_last for each in outputs)
            if not isinstance(items[0], ApiError):
                yield outputs
            for item in items:
                if isinstance(item, ApiError):
                    raise item

    def abandon(self) -> None:
        """Nobody reads the answer any more, so free whatever its requests still hold."""
        if not self._is_over:
            self.fail(ApiError("The client has left.", status=499))
            self._metrics.abandoned.inc()
        if self._unposted:
            self._loop.cancel(*self._ids)

    def fail(self, error: ApiError) -> None:
        """End the answer with this error, unless it is complete."""
        if not self._is_over:
            self._is_over = True
            self._mailbox.put(error)

    # What follows runs on the engine's thread.

    def _accept(self) -> None:
        if self._unposted and self._is_over:
            return
        self._metrics.prompt_tokens.inc(sum(len(choice.prompt) for choice in self._collector.choices))
        self._mailbox.put(None)
        for choice_output in self._collector.without_engine():
            self._post(choice_output)

    def _receive(self, request_index: int, output: Output) -> None:
        if self._is_over:
            return
        if output.token_ids:
            self._time_tokens(request_index, output)
        if output.error is not None:
            self._fail_with(output.error)
            return
        for choice_output in self._collector.add(request_index, output):
            if self._collector.choices[choice_output.choice].all_probs:
                self._loop.post(functools.partial(self._post_with_all_probs, choice_output))  # it needs a pass apart
            else:
                self._post(choice_output)

    def _post(self, choice_output: ChoiceOutput) -> None:
        if choice_output.output.is_last:
            self._unposted -= 1
            self._is_over = self._is_over or not self._unposted
        self._mailbox.put(choice_output)

    def _post_with_all_probs(self, choice_output: ChoiceOutput) -> None:
        if self._is_over:
            return
        tokens = [*self._collector.choices[choice_output.choice].prompt, *choice_output.output.token_ids[:-1]]
        try:
            logits = self._loop.session.prompt_logits(tokens)
        except GenerationError as error:  # replicas died over it
            self._fail_with(error)
        else:
            self._post(choice_output._replace(all_probs=logits.log_softmax(-1).clamp(min=LOWEST_LOGPROB)))

    def _fail_with(self, error: BaseException) -> None:
        if isinstance(error, DroppedError):
            self.fail(engine_failed())
        else:
            logger.error("A request failed: %s", error)
            self.fail(generation_failed(error))
            self._loop.cancel(*self._ids)

    def _time_tokens(self, request_index: int, output: Output) -> None:
        """A device that is read every few steps delivers several tokens at once, which share the wait."""
        now, count, metrics = time.monotonic(), len(output.token_ids), self._metrics
        metrics.generated_tokens.inc(count)
        if (before := self._last_token_at.get(request_index)) is None:
            metrics.first_token.observe(now - self._arrived)
            metrics.cached_prompt_tokens.inc(self._collector.cached_tokens(request_index, output))
        else:
            for _ in range(count):
                metrics.per_token.observe((now - before) / count)
        self._last_token_at[request_index] = now
