"""The decode steps that a card has graphs for. Costs are counted in pages that are attended in place."""

import functools
from typing import NamedTuple

from optimum_gen.engine.shapes.shape import Shape, decode_kind

SHORTEST_LIST = 8  # pages
SHORT_LIST = 128  # pages. Steps of few rows go no further, since more rows then cost little beside the pages
FEW_ROWS, MANY_ROWS = 4, 32
WEIGHTS = 512  # what a model's weights cost, at the low end. Padding is judged against them and the pages together
GATHERED_PAGE = 3  # it is read, written and read again
ROWS_PER_PAGE = 20  # this many rows' scores for a shared page cost as much as one more page
CLOSEST_RUNGS = 48  # pages
FINEST_GROWTH = 1 / 32  # of a step's cost, from one rung to the next
FEWEST_RUNGS, MOST_RUNGS = 20, 48  # bounds on the finest ladder's limit, which otherwise is one rung for each row
GATHERED_COARSENESS = 4
DRAFT_COARSENESS = 4


class Ladder(NamedTuple):
    """The slices that go with one length of the list of shared pages."""

    shared: int
    coarseness: int  # how many times further apart its rungs are than the finest
    most_per_row: int | None = None  # pages. Beside more, a longer shared list makes little difference


LADDERS = (Ladder(0, 1), Ladder(16, 2), Ladder(64, 4), Ladder(256, 8))
# Many rows mostly share one system prompt, and padding its list costs each of them scores.
LADDERS_FOR_MANY_ROWS = (Ladder(0, 1), Ladder(16, 1), Ladder(24, 2, 12), Ladder(36, 2, 12), *LADDERS[2:])


class Pool(NamedTuple):
    """What the ladders depend on. Sizes are in pages."""

    row_rungs: tuple[int, ...]
    page_size: int
    capacity: int  # in tokens
    pages: int  # that can be handed out
    most_listed: int


class Demand(NamedTuple):
    """What one step's rows attend to, in pages."""

    rows: int
    distinct: int
    shared: int  # that have several readers
    listed: int  # with each counted once for every reader

    def fits(self, shape: Shape, page_size: int) -> bool:
        if self.rows > shape.rows:
            return False
        if not shape.in_place:
            return self.listed * page_size <= shape.context_len
        # The slice begins with the scratch page.
        return (self.distinct + 1) * page_size <= shape.context_len and self.shared * page_size <= shape.shared_len


@functools.lru_cache(maxsize=64)
def decode_shapes(pool: Pool, query_len: int) -> list[Shape]:
    """The steps in order of preference: those in place by their cost, then those that gather whatever is shared."""
    size, max_rows = pool.page_size, pool.row_rungs[-1]
    plain = Shape(decode_kind(query_len), max_rows, query_len, 0, pool.capacity)
    for_drafts = 1 if query_len == 1 else DRAFT_COARSENESS
    in_place = []
    for rows in pool.row_rungs:
        longest = min(rows * pool.capacity // size, pool.pages) + 1
        is_few = rows < max_rows and rows <= FEW_ROWS
        if is_few:
            longest = min(longest, SHORT_LIST + 1)
        for shared, coarseness, most_per_row in _ladders(pool, rows, query_len):
            shortest = max(SHORTEST_LIST, rows * (2 if rows >= MANY_ROWS else 4), 4 * shared) * for_drafts
            coarseness *= for_drafts * (1 if rows == max_rows else 2)
            most = longest if most_per_row is None else min(longest, rows * most_per_row)
            shape = plain._replace(rows=rows, in_place=True, shared_len=shared * size)
            rungs = _rungs(shortest, most, coarseness, max_rows)
            in_place += [shape._replace(context_len=pages * size) for pages in rungs]
    in_place.sort(key=lambda shape: _cost(shape, size))
    if max_rows == 1:
        return in_place
    gathered = _rungs(SHORT_LIST * for_drafts // 2, pool.most_listed, GATHERED_COARSENESS * for_drafts, max_rows)
    return in_place + [plain._replace(context_len=pages * size) for pages in gathered]


def _ladders(pool: Pool, rows: int, query_len: int) -> list[Ladder]:
    """The ladders for this count of rows. Only plain steps of the most rows have them all."""
    is_most = rows == pool.row_rungs[-1]
    if rows == 1 or (rows <= FEW_ROWS and not is_most):
        return [LADDERS[0]]
    ladders: tuple[Ladder, ...] = LADDERS[:2]
    if is_most and query_len == 1:
        ladders = LADDERS_FOR_MANY_ROWS if rows >= MANY_ROWS else LADDERS
    # Every row has scores for every shared page. Beyond two whole sequences, the sharing groups are many and small.
    most = min(2 * pool.capacity // pool.page_size, pool.pages)
    shorter = [ladder for ladder in ladders if ladder.shared < most]
    longer = [Ladder(most, ladder.coarseness) for ladder in ladders if ladder.shared >= most]
    return shorter + longer[:1]


def _rungs(shortest: int, longest: int, coarseness: int, max_rows: int) -> list[int]:
    """Counts of pages. They double while they are small, and then rise by a fixed share of a step's cost."""
    most_rungs = min(max(max_rows, FEWEST_RUNGS), MOST_RUNGS)
    growth = max(1 + FINEST_GROWTH, (1 + longest / WEIGHTS) ** (1 / most_rungs)) ** coarseness - 1
    rungs: list[int] = []
    pages = shortest
    while True:
        gap = min(pages * max(coarseness // 4, 1), max(CLOSEST_RUNGS * coarseness, int((WEIGHTS + pages) * growth)))
        if pages + gap // 2 >= longest:  # a rung just short of the last would be wasted
            return [*rungs, longest]
        rungs.append(pages)
        pages += gap


def _cost(shape: Shape, page_size: int) -> float:
    """A row's share of the layers' activations is taken as one page."""
    per_shared_page = GATHERED_PAGE + shape.rows * shape.query_len / ROWS_PER_PAGE
    return (shape.context_len + shape.shared_len * per_shared_page) / page_size + shape.rows
