"""Finds files in a folder or on the Hub, and says why one cannot be had."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import responses
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import get_token, hf_hub_download, snapshot_download, try_to_load_from_cache

from optimum_gen.errors import InputError, first_line
from optimum_gen.loading.checkpoint import is_inside_folder, refuse_lfs_pointer

NO_GGUF = (
    "That format is not supported. Use the checkpoint that it was converted from, which its model card names as the "
    "base model, and add --quantize int4 or int8 to shrink it."
)
HUB_REFUSALS = {
    403: "The token may lack the permission, or the repository may be disabled.",
    429: "That is its rate limit: wait, or pass --token or set HF_TOKEN.",
}
ABSENT = object()  # stands for a file that a commit is known to lack
# Newer releases of the Hub's client keep the list of a commit's files, once they have downloaded a snapshot of it.
KEEPS_LISTINGS = hasattr(huggingface_hub, "get_cached_repo_tree")


@dataclass(repr=False, eq=False)  # a repr would show the token
class Repository:
    """The files of a local folder or a Hub repository. The Hub's cache locks each, so ranks may fetch together."""

    name: str
    revision: str = "main"
    token: str | None = None
    trust_remote_code: bool = False
    subfolder: str = ""

    def __post_init__(self) -> None:
        if not is_inside_folder(str(self.subfolder or "")):
            raise InputError(f"subfolder must be a path inside {self.name}; got {self.subfolder!r}.")
        self.subfolder = "/".join(Path(self.subfolder or "").parts)
        self.token = (self.token or "").strip() or None
        self._folder = Path(self.name) if self.name and Path(self.name).is_dir() else None
        if self._folder is None:
            self._refuse_single_file()
        self._snapshot: Path | None = None  # in the cache; every file must come from the same commit
        self._listing: set[str] | None = None  # that commit's files, where the cache knows them
        self._is_offline = False
        secret = self._secret = self.token or (None if self._folder else get_token())
        if secret and not (secret.isascii() and secret.isprintable() and " " not in secret):
            # HTTP libraries would quote it in their own error.
            raise InputError("The Hub token holds spaces or other characters that no token has. Copy it again.")

    def find(self, file: str) -> Path | None:
        with self.explaining(file):
            path = self._fetch(file) if self._folder is None else self._folder / self._within(file)
            if path is None or not path.is_file():
                return None
            refuse_lfs_pointer(path)
        return path

    def find_all(self, files: list[str]) -> list[Path]:
        """Several are fetched side by side, from the commit of those found before."""
        if self._snapshot and not self._is_offline and sum(self._cached(file) is None for file in files) > 1:
            self._download_together(files, self._snapshot.name)
        paths = {file: self.find(file) for file in files}
        if missing := [file for file in files if paths[file] is None]:
            raise self.lacking(", ".join(missing))
        return list(filter(None, paths.values()))

    def lacking(self, what: str) -> InputError:
        if self._is_offline:
            return InputError(f"The cache lacks {what} of {self.name}, and the Hub cannot be reached to fetch it.")
        return InputError(f"{self.name} lacks {what}. If its download was cut short, run that again.")

    def _refuse_single_file(self) -> None:
        """llama.cpp names a model by its file, or as REPOSITORY-GGUF:SIZE."""
        if re.search(r"\.gguf$|gguf:\w+$", self.name, re.IGNORECASE):
            raise InputError(f"{self.name} names a GGUF file. {NO_GGUF}")
        if Path(self.name).is_file():
            raise InputError(f"{self.name} is a file. Name the folder that holds it and its config.")

    def _refuse_gguf(self) -> None:
        """For a repository that lacks transformers' own files. One on the Hub is told by its name."""
        if self._folder is None and "gguf" in self.name.lower() and not self._is_offline:
            raise InputError(f"{self.name} lacks transformers' files, and by its name it holds GGUF files. {NO_GGUF}")
        if self._folder is not None and any((self._folder / self.subfolder).glob("*.gguf")):
            raise InputError(f"{self.name} holds its weights as GGUF files. {NO_GGUF}")

    def _hub_keywords(self) -> dict[str, Any]:
        access = {"token": self.token, "local_files_only": self._is_offline}
        return {"revision": self.revision, "subfolder": self.subfolder, **access}

    def _within(self, file: str) -> str:
        return Path(self.subfolder, file).as_posix()

    def _fetch(self, file: str) -> Path | None:
        if (cached := self._cached(file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(hf_hub_download(self.name, file, **self._hub_keywords()))
        except hub_errors.LocalEntryNotFoundError as error:
            if self._snapshot is not None and _hub_status(error) == 404:
                return None  # a mirror may leave out the header by which the Hub's client knows a missing file
            if self._snapshot is None or _hub_status(error) in range(400, 500):
                raise
            self._is_offline = True  # which spares every further file the client's retries
            return None
        except hub_errors.EntryNotFoundError:
            return None
        if self._snapshot is None:
            self._snapshot = path.parents[self._within(file).count("/")]
            self._listing = self._read_listing(self._snapshot.name)
        if not path.is_relative_to(self._snapshot):
            raise InputError(f"{self.name} changed on the Hub while it was being fetched. Run this again.")
        return path

    def _cached(self, file: str) -> object:
        """The file's path, a marker if the commit is known to lack it, or None if the cache cannot tell."""
        if self._snapshot is None:
            return None
        cached = try_to_load_from_cache(self.name, self._within(file), revision=self._snapshot.name)
        if cached is None and self._listing is not None and self._within(file) not in self._listing:
            return ABSENT
        return cached

    def _read_listing(self, commit: str) -> set[str] | None:
        """The commit's files, if the cache has their list. It spares a request for each file that the commit lacks."""
        if KEEPS_LISTINGS:
            with suppress(hub_errors.CachedRepoTreeNotFoundError):
                return {file.path for file in huggingface_hub.get_cached_repo_tree(self.name, revision=commit)}
        return None

    def keep_listing(self, cached_file: str) -> None:
        """Have the Hub's client keep the list of the commit's files for later runs. It downloads nothing else."""
        if KEEPS_LISTINGS and self._snapshot is not None and self._listing is None and not self._is_offline:
            self._download_together([cached_file], self._snapshot.name)

    def _download_together(self, files: list[str], commit: str) -> None:
        wanted = [glob.escape(self._within(file)) for file in files]
        with suppress(Exception):  # it does not say which file failed, and `find` will
            snapshot_download(self.name, revision=commit, allow_patterns=wanted, token=self.token)

    def has_cached(self, patterns: Iterable[str]) -> bool:
        """Whether the cache is known to hold every file of the commit that matches one of these patterns."""
        if self._snapshot is None or self._listing is None:
            return False
        folder = glob.escape(f"{self.subfolder}/") if self.subfolder else ""
        matches = (path for pattern in patterns for path in fnmatch.filter(self._listing, folder + pattern))
        return all((self._snapshot / path).is_file() for path in matches)

    def probe(self, file: str) -> Path | None:
        """For a file that few models have. A model that is in the cache must run while the Hub refuses to say."""
        with suppress(InputError):
            return self.find(file)
        return None

    def find_optional(self, file: str) -> Path | None:
        """For a file that a model may lack, but that changes the answer if it has one."""
        path = self.find(file)
        if path is None and self._is_offline and self._cached(file) is None:
            raise InputError(
                f"{file} of {self.name} is not in the cache, and the Hub cannot be reached to ask for it. "
                f"Run this once online or, if the model has no such file, name its folder: {self._snapshot}"
            )
        return path

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
            if "can't allocate memory" in str(error):
                raise
            message = self._hub_fault(error, what) or f"Cannot read {what} of {self.name}: {_gist(error)}"
            if self._secret is None:
                raise InputError(message) from error
            raise InputError(message.replace(self._secret, "***")) from None  # a traceback could quote the token

    def _hub_fault(self, error: Exception, what: str) -> str | None:
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on the Hub, then pass --token or set HF_TOKEN."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}."
        if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            is_deep = self.name.count("/") > 1 and self.name[0].isalnum()
            advice = "A folder of a repository goes in --subfolder." if is_deep else "A private model needs --token."
            return f"{self.name!r} is neither a local folder nor a model on the Hub. {advice}"
        if (status := _hub_status(error)) in HUB_REFUSALS or status in range(500, 600):
            advice = HUB_REFUSALS.get(status, "Try again later.")
            words = _hub_response(error).headers.get("X-Error-Message") or responses.get(status, "an error")
            return f"The Hub answered {status} ({words}) for {what} of {self.name}. {advice}"
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            return (
                f"{self.name!r} is not a local folder, is not in the cache, and could not be fetched from the Hub. "
                "Check the name, the network and, for a private or gated model, --token."
            )
        if status == 401:
            return f"The Hub did not accept the token for {self.name}. Check --token or HF_TOKEN."
        return None


def _hub_response(error: BaseException | None) -> Any:
    """The Hub's client and transformers report a refusal as a lack of connection, and keep it as the cause."""
    while error is not None:
        if isinstance(error, hub_errors.HfHubHTTPError) and error.response is not None:  # a wrapper may have none
            return error.response
        error = error.__cause__
    return None


def _hub_status(error: Exception) -> int:
    return getattr(_hub_response(error), "status_code", 0)


def _gist(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing or unknown."
    # The validation errors of transformers 5 end their first line with a colon, and give the reason on the next.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2]) if first_line(error).endswith(":") else first_line(error)
