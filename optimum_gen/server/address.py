"""The listening socket. It is opened before the model loads, so that a taken port costs no wait."""

import socket

from optimum_gen.errors import InputError
from optimum_gen.parallel.placement import is_loopback
from optimum_gen.server.settings import KEY_VARIABLE, Settings

BACKLOG = 2048


def listen(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        _refuse_exposure(str(address[0]), settings)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        where, reason = f"{settings.host!r}, port {settings.port}", getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {where}: {reason}. Choose another --host or --port.") from error
    # Connections inherit this. Without it, a small write such as a token waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _refuse_exposure(address: str, settings: Settings) -> None:
    if settings.is_local_only and not is_loopback(address):
        raise InputError(
            f"On {address}, anyone who can reach the port could use the model. Set {KEY_VARIABLE}, --api_key or "
            "--api_key_file, or pass --allow_unauthenticated if something else keeps strangers out."
        )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
