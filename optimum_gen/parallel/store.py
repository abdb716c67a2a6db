"""The key-value store in which ranks find each other, on a socket of our choosing."""

import errno
import socket

from optimum_gen.errors import InputError

LOOPBACK = "127.0.0.1"
# Set to "True", this tells torch that the store is already served, so that rank 0 does not open its own.
STORE_IS_SERVED = "TORCHELASTIC_USE_AGENT_STORE"
# The store admits anyone, so the ranks of several hosts sign their objects with this secret.
SECRET_VARIABLE = "OPTIMUM_GEN_JOB_SECRET"


def listen(address: str, port: int) -> socket.socket:
    """Claim a port, or any free one for 0. The socket stays open, so nobody can take it in the meantime."""
    try:
        return socket.create_server((address, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        problem = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise InputError(f"port {port} {problem}; choose another with --master_port") from None


def serve(listener: socket.socket) -> object:
    """Serve for as long as the result is kept. Left to itself, torch would listen on every interface."""
    import torch.distributed as dist

    port = listener.getsockname()[1]
    # With multi_tenant, a later request in this process to serve the same port gets this server.
    return dist.TCPStore(  # type: ignore[attr-defined, unused-ignore]
        listener.getsockname()[0],
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # in torch 2.7, that server cannot take over a socket
    )
