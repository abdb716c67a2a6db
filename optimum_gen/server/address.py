"""The listening sockets. They are opened before the model loads, so that a taken port costs no wait."""

import contextlib
import socket
import ssl
from collections.abc import Iterator
from typing import NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.parallel.placement import is_loopback
from optimum_gen.server.settings import KEY_VARIABLE, METRICS_KEY_VARIABLE, Settings
from optimum_gen.server.tls import server_context

BACKLOG = 2048


class Purpose(NamedTuple):
    """What a port is for, in the words of its errors."""

    access: str
    keys: str
    flags: str


API = Purpose("use the model", f"{KEY_VARIABLE}, --api_key or --api_key_file", "--host or --port")
METRICS = Purpose("read the metrics", f"{METRICS_KEY_VARIABLE} or --metrics_key", "--metrics_host or --metrics_port")


class Listeners(NamedTuple):
    """The server's sockets, and the TLS that they speak."""

    api: socket.socket
    metrics: socket.socket | None = None
    tls: ssl.SSLContext | None = None

    @property
    def metrics_port(self) -> int | None:
        return None if self.metrics is None else self.metrics.getsockname()[1]

    def url_of(self, listener: socket.socket) -> str:
        host, port = listener.getsockname()[:2]
        scheme = "http" if self.tls is None else "https"
        return f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"


@contextlib.contextmanager
def listening(settings: Settings) -> Iterator[Listeners]:
    tls = server_context(settings)
    with listen(settings) as api:
        if settings.metrics_port is None:
            yield Listeners(api, None, tls)
            return
        if settings.metrics_port == api.getsockname()[1]:
            raise InputError("--metrics_port must differ from --port, which serves /metrics already.")
        with listen(settings.for_metrics_port(), METRICS) as metrics:
            yield Listeners(api, metrics, tls)


def listen(settings: Settings, purpose: Purpose = API) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        _refuse_exposure(str(address[0]), settings, purpose)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        where, reason = f"{settings.host!r}, port {settings.port}", getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {where}: {reason}. Choose another {purpose.flags}.") from error
    # Connections inherit this. Without it, a small write such as a token waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _refuse_exposure(address: str, settings: Settings, purpose: Purpose) -> None:
    if settings.is_local_only and not is_loopback(address):
        raise InputError(
            f"On {address}, anyone who can reach the port could {purpose.access}. Set {purpose.keys}, "
            "or pass --allow_unauthenticated if something else keeps strangers out."
        )
