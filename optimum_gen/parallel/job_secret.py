"""The secret with which ranks on several hosts sign their objects."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from optimum_gen.errors import InputError
from optimum_gen.parallel.store import SECRET_VARIABLE

SECRET_FILE = "~/.config/optimum_gen/job_secret"
CURE = f"Set {SECRET_VARIABLE} to the same random text on every host, such as one from `openssl rand -hex 32`."


def job_secret() -> bytes:
    """The variable's value, or else a secret in the user's home, which the hosts of a cluster usually share."""
    if given := os.environ.get(SECRET_VARIABLE):
        return os.fsencode(given)
    try:
        path = Path(SECRET_FILE).expanduser()
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            found, secret = os.fstat(file.fileno()), file.read().strip()
    except (OSError, RuntimeError) as error:  # the latter for a user without a home
        raise InputError(f"The ranks need a secret, and cannot keep one in {SECRET_FILE}: {error}. {CURE}") from error
    if not secret or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise InputError(f"{path} is empty, or is not yours alone. Remove it, and a new one is made. Or: {CURE}")
    return secret


def _create(path: Path) -> None:
    """All ranks may try at once. A link never replaces a file, so they all read the first one's, and read it whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # only its owner can read it
        draft.write(secrets.token_hex(32))
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
