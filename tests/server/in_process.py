"""The server on threads of the test's own process, for a model or a time limit that a launch would make slow."""

import contextlib
import socket
import threading

from server.running import MODEL, Client

from optimum_gen.server import lifecycle
from optimum_gen.server.app import build_app
from optimum_gen.server.dispatcher import Dispatcher
from optimum_gen.server.intake import TextThreads
from optimum_gen.server.metrics import Metrics
from optimum_gen.server.settings import Settings
from optimum_gen.server.worker import EngineWorker


@contextlib.contextmanager
def serving(generator, room=64, body_room=1 << 26, **settings):
    """Yields a client. Until the block ends, nothing else may use the generator's engine or tokenizer."""
    settings, metrics = Settings(served_model_name=MODEL, **settings), Metrics()
    threads, dispatcher = TextThreads(generator.processor, settings), Dispatcher(room, body_room, metrics)
    app, listener = build_app(settings, dispatcher, threads, metrics), socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a short answer waits for its reader
    with listener, contextlib.closing(threads), lifecycle._http_thread(app, listener, dispatcher) as on_loop:
        worker = EngineWorker(generator.session, dispatcher, on_loop, metrics)
        engine = threading.Thread(target=worker.run, daemon=True)
        engine.start()
        on_loop(dispatcher.open)
        try:
            yield Client(listener.getsockname()[1])
        finally:
            on_loop(dispatcher.drain)
            engine.join()
