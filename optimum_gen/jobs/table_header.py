"""Finds a table's delimiter, its header and its column of prompts, from its first lines."""

import logging
import re
from collections import Counter
from typing import NamedTuple

from optimum_gen.errors import InputError
from optimum_gen.jobs.cells import Row, count_filled, read_cells
from optimum_gen.jobs.fields import RESERVED, USUAL_NAMES, listing, normal_name

logger = logging.getLogger(__name__)

DELIMITERS = (",", ";", "\t", "|")
NO_DELIMITER = "\x1f"  # in a table of one column, a comma is part of the prompt
COLUMN_NAME = re.compile(r"[^\W_]+([_.][^\W_]+){0,3}")
NUMBER = re.compile(r"[\d\s.,:/%+-]*")
KNOWN_NAMES = USUAL_NAMES | RESERVED

Tables = dict[str, list[Row]]  # the rows that are not blank, as each delimiter splits them


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return count_filled(self.cells)


def find_header(sample: list[str], file_name: str, column_name: str | None) -> Header:
    """The header of the table that starts with the lines `sample`. Only a title may stand above it."""
    header = named_header(sample, column_name)
    if header is None:
        return _guess_header(sample, file_name, column_name)
    if column_name is None and _count_known(header.cells) < 2 and any(map(_is_value, header.cells)):
        raise InputError(
            f"Line {header.line} of {file_name} may be a header or a row of data: {listing(header.cells)}. "
            "If it is the header, choose a column with --column_name. If the file has no header, add one."
        )
    return header


def named_header(lines: list[str], column_name: str | None) -> Header | None:
    """The header that names the prompts' column. A title may name it too, but the header is wider."""
    wanted = {"prompt", "messages"} if column_name is None else {normal_name(column_name)}
    tables = _split(lines)
    named = [
        Header(line, cells, delimiter)
        for delimiter, rows in tables.items()
        for line, cells in rows
        if wanted.intersection(map(normal_name, cells))
    ]
    headers = [header for header in named if _starts_table(header, tables)]
    return max(headers, key=lambda header: (header.width, -header.line, len(header.cells)), default=None)


def _starts_table(header: Header, tables: Tables) -> bool:
    """Whether all that is above this row is a title. Otherwise the row is data, whatever its cells say."""
    rows = tables[header.delimiter]
    above = [cells for line, cells in rows if line < header.line]
    below = [(line, cells) for line, cells in rows if line > header.line]
    if not above:
        return True
    if any(_is_plain_header(cells) for split in tables.values() for line, cells in split if line < header.line):
        return False
    is_set_apart = rows[len(above) - 1][0] < header.line - 1 and bool(below) and below[0][0] == header.line + 1
    has_lone_name = any(count_filled(cells) == 1 and _is_header(cells) for cells in above)

    if header.width == 1:  # a title is then as wide as a row
        if any(count_filled(cells) > 1 for _, cells in rows[: len(above)]) and _has_columns(rows):
            return False
        if has_lone_name:
            return is_set_apart and len(above) == 1
        return is_set_apart or len(above) == 1

    # A prompt such as `def chat(model, messages, seed):` splits into cells too, unlike the rows below it.
    if sum(len(cells) > 1 for _, cells in below) <= len(below) / 2:
        return False
    if has_lone_name and not _is_header(header.cells) and _count_known(header.cells[:1]) == 0:
        return False
    as_full = [cells for cells in above if _fullness(cells) >= _fullness(header.cells)]
    if not as_full:
        return True
    return _is_header(header.cells) and (_count_known(header.cells) > 1 or (is_set_apart and len(as_full) == 1))


def _guess_header(sample: list[str], name: str, column_name: str | None) -> Header:
    """For a table with no column of the expected name. Its one column of text is renamed `prompt`."""
    tables = _split(sample)
    delimiter = max(tables, key=lambda each: _regularity(tables[each]))
    if not _has_columns(tables[delimiter]):
        delimiter = NO_DELIMITER
        tables[delimiter] = _sample_rows(sample, delimiter)
    rows = tables[delimiter]
    if not rows:
        raise InputError(f"{name} has no header. Start it with a line that names its columns, such as: id,prompt")
    line, cells = _likeliest_header(tables, delimiter)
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


def _likeliest_header(tables: Tables, delimiter: str) -> Row:
    """The first of the fullest rows that have only a title above them."""
    rows = tables[delimiter]
    possible = [row for row in rows if _starts_table(Header(*row, delimiter), tables)]
    if any(_fullness(cells) for _, cells in rows):
        return max(possible, key=lambda row: _fullness(row[1]))
    return next((row for row in possible if _is_header(row[1])), rows[0])


def _is_header(cells: list[str]) -> bool:
    """A lone cell could as well be a short prompt, which would be lost, so it must be a name that people use."""
    names = [normal_name(cell) for cell in cells if cell.strip()]
    if len(names) == 1:
        return names[0] in USUAL_NAMES
    return all(COLUMN_NAME.fullmatch(name) and not NUMBER.fullmatch(name) for name in names)


def _is_plain_header(cells: list[str]) -> bool:
    """Several names, of which one is known. No title looks like that."""
    return count_filled(cells) > 1 and _is_header(cells) and _count_known(cells) > 0


def _is_value(cell: str) -> bool:
    """A number or a sentence."""
    text = cell.strip()
    return bool(text) and (text.isdecimal() or text.endswith((".", "?", "!")))


def _count_known(cells: list[str]) -> int:
    return len(KNOWN_NAMES.intersection(map(normal_name, cells)))


def _fullness(cells: list[str]) -> int:
    """The first cell does not count, since pandas leaves it blank in a header."""
    return count_filled(cells[1:])


def _has_columns(rows: list[Row]) -> bool:
    return _regularity(rows) > len(rows) * 2 / 3


def _regularity(rows: list[Row]) -> int:
    """How many rows agree on a width of more than one cell."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _split(lines: list[str]) -> Tables:
    return {delimiter: _sample_rows(lines, delimiter) for delimiter in DELIMITERS}


def _sample_rows(lines: list[str], delimiter: str) -> list[Row]:
    rows = read_cells(lines, 1, delimiter=delimiter, skipinitialspace=True)
    return [(line, cells) for line, cells in rows if count_filled(cells)]
