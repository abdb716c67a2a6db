"""Splits the lines of a table into cells."""

import csv
from collections.abc import Iterable, Iterator
from typing import Any

from optimum_gen.jobs.lines import MAX_RECORD_CHARACTERS, TOO_LARGE, Malformed

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def read_cells(lines: Iterable[str], first_line: int, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    reader, line = csv.reader(lines, **dialect), first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        quotes = 'its quotes do not pair up. Put such text in quotes, and write each " inside it as ""'
        raise Malformed(line, TOO_LARGE if "field limit" in str(error) else quotes) from error


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
