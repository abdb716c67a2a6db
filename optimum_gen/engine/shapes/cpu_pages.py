"""The shapes for a pool of pages on a CPU."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from optimum_gen.cache.pages import count_listed
from optimum_gen.engine.shapes.base import CAPACITY_UNIT, BackendName
from optimum_gen.engine.shapes.paged import PagedShapes
from optimum_gen.engine.shapes.shape import Shape, Span, decode_kind, ladder, power_of_two, round_up

LONGEST_WALKED_QUERY = 16  # with more tokens a row, a mask as long as the page table would cost too much
SHORTEST_WALKED_CONTEXT = 4096  # a kernel that walks the pages skips padding, so its masks need few lengths


@dataclass(frozen=True, kw_only=True)
class CpuPageShapes(PagedShapes):
    """The shapes for pages on a device where a new shape costs next to nothing, and padding costs its full share."""

    walks: bool = False  # the device has a kernel that attends to the pages where they lie

    def most_listed(self, capacity: int) -> int:
        return self.max_rows * capacity if self.walks else super().most_listed(capacity)

    def gathered_positions(self, capacity: int) -> int:
        return 0 if self.walks else super().gathered_positions(capacity)

    @functools.cached_property
    def row_rungs(self) -> list[int]:
        rungs = {rows for power in range(self.max_rows.bit_length()) for rows in (1 << power, 3 << power)}
        return [*sorted(rows for rows in rungs if rows < self.max_rows), self.max_rows]

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, tables: Sequence[list[int]] = ()) -> Shape:
        if self.walks:
            context_len = self._whole_pages(max(power_of_two(length), SHORTEST_WALKED_CONTEXT), capacity)
        else:
            context_len = ladder(count_listed(tables), 1) * self.page_size
        return Shape(decode_kind(query_len), self.row_rung(len(tables)), query_len, context_len, capacity)

    def attention_backend(self, shape: Shape) -> BackendName:
        return "walked_page_table" if self._is_walked(shape.query_len) else super().attention_backend(shape)

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """None, since there is nothing to prepare."""
        return []

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        return set()

    @property
    def _brief_chunk(self) -> int:
        return max(self.prefill_chunk // 2, 1)

    def _is_walked(self, query_len: int) -> bool:
        return self.is_unmasked or (self.walks and query_len <= max(LONGEST_WALKED_QUERY, self.draft_tokens + 1))

    def _whole_pages(self, length: int, capacity: int) -> int:
        return min(round_up(length, self.page_size), capacity)

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = self._laddered_query_len(span)
        if self._is_walked(query_len):
            keys, shortest = span.stop, SHORTEST_WALKED_CONTEXT
        else:
            keys, shortest = span.stop - self.first_key(span.start), CAPACITY_UNIT
        # Rows share a step only if they attend equally far, so short ones are padded more.
        is_padded_finely = query_len > LONGEST_WALKED_QUERY and not self.is_unmasked
        reach = round_up(keys, CAPACITY_UNIT) if is_padded_finely else power_of_two(keys)
        return Shape(span.kind, 1, query_len, self._whole_pages(max(reach, shortest), capacity), capacity)

    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        most = self._budget(shape.kind == "score", is_brief) // shape.query_len
        return [max(min(available, most), 1)]
