"""Reads a prompt file as records, one at a time. It does not import torch."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.files.text import TextFile, open_text
from optimum_gen.jobs import json_rows
from optimum_gen.jobs.fields import Columns, Record, RecordMaker
from optimum_gen.jobs.lines import Malformed, lines_of, pieces_of
from optimum_gen.jobs.table_header import named_header
from optimum_gen.jobs.table_rows import table_rows

__all__ = ["Record", "read_records"]

SUFFIXES = (".txt", ".jsonl", ".json", ".csv", ".tsv")
MOST_FAULTS = 10
JSON_START = re.compile(r'\{\s*"|\[\s*[{"\]]')

Rows = Iterator[tuple[int, Any]]


def read_records(
    path: str, encoding: str | None = None, column_name: str | None = None, columns: Columns | None = None
) -> Iterator[Record]:
    """The records of a file or, for `-`, of standard input.

    At the first malformed one it looks on for more, and raises an InputError that gives their lines.
    """
    suffix = Path(path).suffix.lower().replace(".ndjson", ".jsonl")
    if suffix and suffix not in SUFFIXES:
        raise InputError(
            f"Cannot read {path}: a prompt file ends in {', '.join(SUFFIXES)}. "
            "Save it as one of those or, for Parquet and Arrow, use --dataset_name."
        )
    with open_text(path, encoding) as file:
        yield from make_records(_rows(file, suffix, column_name), file.name, column_name, columns)


def make_records(
    rows: Rows, name: str, column_name: str | None, columns: Columns | None, unit: str = "line"
) -> Iterator[Record]:
    """`unit` is what the rows' numbers count."""
    maker, faults, count = RecordMaker(column_name, columns or Columns()), list[Malformed](), 0
    try:
        for count, (line, row) in enumerate(rows, start=1):
            try:
                made = row if isinstance(row, Malformed) else maker.make(line, count, row)
            except InputError as error:
                made = Malformed(line, str(error))
            if isinstance(made, Malformed):
                faults.append(made)
                if len(faults) == MOST_FAULTS:
                    break
            elif not faults:
                yield made
    except Malformed as fault:  # one that leaves the rest unreadable
        faults.append(fault)
    if faults:
        more = ["There may be more."] if len(faults) == MOST_FAULTS else []
        raise InputError("\n".join([f"{name}, {unit} {fault}" for fault in faults] + more))
    if not count:
        raise InputError(f"There are no prompts in {name}.")


def json_file_rows(file: TextFile, suffix: str) -> Rows:
    return (json_rows.line_rows if _is_json_lines(_head(file), suffix) else json_rows.document_rows)(file)


def text_rows(file: TextFile) -> Rows:
    return ((number, line.rstrip("\n")) for number, line in enumerate(lines_of(file), start=1) if line.strip())


def _rows(file: TextFile, suffix: str, column_name: str | None) -> Rows:
    head = _head(file)
    if suffix in (".json", ".jsonl") or (not suffix and JSON_START.match(head)):
        yield from json_file_rows(file, suffix)
    elif suffix in (".csv", ".tsv") or column_name is not None:
        yield from table_rows(file, column_name)
    elif (header := named_header(head.split("\n")[:1], None)) and len(header.cells) > 1:
        raise InputError(f"{file.name} starts like a table's header. To read it as a table, pass --column_name.")
    else:
        yield from text_rows(file)


def _head(file: TextFile) -> str:
    """The first two lines that are not blank."""
    return "".join(itertools.islice((piece for piece in pieces_of(file) if piece.strip()), 2)).lstrip("\ufeff \t\n")


def _is_json_lines(head: str, suffix: str) -> bool:
    """People give either suffix to either layout, so the first line decides."""
    first = head.partition("\n")[0].strip()
    try:
        return not first.startswith("[") and json.loads(first) is not None
    except (ValueError, RecursionError):
        return suffix == ".jsonl" and first != "{"
