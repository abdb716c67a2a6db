"""The listening socket. It is opened before the model loads, so that a taken port costs no wait."""

import ipaddress
import logging
import socket

from optimum_gen.errors import InputError
from optimum_gen.server.settings import Settings

logger = logging.getLogger(__name__)

BACKLOG = 2048


def listen(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        where, reason = f"{settings.host!r}, port {settings.port}", getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {where}: {reason}. Choose another --host or --port.") from error
    # Connections inherit this. Without it, a small write such as a token waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    warn_if_exposed(listener.getsockname()[0], settings)
    return listener


def warn_if_exposed(address: str, settings: Settings) -> None:
    if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
        logger.warning(
            "Listening on %s without an API key: anyone who can reach this port can use the model. "
            "Set OPTIMUM_GEN_API_KEY or --api_key.",
            address,
        )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
