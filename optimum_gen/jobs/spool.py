"""A list that lives on disk, so that a job's size costs no memory."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from optimum_gen.errors import InputError

T = TypeVar("T")


class Spool(Generic[T]):
    """Holds `items` in a temporary file that has no name. It takes one reader at a time."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        try:
            for item in items:
                self._append(item)
        except BaseException:
            self._file.raw.close()  # type: ignore[attr-defined, unused-ignore]
            raise

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()

    def _append(self, item: T) -> None:
        try:
            pickle.dump(item, self._file)
            self._file.flush()
        except RecursionError as error:
            raise InputError(f"Record {self._count + 1} is nested too deeply.") from error
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"Cannot keep the prompts in {folder}: {error.strerror}. Set TMPDIR.") from error
        self._count += 1
