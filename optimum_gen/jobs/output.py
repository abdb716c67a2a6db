"""Writes a job's results in input order, and loses none that had finished when the job was killed.

A result that finishes before its turn waits in memory, and in a journal beside the output file. The journal's first
line holds its format version and the job's `Origin`, and each later one an index and that prompt's result. When the
job ends, the first line moves to a file of its own.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NoReturn

from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_writable, write_atomically
from optimum_gen.jobs import origin
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.origin import Origin

JOURNAL_VERSION = 1
# Many readers of JSON Lines take these for line breaks.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Result = dict[str, Any]


def heading(record: Record) -> Result:
    """The part of a result that says which record it answers."""
    if record.call is not None:
        return {"id": record.call.result_id(record.id), "custom_id": record.id}
    return {"id": record.id, "prompt": record.prompt} | ({"messages": record.messages} if record.messages else {})


def encode(value: object) -> bytes:
    """One line. JSON has no NaN or infinity, so they become null. A dataset's dates become text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        return encode(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
    return (text.translate(LINE_BREAKS) + "\n").encode(errors="backslashreplace")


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
        self.errors += _has_failed(result)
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
    """What an earlier run left stays as it is until this one has a result to write."""

    def __init__(
        self,
        path: Path,
        records: Iterable[Record],
        settings: Mapping[str, Any],
        resume: bool,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """With `resume`, earlier results are checked and kept. `defaults` stand for settings that they do not name."""
        super().__init__()
        require_writable(path)
        self.path = path
        self._journal_path, self._origin_path = (path.with_name(path.name + end) for end in (".pending", ".origin"))
        self._before, self._now = Origin(), Origin(_parse(encode(settings)), own_settings=origin.checksums(records))
        self._is_new, self._kept_bytes = not path.exists(), 0
        self._journal: IO[bytes] | None = None
        with _explaining(path), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(path.open("a+b", buffering=0))
            self._lock()
            if not self._holds_results():
                self._journal_path.unlink(missing_ok=True)
                self._origin_path.unlink(missing_ok=True)
            elif resume:
                self._take_over(records, _parse(encode(defaults or {})))
            else:
                raise InputError(f"{path} exists. Pass --resume to continue it, or choose another --output_file.")
            self._files = stack.pop_all()
        self.listeners.append(self._write)

    def check_model(self, fingerprint: Mapping[str, Any]) -> None:
        """Refuse to continue another model's results, and record this one with the new ones."""
        self._now.fingerprint = dict(fingerprint)
        self._now.unchecked = self._before.unchecked if self._before.fingerprint else len(self)
        origin.check_model(self.path, self._before, self._now)

    def add(self, index: int, result: Result) -> None:
        journal = self._begin()
        if index != self._written:
            _append(journal, {"index": index, "result": result}, self._journal_path)
        super().add(index, result)

    def finish(self) -> None:
        with _explaining(self.path):
            os.fsync(self._file.fileno())
            if (header := next(self._journal_lines(), {})).get("fingerprint"):
                write_atomically(self._origin_path, encode(header | {"first_result": self._first_result()}).decode())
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

    def _take_over(self, records: Iterable[Record], defaults: Mapping[str, Any]) -> None:
        journal = self._journal_lines()
        if header := next(journal, None):
            self._before = _read_origin(header) or self._refuse_journal()
        elif self._origin_path.exists():
            header = _parse(self._origin_path.read_bytes())
            if header.get("first_result") == self._first_result():  # or else the file was replaced
                self._before = _read_origin(header) or Origin()
        origin.check_settings(self.path, self._before, self._now, defaults)
        self._kept_bytes = self._read_results(iter(records))
        for entry in journal:
            if not isinstance(entry.get("index"), int) or not isinstance(entry.get("result"), dict):
                self._refuse_journal()
            if entry["index"] >= self._written:
                self._early[entry["index"]] = entry["result"]
        answered = (_answers(self._early[at], record) for at, record in enumerate(records) if at in self._early)
        if sum(answered) < len(self._early):
            raise self._other_input(f"{self._journal_path.name} holds results for other prompts")
        self.errors += sum(map(_has_failed, self._early.values()))
        origin.check_own_settings(self.path, self._before, records, is_done=self.__contains__)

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
                    self.errors += _has_failed(result)
                elif result:  # it lacks only its line break
                    self._early[self._written] = result
        return kept_bytes

    def _first_result(self) -> int:
        with self.path.open("rb") as lines:
            return zlib.crc32(lines.readline().rstrip())

    def _journal_lines(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self._journal_path.open("rb") as lines:
            for line in lines:
                if entry := _parse(line):
                    yield entry
                elif line.endswith(b"\n"):
                    self._refuse_journal()

    def _write(self, result: Result) -> None:
        self._begin()
        _append(self._file, result, self.path)

    def _begin(self) -> IO[bytes]:
        """The journal. The first call starts it afresh, and drops a torn last line of the results."""
        if self._journal is None:
            header = {"format_version": JOURNAL_VERSION} | dataclasses.asdict(self._now)
            entries = [{"index": index, "result": result} for index, result in self._early.items()]
            write_atomically(self._journal_path, b"".join(map(encode, [header, *entries])).decode())
            with _explaining(self.path):
                self._file.truncate(self._kept_bytes)
                self._journal = self._files.enter_context(self._journal_path.open("ab", buffering=0))
        return self._journal

    def _other_input(self, cause: str) -> InputError:
        return InputError(f"Cannot resume {self.path}, which belongs to other input: {cause}.")

    def _refuse_journal(self) -> NoReturn:
        raise InputError(
            f"{self._journal_path} is damaged, or from another version. Delete it to redo the few results that it held."
        )


def _read_origin(header: Mapping[str, Any]) -> Origin | None:
    """None if it is damaged."""
    empty = dataclasses.asdict(Origin())
    fields = {name: header.get(name, default) for name, default in empty.items()}
    is_whole = "settings" in header and all(type(fields[name]) is type(empty[name]) for name in empty)
    return Origin(**fields) if is_whole and header.get("format_version") == JOURNAL_VERSION else None


def _parse(line: bytes) -> Result:
    try:
        value = json.loads(line, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _has_failed(result: Result) -> bool:
    return result.get("error") is not None


def _answers(result: Result, record: Record) -> bool:
    is_result = "finish_reason" in result or "error" in result
    written = _parse(encode(heading(record))) if record.messages else heading(record)  # a chat may hold NaN
    return is_result and all(result.get(name) == value for name, value in written.items())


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
