"""Writes a job's results in input order, and loses none that had finished when the job was killed.

A result that finishes before its turn waits in memory, and in a journal beside the output file. The journal's first
line holds its format version and the job's settings, and each later one an index and that prompt's result.
"""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from optimum_gen.errors import InputError
from optimum_gen.folders import require_writable, write_atomically
from optimum_gen.jobs.fields import Record

JOURNAL_VERSION = 1
# Many readers of JSON Lines take these for line breaks.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Result = dict[str, Any]


def heading(record: Record) -> Result:
    """The part of a result that says which record it answers."""
    return {"id": record.id, "prompt": record.prompt} | ({"messages": record.messages} if record.messages else {})


def encode(value: object) -> bytes:
    return (json.dumps(value, ensure_ascii=False).translate(LINE_BREAKS) + "\n").encode(errors="backslashreplace")


class Output:
    """Takes results in any order, and hands them to its listeners in input order."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Result], None]] = []
        self.errors = 0
        self._written = 0
        self._early: dict[int, Result] = {}

    def __len__(self) -> int:
        return self._written + len(self._early)

    def __contains__(self, index: int) -> bool:
        return index < self._written or index in self._early

    def add(self, index: int, result: Result) -> None:
        self.errors += "error" in result
        self._early[index] = result
        self.release()

    def release(self) -> None:
        """Pass on every result whose turn has come."""
        while self._written in self._early:
            for listener in self.listeners:
                listener(self._early[self._written])
            del self._early[self._written]
            self._written += 1

    def finish(self) -> None:
        """Every result has been added."""


class OutputFile(Output):
    def __init__(self, path: Path, records: Iterable[Record], settings: Mapping[str, Any], resume: bool) -> None:
        """With `resume`, what an earlier run left is checked against `records` and `settings`, and kept."""
        super().__init__()
        require_writable(path)
        self.path, self._journal_path = path, path.with_name(path.name + ".pending")
        self._settings = json.loads(encode(settings))
        self._is_new = not path.exists()
        with _explaining(path), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(path.open("a+b", buffering=0))
            self._lock()
            kept_bytes = self._take_over(records, resume) if self._holds_results() else 0
            self._start_journal()
            self._file.truncate(kept_bytes)
            self._journal = stack.enter_context(self._journal_path.open("ab", buffering=0))
            self._files = stack.pop_all()
        self.listeners.append(lambda result: _append(self._file, result, path))

    def add(self, index: int, result: Result) -> None:
        if index != self._written:
            _append(self._journal, {"index": index, "result": result}, self._journal_path)
        super().add(index, result)

    def finish(self) -> None:
        with _explaining(self.path):
            os.fsync(self._file.fileno())
            self._journal_path.unlink(missing_ok=True)

    def close(self) -> None:
        if not len(self):  # the job ended before its first result, and should leave nothing in the next one's way
            self._journal_path.unlink(missing_ok=True)
            if self._is_new:
                self.path.unlink(missing_ok=True)
        self._files.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another job is writing {self.path}.") from error
        except OSError:
            pass  # some network file systems have no locks

    def _holds_results(self) -> bool:
        """A journal counts only beside its file: deleting the file is how people start afresh."""
        if self._is_new:
            return False
        return bool(self.path.stat().st_size or list(itertools.islice(self._journal_lines(), 1, 2)))

    def _take_over(self, records: Iterable[Record], resume: bool) -> int:
        """Reads what an earlier run left, and returns the size of the file's whole lines."""
        if not resume:
            raise InputError(f"{self.path} exists. Pass --resume to continue it, or choose another --output_file.")
        journal = self._journal_lines()
        if header := next(journal, None):
            self._check_settings(header)
        kept_bytes = self._read_results(iter(records))
        for entry in journal:
            if not isinstance(entry.get("index"), int) or not isinstance(entry.get("result"), dict):
                raise self._damaged_journal()
            if entry["index"] >= self._written:
                self._early[entry["index"]] = entry["result"]
        answered = (_answers(self._early[at], record) for at, record in enumerate(records) if at in self._early)
        if sum(answered) < len(self._early):
            raise self._other_input(f"{self._journal_path.name} holds results for other prompts")
        self.errors += sum("error" in result for result in self._early.values())
        return kept_bytes

    def _read_results(self, records: Iterator[Record]) -> int:
        kept_bytes = 0
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                record, result = next(records, None), _parse(line)
                if record is None:
                    raise self._other_input(f"it has more lines than the {number - 1} prompts")
                is_whole = line.endswith(b"\n")
                if not _answers(result, record) and (is_whole or not _is_torn(line, record)):
                    raise self._other_input(f"its line {number} is no result for prompt {number} (id {record.id!r})")
                if is_whole:
                    kept_bytes, self._written = kept_bytes + len(line), number
                    self.errors += "error" in result
                elif result:  # it lacks only its line break
                    self._early[self._written] = result
        return kept_bytes

    def _check_settings(self, header: Mapping[str, Any]) -> None:
        if header.get("format_version") != JOURNAL_VERSION or not isinstance(header.get("settings"), dict):
            raise self._damaged_journal()
        for name, before in header["settings"].items():
            if (now := self._settings.get(name, before)) != before:
                raise InputError(
                    f"{self.path} was begun with {name} {before!r}, and this run has {now!r}. "
                    "Resume with the same settings, or choose another --output_file."
                )

    def _journal_lines(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self._journal_path.open("rb") as lines:
            for line in lines:
                if entry := _parse(line):
                    yield entry
                elif line.endswith(b"\n"):
                    raise self._damaged_journal()

    def _start_journal(self) -> None:
        header = {"format_version": JOURNAL_VERSION, "settings": self._settings}
        entries = [{"index": index, "result": result} for index, result in self._early.items()]
        write_atomically(self._journal_path, b"".join(map(encode, [header, *entries])).decode())

    def _other_input(self, cause: str) -> InputError:
        return InputError(f"Cannot resume {self.path}, which belongs to other input: {cause}.")

    def _damaged_journal(self) -> InputError:
        return InputError(
            f"{self._journal_path} is damaged, or from another version. Delete it to redo the few results that it held."
        )


def _parse(line: bytes) -> Result:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _answers(result: Result, record: Record) -> bool:
    is_result = "finish_reason" in result or "error" in result
    return is_result and all(result.get(name) == value for name, value in heading(record).items())


def _is_torn(line: bytes, record: Record) -> bool:
    """Whether this is the start of the line that we would write. Anything else is someone's data."""
    start = encode(heading(record)).removesuffix(b"}\n") + b", "
    return not _parse(line) and line[: len(start)] == start[: len(line)]


def _append(file: IO[bytes], value: object, path: Path) -> None:
    data = encode(value)
    with _explaining(path):
        while data:
            data = data[file.write(data) :]


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. What was written is kept for --resume.") from error
