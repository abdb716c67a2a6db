"""The rows of CSV and TSV files. Every cell stays text."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from optimum_gen.files.text import TextFile
from optimum_gen.jobs.cells import count_filled, read_cells
from optimum_gen.jobs.fields import listing, normal_name
from optimum_gen.jobs.lines import Malformed, lines_of
from optimum_gen.jobs.table_header import NO_DELIMITER, find_header

logger = logging.getLogger(__name__)

SAMPLE_LINES = 200
BLANK_IS_A_VALUE = ("end_strings", "stop")


def table_rows(
    file: TextFile, column_name: str | None, spell: Callable[[str], str] = normal_name
) -> Iterator[tuple[int, Any]]:
    """Each row's line, and its cells by their columns' names, as `spell` writes those."""
    sample = list(itertools.islice(lines_of(file), SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return
    header = find_header(sample, file.name, column_name)
    if any(re.search(r"\w", line) for line in sample[: header.line - 1]):
        logger.warning("The header of %s is on line %d. What is above it is skipped.", file.name, header.line)
    names = [spell(cell) for cell in header.cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Malformed(header.line, f"the header names a column twice: {listing(twice)}")

    delimiter = header.delimiter if len(names) > 1 else NO_DELIMITER
    is_spaced = f"{delimiter} " in sample[header.line - 1]
    lines = itertools.islice(lines_of(file), header.line - 1, None)
    for line, cells in read_cells(lines, header.line, delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
        if not count_filled(cells) or (cells == header.cells and header.width > 1) or line == header.line:
            continue
        if count_filled(cells[len(names) :]):
            cause = f"it has {len(cells)} cells and the header has {len(names)}. Quote text that holds {delimiter!r}"
            yield line, Malformed(line, cause)
        else:
            padded = itertools.zip_longest(names, cells, fillvalue="")
            yield (
                line,
                {name: cell if cell.strip() or name in BLANK_IS_A_VALUE else "" for name, cell in padded if name},
            )
