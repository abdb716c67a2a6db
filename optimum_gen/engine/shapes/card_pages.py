"""The shapes for a pool of pages on a card."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optimum_gen.cache.pages import GONE
from optimum_gen.engine.shapes.base import BackendName
from optimum_gen.engine.shapes.card_decode import Demand, Pool, decode_shapes
from optimum_gen.engine.shapes.card_prefill import CardPrefillShapes
from optimum_gen.engine.shapes.program_list import PAGE_SWAP, WINDOWED
from optimum_gen.engine.shapes.shape import Shape, in_warm_up_order

if TYPE_CHECKING:
    from optimum_gen.engine.warm_up import Workload


@dataclass(frozen=True, kw_only=True)
class CardPageShapes(CardPrefillShapes):
    """The shapes for pages on a device where each shape costs a graph. Its ladders are short."""

    @property
    def row_rungs(self) -> list[int]:
        powers = [4**power for power in range(self.max_rows.bit_length())]
        return [*(rows for rows in powers if rows < self.max_rows), self.max_rows]

    @property
    def draft_query_lens(self) -> list[int]:
        return super().draft_query_lens[-1:]

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, tables: Sequence[list[int]] = ()) -> Shape:
        readers = Counter(itertools.chain.from_iterable(tables))
        del readers[GONE]
        shared = sum(count > 1 for count in readers.values())
        return self._shape_for(Demand(len(tables), len(readers), shared, readers.total()), capacity, query_len)

    def attention_backend(self, shape: Shape) -> BackendName:
        return "in_place" if shape.in_place else super().attention_backend(shape)

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """Every shape that the requests can reach.

        Prefix caching and preemption can cut a sequence anywhere, so only their count and the longest matter.
        """
        counts = Counter(requests)
        most_rows = min(counts.total() * self.beams, self.max_rows)
        longest = max(prompt + new for prompt, new in counts)
        steps = self._chunk_shapes(False, most_rows, longest, capacity)
        for query_len in (1, *self.draft_query_lens):
            steps |= self._reachable_decodes(most_rows, self.pages_for(longest), capacity, query_len)
        return in_warm_up_order(steps)

    def _page_work(self, workload: "Workload") -> list[str]:
        names = [*super()._page_work(workload), PAGE_SWAP]
        return names + [WINDOWED + name for name in names if self.layer_window]

    def _decode_shapes(self, capacity: int, query_len: int) -> list[Shape]:
        sizes = self.page_size, capacity, self.pool_pages(capacity), self.most_listed(capacity)
        return decode_shapes(Pool(tuple(self.row_rungs), *sizes), query_len)

    def _shape_for(self, demand: Demand, capacity: int, query_len: int) -> Shape:
        return next(shape for shape in self._decode_shapes(capacity, query_len) if demand.fits(shape, self.page_size))

    def _reachable_decodes(self, most_rows: int, pages_per_row: int, capacity: int, query_len: int) -> set[Shape]:
        """The choice of a shape changes only where a demand outgrows one, so the demands just past each are tried."""
        shapes, size = self._decode_shapes(capacity, query_len), self.page_size
        rows = {1} | {shape.rows + 1 for shape in shapes if shape.rows < most_rows}
        distinct = {1} | {shape.context_len // size for shape in shapes if shape.in_place}
        shared = {0}
        if self.shares_prefixes or self.beams > 1:
            shared |= {shape.shared_len // size + 1 for shape in shapes}
        reached = set()
        for fewest_rows, num_distinct, num_shared in itertools.product(rows, distinct, shared):
            num_rows = min(self.row_rung(fewest_rows), most_rows)
            num_distinct = max(num_distinct, num_shared)
            most_listed = min(num_rows * pages_per_row, self.most_listed(capacity))
            fewest_listed = num_distinct + num_shared
            if (
                num_distinct > self.pool_pages(capacity)
                or fewest_listed > most_listed
                or (num_shared and num_rows == 1)
            ):
                continue
            demand = Demand(num_rows, num_distinct, num_shared, fewest_listed)
            first = self._shape_for(demand, capacity, query_len)
            last = self._shape_for(demand._replace(listed=most_listed), capacity, query_len)
            reached.update(shapes[shapes.index(first) : shapes.index(last) + 1])
        return reached
