"""The rows of CSV and TSV files: finds the delimiter, the header and the column of prompts."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.files.text import TextFile
from optimum_gen.jobs.fields import RESERVED, listing, normal_name
from optimum_gen.jobs.lines import MAX_RECORD_CHARACTERS, TOO_LARGE, Malformed, lines_of

logger = logging.getLogger(__name__)

DELIMITERS = (",", ";", "\t", "|")
NO_DELIMITER = "\x1f"  # in a table of one column, a comma is part of the prompt
SAMPLE_LINES = 200
COLUMN_NAME = re.compile(r"[^\W_]+([_.][^\W_]+){0,3}")
USUAL_NAMES = {stem + plural for stem in ("prompt", "text", "question", "input", "instruction") for plural in ("", "s")}
NUMBER = re.compile(r"[\d\s.,:/%+-]*")

Row = tuple[int, list[str]]


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return _filled(self.cells)


def named_header(lines: list[str], column_name: str | None) -> Header | None:
    """The row that names the prompts' column. A title may do so too, but the header is wider."""
    wanted = {"prompt", "messages"} if column_name is None else {normal_name(column_name)}
    tables = {delimiter: _sample_rows(lines, delimiter) for delimiter in DELIMITERS}
    named = [
        Header(line, cells, delimiter)
        for delimiter, rows in tables.items()
        for line, cells in rows
        if wanted.intersection(map(normal_name, cells))
    ]
    if not named:
        return None
    first = min(named, key=lambda header: (header.line, -header.width))
    headers = [each for each in named if each.line == first.line or _heads_table(each, first, tables[each.delimiter])]
    return max(headers, key=lambda header: (header.width, -header.line, len(header.cells)))


def _heads_table(later: Header, first: Header, rows: list[Row]) -> bool:
    """Whether `first` may be a title. A prompt such as `def chat(model, messages, seed):` names the column too."""
    below = [len(cells) > 1 for line, cells in rows if line > later.line]
    return sum(below) > len(below) / 2 and (first.width == 1 or _is_header(later.cells))


def table_rows(file: TextFile, column_name: str | None) -> Iterator[tuple[int, Any]]:
    sample = list(itertools.islice(lines_of(file), SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return
    header = named_header(sample, column_name) or _guess_header(sample, file.name, column_name)
    if any(re.search(r"\w", line) for line in sample[: header.line - 1]):
        logger.warning("The header of %s is on line %d. What is above it is skipped.", file.name, header.line)
    names = [normal_name(cell) for cell in header.cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Malformed(header.line, f"the header names a column twice: {listing(twice)}")

    delimiter = header.delimiter if len(names) > 1 else NO_DELIMITER
    is_spaced = f"{delimiter} " in sample[header.line - 1]
    lines = itertools.islice(lines_of(file), header.line - 1, None)
    for line, cells in _rows(lines, header.line, delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
        if not _filled(cells) or (cells == header.cells and header.width > 1) or line == header.line:
            continue
        if _filled(cells[len(names) :]):
            cause = f"it has {len(cells)} cells and the header has {len(names)}. Quote text that holds {delimiter!r}"
            yield line, Malformed(line, cause)
        else:
            padded = itertools.zip_longest(names, cells, fillvalue="")
            yield (
                line,
                {
                    name: cell if cell.strip() or name in ("end_strings", "stop") else ""
                    for name, cell in padded
                    if name
                },
            )


def _guess_header(sample: list[str], name: str, column_name: str | None) -> Header:
    """For a table with no column of the expected name. Its one column of text is renamed `prompt`."""
    tables = {delimiter: _sample_rows(sample, delimiter) for delimiter in DELIMITERS}
    delimiter = max(tables, key=lambda each: _regularity(tables[each]))
    has_columns = _regularity(tables[delimiter]) > len(tables[delimiter]) * 2 / 3
    rows = tables[delimiter] if has_columns else _sample_rows(sample, NO_DELIMITER)
    if not rows:
        raise InputError(f"{name} has no header. Start it with a line that names its columns, such as: id,prompt")
    line, cells = _likeliest_header(rows)
    found = f"Line {line} names {listing(cell for cell in cells if cell.strip())}"
    if column_name is not None:
        raise InputError(f"{name} has no column {column_name!r} (see --column_name). {found}.")
    body = [row for number, row in rows if number > line]
    texts = [
        index
        for index, cell in enumerate(cells)
        if cell.strip() and normal_name(cell) not in RESERVED
        if not all(NUMBER.fullmatch("".join(row[index : index + 1])) for row in body)
    ]
    if len(texts) != 1 or not _is_header(cells):
        raise InputError(
            f"{name} has no column 'prompt'. {found}. Choose a column with --column_name or, if the file has no "
            "header, add one."
        )
    logger.info("The prompts of %s are in its column %r.", name, cells[texts[0]])
    return Header(line, ["prompt" if index == texts[0] else cell for index, cell in enumerate(cells)], delimiter)


def _likeliest_header(rows: list[Row]) -> Row:
    """The first of the fullest rows. Its first cell does not count, since pandas leaves that blank."""
    if any(_filled(cells[1:]) for _, cells in rows):
        return max(rows, key=lambda row: _filled(row[1][1:]))
    return next((row for row in rows if normal_name(row[1][0]) in USUAL_NAMES), rows[0])


def _is_header(cells: list[str]) -> bool:
    """A lone cell could as well be a short prompt, which would be lost, so it must be a name that people use."""
    names = [normal_name(cell) for cell in cells if cell.strip()]
    if len(names) == 1:
        return names[0] in USUAL_NAMES
    return all(COLUMN_NAME.fullmatch(name) and not NUMBER.fullmatch(name) for name in names)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(rows: list[Row]) -> int:
    """How many rows agree on a width of more than one cell."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _sample_rows(lines: list[str], delimiter: str) -> list[Row]:
    return [row for row in _rows(lines, 1, delimiter=delimiter, skipinitialspace=True) if _filled(row[1])]


def _rows(lines: Iterable[str], first_line: int, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    reader, line = csv.reader(lines, **dialect), first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        quotes = 'its quotes do not pair up. Put such text in quotes, and write each " inside it as ""'
        raise Malformed(line, TOO_LARGE if "field limit" in str(error) else quotes) from error
