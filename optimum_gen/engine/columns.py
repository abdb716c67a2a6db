"""Pads a batch's rows into the lists of numbers that its step takes as input."""

from optimum_gen.cache.states import SPARE_STATES, idle_move
from optimum_gen.engine.batch import ON_DEVICE, Batch, Work
from optimum_gen.engine.page_pool import PagePool
from optimum_gen.engine.sampler import Sampler
from optimum_gen.engine.shapes import Shapes
from optimum_gen.layers.backends import BACKENDS, Columns, padded_rows


def token_columns(batch: Batch, sampler: Sampler, sampler_size: int) -> Columns:
    """The tokens and their positions, and what the step's kind needs beside them.

    Padding repeats a row's last token at its own position, so FP8 measurement sees only real values.
    """
    query_len, kind = batch.shape.query_len, batch.shape.kind
    works = _works(batch)
    on_device = {row for row, work in batch.rows.items() if work.tokens == [ON_DEVICE]}
    known = [work.tokens if work and row not in on_device else [] for row, work in enumerate(works)]
    columns = {
        "tokens": padded_rows(known, query_len),
        "positions": padded_rows(_positions(works), query_len),
        "lengths": [work.length if work else 1 for work in works],
    }
    if kind == "decode":
        cells = {row: sampler.cell(batch.picks[row], -1) for row in on_device}
        columns["sources"] = [cells.get(row, sampler.zero_cell) for row in range(len(works))]
    elif kind == "score":
        columns["targets"] = padded_rows([work.targets if work and work.targets else [] for work in works], query_len)
    elif kind == "prefill":
        columns |= last_column(batch)
        columns["spread"] = padded_rows([range(len(works))], sampler_size)
    return columns


def last_column(batch: Batch) -> Columns:
    """Where each row's last token lies among all the step's."""
    query_len = batch.shape.query_len
    offsets = [len(work.tokens) - 1 if work else 0 for work in _works(batch)]
    return {"last": [row * query_len + offset for row, offset in enumerate(offsets)]}


def adapter_columns(batch: Batch, numbers: dict[str | None, int]) -> Columns:
    """Each row's adapter. `numbers` always lists the base model, as None; where that is all, there is no column."""
    if len(numbers) <= 1:
        return {}
    return {"adapters": [numbers[work.request.adapter if work else None] for work in _works(batch)]}


def state_columns(batch: Batch, count: int) -> Columns:
    """Where each row's recurrent state comes from and goes to, in buffers that hand out `count` rows."""
    moves = [work.move if work and work.move else idle_move(count) for work in _works(batch)]
    return {"state_reads": [move.source for move in moves], "state_writes": [move.target for move in moves]}


def state_owner_column(batch: Batch, count: int) -> Columns:
    """For each row of those buffers, the step's row whose state goes there, or the count of rows if none does."""
    owners = [batch.shape.rows] * (count + SPARE_STATES)
    for row, work in batch.rows.items():
        assert work.move is not None
        owners[work.move.target] = row
    return {"state_owners": owners}


def attention_columns(batch: Batch, shapes: Shapes, pool: PagePool) -> Columns:
    """The rows' addresses in one pool of the KV cache, as the step's back end wants them."""
    works = _works(batch)
    tables = [pool.places(work.request.table) if work else [] for work in works]
    columns: Columns = {}
    if first_key := pool.first_key(batch.shape):
        columns["first_keys"] = [first_key(work.start) if work else 0 for work in works]
    backend = BACKENDS[shapes.attention_backend(batch.shape)]
    columns |= backend.columns(tables, _positions(works), pool.layout(batch.shape), columns.get("first_keys"))
    return {pool.prefix + name: values for name, values in columns.items()}


def _works(batch: Batch) -> list[Work | None]:
    """Each row's work, or None for an idle row."""
    return [batch.rows.get(row) for row in range(batch.shape.rows)]


def _positions(works: list[Work | None]) -> list[range]:
    return [range(work.start, work.stop) if work else range(0) for work in works]
