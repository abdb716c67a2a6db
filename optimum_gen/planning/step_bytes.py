"""The bytes that a decode step moves on one card, beside the least possible.

They follow the stand-in's meter for products and gathers, and leave out its small items.
"""

from typing import NamedTuple

from optimum_gen.cache.specs import KeyValue, Latent
from optimum_gen.cache.states import is_worth_advancing_all
from optimum_gen.engine.shapes import Shape, Shapes
from optimum_gen.engine.shapes.card_decode import GATHERED_PAGE
from optimum_gen.model.family import Architecture, AttentionKind
from optimum_gen.planning.footprint import Footprint

# How often a value crosses between the card's memory and its processors.
WIDENED_PASSES = 2  # a dequantized weight is written, and a product reads it
LEAST_STATE_PASSES = 2  # it is read and written
STATE_PASSES = 3.3  # a product reads it too. The fraction is for the convolution and the token's own terms
GATHERED_STATE_PASSES = STATE_PASSES + 4  # and it is copied there and back
SCORE_PASSES = 4  # a product writes it, the softmax reads and writes it, and a product reads it
QUERY_PASSES = 7  # for each page, a query is gathered and read, and its partial result is written, cleaned and merged


class StepBytes(NamedTuple):
    moved: float
    least: float

    @property
    def ratio(self) -> float:
        return self.moved / self.least


def step_bytes(
    architecture: Architecture, whole: Footprint, own: Footprint, shapes: Shapes, capacity: int, length: int
) -> StepBytes:
    """For a full batch whose sequences have `length` tokens, and share no pages.

    `whole` is the model on one rank. At the least a rank reads an even share of it, even of what all ranks hold.
    """
    tables = _page_tables(shapes, capacity, length)
    rows, shape = len(tables), shapes.decode_shape(length, capacity, tables=tables)
    least = _weights(architecture, whole, rows) / own.shard.ranks + rows * LEAST_STATE_PASSES * own.state_per_text
    moved = _weights(architecture, own, rows) + WIDENED_PASSES * own.widened_weights + rows * own.activations_per_token
    if is_worth_advancing_all(shape.rows, shapes.states):
        moved += STATE_PASSES * own.states(shapes)
    else:
        moved += GATHERED_STATE_PASSES * shape.rows * own.state_per_text
    for kind, owner in zip(architecture.layers, architecture.cache_owners, strict=True):
        if isinstance(kind.state, KeyValue | Latent):
            least += rows * min(length, kind.window or length) * own.cache_per_position[owner]
            moved += _attention(kind, own, owner, shapes, shape)
    return StepBytes(moved, least)


def _page_tables(shapes: Shapes, capacity: int, length: int) -> list[list[int]]:
    pages = shapes.pages_for(length)
    if shapes.window:
        pages -= max(length - shapes.window, 0) // shapes.page_size
    # Sequences that a pool cannot hold together would take turns.
    rows = max(min(shapes.max_rows, shapes.pool_pages(capacity) // pages), 1)
    return [list(range(1 + row * pages, 1 + (row + 1) * pages)) for row in range(rows)]


def _weights(architecture: Architecture, own: Footprint, rows: int) -> float:
    """An expert counts by its chance of being chosen by some row, if all are equally likely."""
    if (mixture := architecture.mixture) is None:
        return own.weights_read
    share = mixture.top_k / mixture.experts
    return own.weights_read + own.expert_weights * (1 - (1 - share) ** rows - share)


def _attention(kind: AttentionKind, own: Footprint, owner: int, shapes: Shapes, shape: Shape) -> float:
    """One layer's. It reads every position of the step's padded shape."""
    shard = kind.state.shard(own.shard)
    heads, query_width, cached = len(shard.own_heads), shard.head_dim, own.cache_per_position[owner]
    reads = 1
    if isinstance(kind.state, Latent):  # it serves as the keys, and again as the values
        reads, query_width = 2, kind.state.width
    scores = SCORE_PASSES * heads * own.element_size
    if shapes.has_slots:
        return shape.rows * shape.context_len * (reads * cached + scores)
    if kind.window and shapes.layer_window:
        shape = shapes.windowed_shape(shape)
    if not shape.in_place:
        reads += GATHERED_PAGE - 1
    queries = QUERY_PASSES * heads * query_width * own.element_size / shapes.page_size
    return shape.context_len * (reads * cached + scores + queries)
