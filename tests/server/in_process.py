"""The server on threads of the test's own process, for a model or a time limit that a launch would make slow."""

import contextlib
import socket
import threading

from server.running import MODEL, Client

from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.server import lifecycle
from optimum_gen.server.admission import Admission
from optimum_gen.server.app import build_app
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.parser_pool import ParserPool
from optimum_gen.server.settings import Settings


@contextlib.contextmanager
def serving(generator, room=64, body_room=1 << 26, **settings):
    """Yields a client. Until the block ends, nothing else may use the generator's engine or tokenizer."""
    settings, metrics = Settings(served_model_name=MODEL, **settings), Metrics()
    threads, admission = ParserPool(generator.processor, settings), Admission(room, body_room, len(settings.keys) or 1)
    app, listener = build_app(settings, admission, threads, metrics), socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a short answer waits for its reader
    with listener, contextlib.closing(threads), lifecycle._http_thread(app, listener, admission) as on_loop:
        admission.engine_loop.set_result(loop := EngineLoop(generator.session))
        metrics.watch(loop)
        engine = threading.Thread(target=loop.run, daemon=True)
        engine.start()
        on_loop(admission.open)
        try:
            yield Client(listener.getsockname()[1])
        finally:
            on_loop(admission.drain)
            engine.join()
