"""From start to exit. The main thread loads the model and drives the device; rank 0 serves HTTP on another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from optimum_gen.engine.collector import spare_what_is_loaded
from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.engine.session import Session
from optimum_gen.errors import InputError
from optimum_gen.generator import Generator
from optimum_gen.params import SamplingParams
from optimum_gen.server.address import BACKLOG, Listeners
from optimum_gen.server.admission import Admission
from optimum_gen.server.app import build_app
from optimum_gen.server.connection import Connection
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.parser_pool import ParserPool
from optimum_gen.server.run_summary import describe_run
from optimum_gen.server.settings import KEEP_ALIVE_SECONDS, LARGEST_BODIES, LINGER_SECONDS, SPARE_CONNECTIONS, Settings
from optimum_gen.startup.state import Startup

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0  # an idle server takes an empty step this often, which fails if a rank has died
LAST_WORDS_SECONDS = 0.5  # after a second Ctrl-C, for the errors to be sent
# The engine gives up the interpreter at every kernel, and by default waits 5 ms to get it back from a busy thread.
SWITCH_SECONDS = 0.0005


def serve(startup: Startup, settings: Settings, listeners: Listeners | None) -> None:
    """Returns after SIGTERM or Ctrl-C, once the accepted requests are answered. Only rank 0 has `listeners`."""
    if startup.processor.tokenizer is None:
        raise InputError("The server needs a tokenizer, and this model came without one.")
    # A generation config that the engine refuses must stop the start, and not the first request.
    startup.processor.resolve(SamplingParams(), room=1)
    if listeners is None:
        session = _prepare(startup, settings)
        # A launcher signals every rank, but rank 0 needs the others until it has finished its requests.
        with _handling_signals(lambda *_: None):
            session.follow()
    else:
        _lead(startup, settings, listeners)


def _lead(startup: Startup, settings: Settings, listeners: Listeners) -> None:
    _allow_many_connections()
    metrics, threads = Metrics(settings.served_model_name), ParserPool(startup.processor, settings)
    fleet = startup.deployment.fleet if startup.deployment else None
    admission = Admission(
        startup.max_rows + settings.max_queue, LARGEST_BODIES * settings.max_body_size, len(settings.keys) or 1
    )
    replicas = fleet.replicas if fleet else []
    app = build_app(settings, admission, threads, metrics, replicas, listeners.metrics_port)
    with contextlib.closing(threads), _http_thread(app, listeners, admission) as on_loop:
        logger.info("Listening on %s. /health turns ready after loading and warm-up.", listeners.url_of(listeners.api))
        if listeners.metrics is not None:
            logger.info("Metrics are also at %s/metrics.", listeners.url_of(listeners.metrics))
        session = _prepare(startup, settings)
        engine_loop = EngineLoop(session)
        admission.engine_loop.set_result(engine_loop)
        metrics.watch(engine_loop, startup.options.page_size is not None, replicas)
        summary = describe_run(startup, session.stats())
        if fleet:
            fleet.open()

        def drain(number: int, _: object) -> None:
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait
            on_loop(logger.info, "Received %s. Finishing the accepted requests.", signal.Signals(number).name)
            on_loop(admission.drain)

        with _handling_signals(drain), session.leading():
            sys.setswitchinterval(SWITCH_SECONDS)
            on_loop(admission.open)
            logger.info("Ready: %s %s.", ", ".join(settings.model_names), summary)
            engine_loop.run(HEARTBEAT_SECONDS)
            session.save_measurements()


def _prepare(startup: Startup, settings: Settings) -> Session:
    generator = Generator.from_startup(startup)
    if not settings.skip_warm_up:
        generator.warm_up(scoring=settings.warm_up_scoring, progress=startup.group.rank == 0)
    generator.group.barrier()
    spare_what_is_loaded()
    return generator.session


def _allow_many_connections() -> None:
    """Each waiting request holds a socket, and the usual limit of 1,024 open files is less than a full queue."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextlib.contextmanager
def _handling_signals(handler: Callable[..., None]) -> Iterator[None]:
    """On leaving, SIGTERM stays harmless: the process is about to end, and its last answers are being sent."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def _http_thread(app: ASGIApp, listeners: Listeners, admission: Admission) -> Iterator[Callable[..., Any]]:
    """Yields the function that runs a call on the event loop. If the block fails, waiting clients are told."""

    class Limited(Connection):
        most = admission.room + SPARE_CONNECTIONS

    config = uvicorn.Config(
        app,
        http=Limited,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",  # its warnings are of requests that get a line of ours
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=LINGER_SECONDS,
    )
    config.load()
    config.ssl = listeners.tls
    sockets = [each for each in (listeners.api, listeners.metrics) if each is not None]
    server, loop = uvicorn.Server(config), asyncio.new_event_loop()

    def run() -> None:
        try:
            loop.run_until_complete(server.serve(sockets))
        finally:
            admission.stop_engine()  # if this thread dies, the engine must not wait for ever

    def hang_up() -> None:
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    thread = threading.Thread(target=run, name="http", daemon=True)
    thread.start()
    try:
        yield loop.call_soon_threadsafe
        if not thread.is_alive():
            raise RuntimeError("The HTTP thread has ended. Its error is above.")
    except BaseException as error:
        loop.call_soon_threadsafe(admission.fail)
        if isinstance(error, KeyboardInterrupt):
            loop.call_soon_threadsafe(loop.call_later, LAST_WORDS_SECONDS, hang_up)
        raise
    finally:
        server.should_exit = True
        thread.join()
        loop.close()
