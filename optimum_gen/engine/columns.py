"""Pads a batch's rows into the lists of numbers that its step reads."""

from optimum_gen.cache.grid import CacheGrid
from optimum_gen.cache.pages import GONE, SCRATCH
from optimum_gen.cache.states import idle_move
from optimum_gen.engine.batch import ON_DEVICE, Batch, Work
from optimum_gen.engine.sampler import Sampler
from optimum_gen.engine.shapes import Shapes

Columns = dict[str, list[int]]  # a program's inputs by name. They travel as one tensor


def token_columns(batch: Batch, sampler: Sampler, sampler_size: int) -> Columns:
    """Padding repeats a row's last token at its own position, so FP8 measurement sees only real values."""
    query_len, kind, works = batch.shape.query_len, batch.shape.kind, _works(batch)
    unread = {row for row, work in batch.rows.items() if work.tokens == [ON_DEVICE]}
    columns = {
        "tokens": _joined(
            [work.tokens if work and row not in unread else [] for row, work in enumerate(works)], query_len
        ),
        "positions": _joined([_positions(work) for work in works], query_len),
        "lengths": [work.length if work else 1 for work in works],
    }
    if kind == "decode":
        cells = {row: sampler.cell(batch.picks[row], -1) for row in unread}
        columns["sources"] = [cells.get(row, sampler.zero_cell) for row in range(len(works))]
    elif kind == "score":
        columns["targets"] = _joined([(work and work.targets) or [] for work in works], query_len)
    elif kind == "prefill":
        columns |= last_column(batch)
        columns["spread"] = _joined([list(range(len(works)))], sampler_size)
    return columns


def last_column(batch: Batch) -> Columns:
    """Where each row's last token lies among all the step's."""
    query_len = batch.shape.query_len
    return {"last": [row * query_len + (len(work.tokens) - 1 if work else 0) for row, work in enumerate(_works(batch))]}


def adapter_columns(batch: Batch, numbers: dict[str | None, int]) -> Columns:
    """`numbers` always lists the base model, as None. Where that is all, a step has no such input."""
    return {"adapters": [numbers[work and work.request.adapter] for work in _works(batch)]} if len(numbers) > 1 else {}


def state_columns(batch: Batch, count: int) -> Columns:
    """For recurrent layers whose buffers hand out `count` rows."""
    moves = [(work and work.move) or idle_move(count) for work in _works(batch)]
    return {"state_reads": [move.source for move in moves], "state_writes": [move.target for move in moves]}


def window_columns(batch: Batch, shapes: Shapes) -> Columns:
    """Where each row begins to attend, in a step that skips the keys behind every layer's window."""
    if not shapes.skips_keys(batch.shape):
        return {}
    return {"first_keys": [shapes.first_key(work.start) if work else 0 for work in _works(batch)]}


def slot_columns(batch: Batch) -> Columns:
    """With a page for each text. Padding is written to its last position, which no text needs."""
    shape, works = batch.shape, _works(batch)
    columns = {"writes": _joined([_positions(work) for work in works], shape.query_len, shape.capacity - 1)}
    if not shape.decodes:
        columns["slots"] = [work.request.table.pages[0] if work else row for row, work in enumerate(works)]
    return columns


def page_columns(batch: Batch, grid: CacheGrid, is_listed: bool, first_keys: list[int] | None = None) -> Columns:
    """The pages go in one list for all rows, or in a table of equal rows."""
    shape, works, size = batch.shape, _works(batch), grid.page_size
    tables = [work.request.table.pages[: -(-work.stop // size)] if work else [] for work in works]
    writes = [
        [table[position // size] * grid.kv_heads * size + position % size for position in _positions(work)]
        for work, table in zip(works, tables, strict=True)
    ]
    columns, count = {"writes": _joined(writes, shape.query_len, SCRATCH)}, shape.context_len // size
    if not is_listed:
        if first_keys is not None:
            tables = [table[first // size :] for table, first in zip(tables, first_keys, strict=True)]
        # A mask lets a NaN through, so what stands in for a missing page is the row's own last one.
        own = [[table[-1] if page == GONE else page for page in table] if GONE in table else table for table in tables]
        return columns | {"pages": _joined(own, count)}
    listed = [
        (page, row, at * size) for row, table in enumerate(tables) for at, page in enumerate(table) if page != GONE
    ]
    listed += [(SCRATCH, shape.rows, 0)] * (count - len(listed))
    return columns | dict(zip(("pages", "owners", "starts"), map(list, zip(*listed, strict=True)), strict=True))


def _works(batch: Batch) -> list[Work | None]:
    return [batch.rows.get(row) for row in range(batch.shape.rows)]


def _positions(work: Work | None) -> list[int]:
    return list(range(work.start, work.stop)) if work else []


def _joined(rows: list[list[int]], query_len: int, padding: int | None = None) -> list[int]:
    """Each row is padded to `width`: by default with its last number, or 0."""
    joined: list[int] = []
    for row in rows:
        joined += row + ((row[-1:] or [0]) if padding is None else [padding]) * (query_len - len(row))
    return joined
