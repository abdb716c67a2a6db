"""The way back from the engine's thread to the coroutine that answers one HTTP request."""

import functools
import threading
from collections.abc import AsyncIterator

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.mailbox import Mailbox
from optimum_gen.errors import DroppedError, GenerationError
from optimum_gen.request import Output
from optimum_gen.server.choices import LOWEST_LOGPROB, ChoiceOutput, Collector
from optimum_gen.server.errors import CLIENT_LEFT, ApiError, client_left, engine_failed, generation_failed
from optimum_gen.server.meter import Meter
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.request_record import RequestRecord


class Submission:
    """The sink of one answer's requests. Outputs pile up here, so the engine never waits for a slow client."""

    def __init__(self, loop: EngineLoop, collector: Collector, metrics: Metrics, record: RequestRecord) -> None:
        self._loop = loop
        self._collector = collector
        self._metrics = metrics
        self._mailbox = Mailbox[ChoiceOutput | ApiError | None]()  # None says that all requests were accepted
        self._unfinished = len(collector.choices)  # as the event loop knows it
        # Both threads write these.
        self._lock = threading.Lock()
        self._is_over = False  # every choice has finished in the engine, or the answer has failed
        self._ids_to_cancel: list[int] = []
        # These belong to the engine's thread.
        self._meter = Meter(collector, metrics, record)
        self._is_accepted = False
        self._unposted = len(collector.choices)
        self._begun: set[int] = set()  # the choices that have had an output
        decoder = loop.session.engine.decoder
        self._shares_cores = decoder is not None and decoder.device.name == "cpu"  # the model with the HTTP thread

    def set_request_ids(self, request_ids: list[int]) -> None:
        """Note what to cancel on a failure. The engine's thread may have met one already."""
        with self._lock:
            self._ids_to_cancel = request_ids
            has_failed = self._is_over and self._unposted > 0
        if has_failed:
            self._cancel()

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
        """Free whatever the requests still hold, since nobody reads the answer any more."""
        if self.fail(client_left()):
            self._metrics.abandoned.inc()

    def fail(self, error: ApiError) -> bool:
        """End the answer with this error and cancel its requests. Returns False if it had already ended."""
        with self._lock:
            if self._is_over:
                return False
            self._is_over = True
            self._meter.end_early("abort" if error.status == CLIENT_LEFT else "error")
            self._mailbox.put(error)
        self._cancel()
        return True

    def _cancel(self) -> None:
        with self._lock:
            request_ids, self._ids_to_cancel = self._ids_to_cancel, []
        if request_ids:
            self._loop.cancel(*request_ids)

    # What follows runs on the engine's thread.

    def accept(self) -> None:
        """Tell the reader, once, that the engine has refused none of the requests."""
        if self._is_accepted or self._is_over:
            return
        self._is_accepted = True
        self._meter.accept()
        self._mailbox.put(None)
        for choice_output in self._collector.without_engine():
            self._post(choice_output)

    def receive(self, request_index: int, output: Output) -> None:
        """Take one output of one of the requests."""
        if self._is_over:
            return
        if not output.is_refusal:
            self.accept()  # a step may run before the call that `Endpoint` has posted
        if output.error is not None:
            self._fail_with(output.error)
            return
        self._meter.add(request_index, output)
        for choice_output in self._collector.add(request_index, output):
            if self._collector.choices[choice_output.choice].all_probs:
                self._loop.post(functools.partial(self._post_with_all_probs, choice_output))  # it needs a pass apart
            else:
                self._post(choice_output)

    def _post(self, choice_output: ChoiceOutput) -> None:
        with self._lock:
            if self._is_over:
                return
            if choice_output.output.is_last:
                self._unposted -= 1
                self._is_over = self._unposted == 0
            # A client waits for the first token and for the last. Those between can travel together.
            is_between = choice_output.choice in self._begun and not choice_output.output.is_last
            self._begun.add(choice_output.choice)
            self._mailbox.put(choice_output, can_wait=is_between and self._shares_cores)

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
        self.fail(engine_failed() if isinstance(error, DroppedError) else generation_failed(error))
