"""The one thread that drives the session, on rank 0."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterable

from optimum_gen.engine.session import Session
from optimum_gen.engine.state import RequestState
from optimum_gen.errors import GenerationError, InputError
from optimum_gen.server.dispatcher import Dispatcher, Ticket
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.tasks import Choice, Update

HEARTBEAT_SECONDS = 2.0  # an idle server takes an empty step this often, which fails if a rank has died


class EngineWorker:
    """`on_loop` runs a call on the dispatcher's event loop, and does not wait for it."""

    def __init__(self, session: Session, dispatcher: Dispatcher, on_loop: Callable[..., object], metrics: Metrics):
        self._session, self._dispatcher, self._on_loop, self._metrics = session, dispatcher, on_loop, metrics
        self._open: dict[Choice, Ticket] = {}
        self._owners: dict[RequestState, Choice] = {}  # of the open choices' requests
        metrics.watch(session)
        metrics.open_choices.set_function(lambda: len(self._open))

    def run(self) -> None:
        """Serve until told to stop. An error of the engine or of a rank ends it."""
        stopping = False
        while self._open or not stopping:
            for ticket in self._collect_orders():
                if ticket is None:
                    stopping = True
                elif ticket.error:
                    self._forget(ticket.choices)
                else:
                    self._submit(ticket)
            news = filter(self._owners.__contains__, self._session.step())
            self._report(dict.fromkeys(self._owners[request] for request in news))

    def _collect_orders(self) -> list[Ticket | None]:
        waiting, orders = self._dispatcher.orders, []
        if not self._open:
            with contextlib.suppress(queue.Empty):
                orders.append(waiting.get(timeout=HEARTBEAT_SECONDS))
        return orders + [waiting.get() for _ in range(waiting.qsize())]

    def _submit(self, ticket: Ticket) -> None:
        try:
            for choice in ticket.choices:
                self._open[choice] = ticket
                for request in choice.requests:
                    self._session.submit(request)
                    self._owners[request] = choice
        except InputError as error:
            self._fail(ticket, error)
        else:
            self._on_loop(ticket.accept)
            self._metrics.prompt_tokens.inc(sum(len(choice.task.prompt) for choice in ticket.choices))
            self._report(choice for choice in ticket.choices if not choice.requests)  # a bare echo needs no model

    def _report(self, choices: Iterable[Choice]) -> None:
        now, updates = time.monotonic(), []
        for choice in filter(self._open.__contains__, choices):  # a failure closes the request's other choices
            ticket = self._open[choice]
            choice.time_new_tokens(self._metrics, now)
            if failure := next((request.failure for request in choice.requests if request.failure), None):
                self._fail(ticket, failure)
            elif update := self._take_update(ticket, choice):
                updates.append((ticket, update))
                if update.finish_reason:
                    self._forget([choice])
        if updates:
            self._on_loop(self._dispatcher.deliver, updates)

    def _take_update(self, ticket: Ticket, choice: Choice) -> Update | None:
        try:
            return choice.take_update(self._session)
        except GenerationError as error:  # replicas died over its table of log-probabilities
            self._fail(ticket, error)
            return None

    def _fail(self, ticket: Ticket, failure: BaseException) -> None:
        self._forget(ticket.choices)
        self._on_loop(self._dispatcher.report_failure, ticket, failure)

    def _forget(self, choices: list[Choice]) -> None:
        for choice in choices:
            self._open.pop(choice, None)
            for request in choice.requests:
                if self._owners.pop(request, None):
                    self._session.cancel(request)
