"""From what a message says of an image to the bytes of its file, within what the caller may read."""

import base64
import http.client
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError, first_line

FETCH_SECONDS = 10
FETCH_UNIT = 1 << 16  # bytes
DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class ImageAccess:
    """Where images may come from, besides data URLs."""

    folders: Collection[str] | None = None  # None allows any file, for a caller who could read it anyway
    hosts: Collection[str] = ()  # each as HOST, which allows the scheme's usual port, or as HOST:PORT

    def read(self, source: str | os.PathLike[str], most_bytes: int) -> bytes:
        """The file that a data URL, an address, a file: URL or a path names."""
        source = os.fspath(source)
        scheme = source[:8].partition(":")[0].lower() if ":" in source[:8] else ""
        if scheme == "data":
            return _from_data_url(source, most_bytes)
        try:
            if scheme in DEFAULT_PORTS:
                return self._fetch(source, most_bytes)
            if scheme == "file":
                source = urllib.request.url2pathname(urllib.parse.urlsplit(source).path)
            return self._read_file(source, most_bytes)
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"{source!r:.100} cannot be read ({cause}).") from error

    def require_allowed(self, address: str) -> None:
        parts = urllib.parse.urlsplit(address)
        if parts.scheme in DEFAULT_PORTS and parts.username is None:
            port = parts.port or DEFAULT_PORTS[parts.scheme]
            host = parts.netloc.lower().removesuffix(f":{port}")
            names = {f"{host}:{port}", host} if port == DEFAULT_PORTS[parts.scheme] else {f"{host}:{port}"}
            if not names.isdisjoint(each.lower() for each in self.hosts):
                return
        cure = "Send a data URL. A server's operator can list the host in --allowed_image_hosts."
        if self.folders is None:
            cure = "Download it, and give its path."
        raise InputError(f"{address!r:.100} is not on a host that images are fetched from. {cure}")

    def _read_file(self, name: str, most_bytes: int) -> bytes:
        path = Path(os.path.realpath(name))  # so neither a link nor .. leads out of a folder
        if self.folders is not None and not any(path.is_relative_to(os.path.realpath(each)) for each in self.folders):
            raise InputError(
                f"{name!r:.100} is not in a folder that images are read from. "
                "Send a data URL. A server's operator can list the folder in --allowed_image_folders."
            )
        if not path.is_file():  # a pipe or a device might never end
            raise InputError(f"{name!r:.100} is not a file.")
        require_few_bytes(path.stat().st_size, most_bytes)
        return path.read_bytes()

    def _fetch(self, address: str, most_bytes: int) -> bytes:
        self.require_allowed(address)
        deadline, file = time.monotonic() + FETCH_SECONDS, bytearray()
        with urllib.request.build_opener(_AllowedRedirects(self)).open(address, timeout=FETCH_SECONDS) as response:
            require_few_bytes(response.length or 0, most_bytes)
            while part := response.read1(FETCH_UNIT):
                file += part
                require_few_bytes(len(file), most_bytes)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {FETCH_SECONDS} s")
        return bytes(file)


class _AllowedRedirects(urllib.request.HTTPRedirectHandler):
    """Follows a redirect only to an allowed host."""

    def __init__(self, access: ImageAccess) -> None:
        self._access = access

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # or its body would be read, however long
        self._access.require_allowed(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def require_few_bytes(count: int, most: int) -> None:
    if count > most:
        raise InputError(f"its file is larger than the limit of {most} bytes (max_image_bytes).")


def _from_data_url(url: str, most_bytes: int) -> bytes:
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InputError("its data URL must have the form data:image/png;base64,DATA.")
    text = "".join(text.split()).rstrip("=")  # some encoders break lines, and some leave out the padding
    require_few_bytes(len(text) * 3 // 4, most_bytes)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise InputError("its data URL is not valid base64.") from error
