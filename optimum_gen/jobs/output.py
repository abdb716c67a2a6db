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
from optimum_gen.jobs.migration import SAMPLED
from optimum_gen.jobs.origin import Origin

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


class ResultWriter:
    """Takes results in any order, and hands them to its listeners in input order."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Result], None]] = []
        self.errors = 0
        self.cut = 0  # answers that ended at a token limit
        self._written = 0
        self._early: dict[int, Result] = {}

    def __len__(self) -> int:
        return self._written + len(self._early)

    def __contains__(self, index: int) -> bool:
        return index < self._written or index in self._early

    def add(self, index: int, result: Result) -> None:
        self._count(result)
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

    def _count(self, result: Result) -> None:
        self.errors += result.get("error") is not None
        self.cut += _is_cut(result)


def read_origin(path: Path) -> Origin:
    """What began the results in `path`. It is empty if there are none, or if nothing records that."""
    with _explaining(path):
        if not path.is_file() or not _holds_results(path):
            return Origin()
        journal = _journal_lines(path)
        header = next(journal, None)
        has_calls = "custom_id" in (_parse(_first_line(path)) or next(journal, {}).get("result") or {})
        if header:
            return Origin.from_header(header, has_calls) or _refuse_journal(path)
        header = _parse(_origin_path(path).read_bytes()) if _origin_path(path).exists() else {}
        is_its_own = header.get("first_result") == zlib.crc32(_first_line(path))  # or else the results were replaced
    return (is_its_own and Origin.from_header(header, has_calls)) or Origin()


class OutputFile(ResultWriter):
    """What an earlier run left stays as it is until this one has a result to write."""

    def __init__(self, path: Path, records: Iterable[Record], settings: Mapping[str, Any], resume: bool) -> None:
        """With `resume`, earlier results are checked and kept."""
        super().__init__()
        require_writable(path)
        self.path = path
        self._journal_path, self._origin_path = _journal_path(path), _origin_path(path)
        self._before, self._now = Origin(), Origin(_parse(encode(settings)), own_settings=origin.checksums(records))
        self._is_new, self._kept_bytes = not path.exists(), 0
        self._journal: IO[bytes] | None = None
        with _explaining(path), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(path.open("a+b", buffering=0))
            self._lock()
            if self._is_new or not _holds_results(path):
                self._journal_path.unlink(missing_ok=True)
                self._origin_path.unlink(missing_ok=True)
            elif resume:
                self._take_over(records)
            else:
                raise InputError(f"{path} exists. Pass --resume to continue it, or choose another --output_file.")
            self._files = stack.pop_all()
        self.listeners.append(self._write)

    def check_model(self, fingerprint: Mapping[str, Any], is_vouched: bool) -> None:
        """Refuse to continue another model's results, and record this one with the new ones."""
        if len(self):
            origin.check_model(self.path, self._before, fingerprint, is_vouched)
        self._now.fingerprint = {name: value for name, value in fingerprint.items() if not name.startswith(SAMPLED)}

    def add(self, index: int, result: Result) -> None:
        journal = self._begin()
        if index != self._written:
            _append(journal, {"index": index, "result": result}, self._journal_path)
        super().add(index, result)

    def finish(self) -> None:
        with _explaining(self.path):
            os.fsync(self._file.fileno())
            if (header := next(_journal_lines(self.path), {})).get("fingerprint"):
                header["first_result"] = zlib.crc32(_first_line(self.path))
                write_atomically(self._origin_path, encode(header).decode(), beside=self.path)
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

    def _take_over(self, records: Iterable[Record]) -> None:
        self._before = before = read_origin(self.path)
        self._now = dataclasses.replace(before, settings=self._now.settings, own_settings=self._now.own_settings)
        origin.check_settings(self.path, before, self._now)
        self._kept_bytes = self._read_results(iter(records))
        for entry in itertools.islice(_journal_lines(self.path), 1, None):
            if not isinstance(entry.get("index"), int) or not isinstance(entry.get("result"), dict):
                _refuse_journal(self.path)
            if entry["index"] >= self._written:
                self._early[entry["index"]] = entry["result"]
        answered = (_answers(self._early[at], record) for at, record in enumerate(records) if at in self._early)
        if sum(answered) < len(self._early):
            raise self._other_input(f"{self._journal_path.name} holds results for other prompts")
        for result in self._early.values():
            self._count(result)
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
                    self._count(result)
                elif result:  # it lacks only its line break
                    self._early[self._written] = result
        return kept_bytes

    def _write(self, result: Result) -> None:
        self._begin()
        _append(self._file, result, self.path)

    def _begin(self) -> IO[bytes]:
        """The journal. The first call starts it afresh, and drops a torn last line of the results."""
        if self._journal is None:
            entries = [{"index": index, "result": result} for index, result in self._early.items()]
            lines = b"".join(map(encode, [self._now.to_header(), *entries]))
            write_atomically(self._journal_path, lines.decode(), beside=self.path)
            with _explaining(self.path):
                self._file.truncate(self._kept_bytes)
                self._journal = self._files.enter_context(self._journal_path.open("ab", buffering=0))
        return self._journal

    def _other_input(self, cause: str) -> InputError:
        return InputError(f"Cannot resume {self.path}, which belongs to other input: {cause}.")


def _journal_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.pending")


def _origin_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.origin")


def _holds_results(results: Path) -> bool:
    """A journal counts only beside its file: deleting the file is how people start afresh."""
    return bool(results.stat().st_size or list(itertools.islice(_journal_lines(results), 1, 2)))


def _first_line(results: Path) -> bytes:
    with results.open("rb") as lines:
        return lines.readline().rstrip()


def _journal_lines(results: Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), _journal_path(results).open("rb") as lines:
        for line in lines:
            if entry := _parse(line):
                yield entry
            elif line.endswith(b"\n"):
                _refuse_journal(results)


def _refuse_journal(results: Path) -> NoReturn:
    raise InputError(
        f"{_journal_path(results)} is damaged, or from another version. Delete it to redo the few results that it held."
    )


def _parse(line: bytes) -> Result:
    try:
        value = json.loads(line, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_cut(result: Result) -> bool:
    """For our own lines and for OpenAI's."""
    body = (result.get("response") or {}).get("body") or {}
    answers = [result, *body.get("choices", ())]
    return body.get("status") == "incomplete" or any(answer.get("finish_reason") == "length" for answer in answers)


def _answers(result: Result, record: Record) -> bool:
    is_result = not result.keys().isdisjoint(("finish_reason", "embedding", "error"))
    written = _parse(encode(heading(record))) if record.messages else heading(record)  # a chat may hold NaN
    is_same_id = str(result.get("id")) == str(written.pop("id"))  # a table's 7 is the same id as JSON's
    return is_result and is_same_id and all(result.get(name) == value for name, value in written.items())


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
