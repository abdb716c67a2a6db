"""The TLS context that the --ssl flags describe. It is made before the model loads, so a bad file costs no wait."""

import contextlib
import ssl
from collections.abc import Iterator
from typing import NoReturn

from optimum_gen.errors import InputError
from optimum_gen.server.settings import Settings


def server_context(settings: Settings) -> ssl.SSLContext | None:
    """None is plain HTTP."""
    _require_complete(settings)
    if settings.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _explaining("--ssl_certfile and --ssl_keyfile must be a certificate and its private key, in PEM"):
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password=_refuse_passphrase)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    if settings.ssl_ca_certs is not None:
        with _explaining("--ssl_ca_certs must be a file of certificates, in PEM"):
            context.load_verify_locations(settings.ssl_ca_certs)
    if settings.ssl_ciphers is not None:
        with _explaining("--ssl_ciphers must be a list of ciphers in OpenSSL's form"):
            context.set_ciphers(settings.ssl_ciphers)
    return context


def _require_complete(settings: Settings) -> None:
    """Half of a setup would leave the server open while its operator takes it for protected."""
    others = (settings.ssl_keyfile, settings.ssl_ca_certs, settings.ssl_ciphers)
    if settings.ssl_certfile is None and (settings.ssl_cert_reqs or any(each is not None for each in others)):
        raise InputError("The --ssl flags need --ssl_certfile. Without it the server would speak plain HTTP.")
    if settings.ssl_cert_reqs and settings.ssl_ca_certs is None:
        raise InputError("--ssl_cert_reqs needs --ssl_ca_certs, to check the clients' certificates against.")
    if settings.ssl_ca_certs is not None and not settings.ssl_cert_reqs:
        raise InputError("--ssl_ca_certs checks no client by itself. Add --ssl_cert_reqs 2, or drop it.")


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would otherwise wait for one on the terminal."""
    raise InputError("--ssl_keyfile is encrypted. Decrypt it with `openssl pkey`, into a file that only you can read.")


@contextlib.contextmanager
def _explaining(rule: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # ssl.SSLError is one too
        raise InputError(f"{rule}: {error.strerror or error}.") from error
