"""Where the ranks of one host meet: a folder that only their user can enter.

Ranks exchange pickles, so whoever joins them can run code as their user, and any user of a host can reach loopback.
The folder holds torch's rendezvous store as a file, and the Unix socket over which the objects travel.
"""

import contextlib
import glob
import hashlib
import os
import pickle
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.files.folders import draft_folder

FOLDER_VARIABLE = "OPTIMUM_GEN_MEETING_FOLDER"  # a private folder, from a launcher that removes it after the job
JOB_VARIABLE = "OPTIMUM_GEN_MEETING_JOB"  # tells apart jobs that have no port of their own
POLL_SECONDS = 0.02


class Meeting:
    """Rank 0 holds a connection to each other rank, and passes on what they gather.

    Making one does not wait on rank 0, and waits for rank 0 on the others. `connect` then waits for all.
    """

    def __init__(self, rank: int, size: int, timeout: float, cleanup: contextlib.ExitStack) -> None:
        self._rank, self._size, self._timeout, self._cleanup = rank, size, timeout, cleanup
        self._peers: list[Connection] = []  # on rank 0 the others, in order; on those, rank 0
        self._socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        parent, name = _parent_folder(), _socket_name()
        try:
            self._address = self._listen(parent, name) if rank == 0 else self._find_first_rank(parent, name)
        except OSError as error:
            raise InputError(f"The ranks cannot meet in {parent}: {error}. Set TMPDIR to a local folder.") from error
        self.store_file = self._address.with_name("store")

    def lasting_store_path(self) -> str:
        """A path to the store that still opens after rank 0 has removed the folder.

        torch opens the file again as it frees a store, and waits for its whole timeout if the folder has just gone.
        That may be as late as Python's exit, so the descriptor is never closed.
        """
        if sys.platform != "linux":
            return str(self.store_file)
        descriptor = os.open(self.store_file, os.O_RDWR | os.O_CREAT, 0o600)
        return f"/proc/self/fd/{descriptor}"

    def connect(self) -> None:
        if self._rank == 0:
            self._peers = self._accept_all()
            self._address.unlink()  # a later job with this port must not find it
            self._socket.close()
        else:
            self._peers = [self._connection(self._socket)]
            _send(self._peers[0], pickle.dumps(self._rank))
        self.share(None)

    def share(self, value: Any) -> Any:
        if self._rank != 0:
            return pickle.loads(_receive(self._peers[0]))
        message = pickle.dumps(value)
        for peer in self._peers:
            _send(peer, message)
        return value

    def gather(self, value: Any) -> list[Any]:
        messages = [pickle.dumps(value)]
        if self._rank == 0:
            messages += map(_receive, self._peers)
        else:
            _send(self._peers[0], messages[0])
        return [pickle.loads(message) for message in self.share(messages)]

    def barrier(self) -> None:
        self.gather(None)

    def _listen(self, parent: Path, name: str) -> Path:
        folder = self._cleanup.enter_context(draft_folder(parent))  # this removes what killed jobs have left
        if _sockets_in(parent, name):
            raise InputError(
                f"Another job of yours is starting with the port {os.environ.get('MASTER_PORT')}. "
                "Choose another with --master_port or MASTER_PORT."
            )
        with _short_name(folder / name) as address:
            self._socket.bind(address)
        self._socket.listen(socket.SOMAXCONN)
        return folder / name

    def _find_first_rank(self, parent: Path, name: str) -> Path:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            for path in _sockets_in(parent, name):
                # A killed job's socket refuses, and may vanish at any moment.
                with contextlib.suppress(ConnectionRefusedError, FileNotFoundError), _short_name(path) as address:
                    self._socket.connect(address)
                    return path
            time.sleep(POLL_SECONDS)
        raise self._late(parent)

    def _accept_all(self) -> list[Connection]:
        self._socket.settimeout(self._timeout)
        peers: dict[int, Connection] = {}
        for _ in range(1, self._size):
            try:
                peer = self._connection(self._socket.accept()[0])
            except TimeoutError:
                raise self._late(self._address.parent) from None
            peers[pickle.loads(_receive(peer))] = peer
        if sorted(peers) != list(range(1, self._size)):
            raise InputError("The ranks of two jobs have met. Give each job its own --master_port or MASTER_PORT.")
        return [peers[rank] for rank in sorted(peers)]

    def _connection(self, end: socket.socket) -> Connection:
        end.setblocking(True)  # a server's ranks may idle for ever. A dead peer ends the wait by closing its end
        return self._cleanup.enter_context(Connection(end.detach()))

    def _late(self, folder: Path) -> InputError:
        return InputError(
            f"The ranks did not all come to {folder} within {self._timeout:.0f} s. "
            "The ranks of one host need the same user, TMPDIR and MASTER_PORT."
        )


def _parent_folder() -> Path:
    folder = Path(os.environ.get(FOLDER_VARIABLE) or Path(tempfile.gettempdir(), f"optimum-gen-user-{os.geteuid()}"))
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()  # another user may have made it first, or put a link there
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise InputError(
            f"The ranks would meet in {folder}, which is not a folder that only you can open. "
            "Remove it, or set TMPDIR to a folder of your own."
        )
    return folder


def _socket_name() -> str:
    """The same on all ranks of a job. Hosts and containers may share a temporary folder."""
    job = [os.environ.get(name) for name in (JOB_VARIABLE, "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
    return hashlib.sha256(repr([socket.gethostname(), *job]).encode()).hexdigest()[:16]


def _sockets_in(parent: Path, name: str) -> list[Path]:
    return [Path(path) for path in glob.glob(os.path.join(glob.escape(str(parent)), "*", "*", name))]


@contextlib.contextmanager
def _short_name(path: Path) -> Iterator[str]:
    """A socket's address holds only about 100 bytes. On Linux, an open folder has a short name wherever it is."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}" if sys.platform == "linux" else str(path)
    finally:
        os.close(folder)


def _send(peer: Connection, message: bytes) -> None:
    with _noticing_loss():
        peer.send_bytes(message)


def _receive(peer: Connection) -> bytes:
    with _noticing_loss():
        return peer.recv_bytes()


@contextlib.contextmanager
def _noticing_loss() -> Iterator[None]:
    """In gloo's words, by which the launcher tells a rank that lost its peer from the one that failed."""
    try:
        yield
    except (EOFError, OSError) as error:
        raise RuntimeError("Connection closed by peer: another rank has ended.") from error
