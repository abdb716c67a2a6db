"""The server on threads of the test's own process, for a model or a time limit that a launch would make slow."""

import contextlib
import dataclasses
import socket
import threading

from server.running import MODEL, Client

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.server import address, lifecycle
from optimum_gen.server.admission import Admission
from optimum_gen.server.app import build_app
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.parser_pool import ParserPool
from optimum_gen.server.settings import Settings


@contextlib.contextmanager
def serving(generator, room=64, body_room=1 << 26, **settings):
    """Yields a client. Until the block ends, nothing else may use the generator's engine or tokenizer."""
    settings, metrics = Settings(served_model_name=MODEL, **settings), Metrics(MODEL)
    threads, admission = ParserPool(generator.processor, settings), Admission(room, body_room, len(settings.keys) or 1)
    with contextlib.closing(threads), contextlib.ExitStack() as stack:
        listeners = stack.enter_context(address.listening(dataclasses.replace(settings, host="127.0.0.1", port=0)))
        listeners.api.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )  # so that a short answer waits for its reader
        app = build_app(settings, admission, threads, metrics, metrics_port=listeners.metrics_port)
        client = Client(listeners.api.getsockname()[1])
        client.metrics_port = listeners.metrics_port
        on_loop = stack.enter_context(lifecycle._http_thread(app, listeners, admission))
        admission.engine_loop.set_result(loop := EngineLoop(generator.session))
        metrics.watch(loop)
        engine = threading.Thread(target=loop.run, daemon=True)
        engine.start()
        on_loop(admission.open)
        try:
            yield client
        finally:
            on_loop(admission.drain)
            engine.join()
