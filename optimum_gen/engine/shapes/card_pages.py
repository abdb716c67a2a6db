"""The shapes for a pool of pages on a card."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from optimum_gen.engine.shapes.card_prefill import CardPrefillShapes
from optimum_gen.engine.shapes.shape import Shape, decode_kind, in_warm_up_order, power_of_two

SHORTEST_LIST = 8  # pages
SHORT_LIST = 128  # pages. Up to here a list is small beside the weights, and its rungs double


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

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, rows: int = 1, listed: int = 1) -> Shape:
        steps = _decode_shapes(self, capacity, query_len)
        return next(shape for shape in steps if shape.rows >= rows and shape.context_len >= listed * self.page_size)

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """Every shape that the requests can reach.

        Prefix caching and preemption can cut a sequence anywhere, so only their count and the longest matter.
        """
        counts = Counter(requests)
        most_rows = min(counts.total() * self.beams, self.max_rows)
        longest = max(prompt + new for prompt, new in counts)
        steps = self._chunk_shapes(False, most_rows, longest, capacity)
        for query_len in (1, *self.draft_query_lens):
            list_lengths = {shape.context_len // self.page_size for shape in _decode_shapes(self, capacity, query_len)}
            for rung in self.row_rungs:
                rows = min(rung, most_rows)
                most_pages = rows * self.pages_for(longest)
                for listed in list_lengths:
                    steps.add(self.decode_shape(0, capacity, query_len, rows, min(listed, most_pages)))
        return in_warm_up_order(steps)


@functools.lru_cache(maxsize=64)
def _decode_shapes(shapes: CardPageShapes, capacity: int, query_len: int) -> list[Shape]:
    """The decode steps, by rows and then by pages.

    Only the most rows go on to long lists, where padded rows cost little beside the pages.
    """
    longest = shapes.most_listed(capacity)
    rungs = _list_rungs(longest, query_len)
    steps = []
    fewer_rows = 0
    for rows in shapes.row_rungs:
        is_full = rows == shapes.max_rows
        most = longest if is_full else min(rows * shapes.pages_for(capacity), SHORT_LIST, longest)
        own = rungs[bisect.bisect_right(rungs, fewer_rows) : bisect.bisect_left(rungs, most) + 1]
        if is_full and not own:
            own = rungs[-1:]
        for pages in own:
            context_len = min(pages, longest) * shapes.page_size
            steps.append(Shape(decode_kind(query_len), rows, query_len, context_len, capacity))
        fewer_rows = rows
    return steps


def _list_rungs(longest: int, query_len: int) -> list[int]:
    """The lengths that a list of pages is padded to. Without drafts, long ones rise by quarters of a doubling."""
    rungs = [SHORTEST_LIST] if query_len == 1 else [SHORT_LIST // 4, SHORT_LIST]
    while (last := rungs[-1]) < longest:
        if last < SHORT_LIST or query_len > 1:
            rungs.append(2 * last)
        else:
            rungs.append(last + power_of_two(last + 1) // 8)
    return rungs
