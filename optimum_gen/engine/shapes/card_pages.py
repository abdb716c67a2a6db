"""The shapes for a pool of pages on a card."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from optimum_gen.engine.shapes.paged import PagedShapes
from optimum_gen.engine.shapes.shape import Shape, Span, decode_kind, in_warm_up_order, power_of_two

SHORTEST_LIST = 8  # pages
SHORT_LIST = 128  # pages. Up to here a list is small beside the weights, and its rungs double
SHORTEST_CONTEXT = 4  # pages
SHORTEST_CHUNK = 32  # tokens
SHORTEST_SCORE = 8  # tokens


@dataclass(frozen=True, kw_only=True)
class CardPageShapes(PagedShapes):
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

    def first_chunk(self, span: Span, is_brief: bool = False) -> Span:
        query_lens = self._query_lens(span.scored, is_brief)
        if span.scored:
            query_len = query_lens[-1]
        else:  # padding costs as much as real tokens, so take the longest that is at least half full
            query_len = max((each for each in query_lens if 2 * span.length >= each), default=query_lens[0])
        return span._replace(stop=span.start + min(span.length, query_len))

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

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        return self._chunk_shapes(True, self.max_rows, capacity, capacity)

    @property
    def _brief_chunk(self) -> int:
        return min(self.prefill_chunk, max(self.prefill_chunk // 4, SHORTEST_CHUNK))

    def _query_lens(self, scored: bool, is_brief: bool = False) -> list[int]:
        """The lengths that a chunk is padded to, rising by factors of four."""
        shortest = SHORTEST_SCORE if scored else SHORTEST_CHUNK
        query_lens = [self._budget(scored)]
        while query_lens[0] // 4 >= shortest:
            query_lens.insert(0, query_lens[0] // 4)
        budget = self._budget(scored, is_brief)
        return [query_len for query_len in query_lens if query_len <= budget] or query_lens[:1]

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = next(each for each in self._query_lens(span.scored) if each >= span.length)
        pages = max(power_of_two(self.pages_for(max(span.stop, query_len))), SHORTEST_CONTEXT)
        if span.scored and pages > SHORTEST_CONTEXT:  # its few queries make a padded context cheap
            pages = max(pages, 4 * SHORTEST_CONTEXT)
        return Shape(span.kind, 1, query_len, min(pages * self.page_size, capacity), capacity)

    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        """Only short prompts share a step, since a longer one fills it alone."""
        if shape.kind == "score":  # so few tokens cost no more than reading the weights, so the rows are padded
            by_tokens = self._budget(scored=True) // shape.query_len
            by_pages = self.gathered_positions(shape.capacity) // shape.context_len
            return [max(min(self.max_rows, by_tokens, by_pages), 1)]
        if shape.context_len > SHORTEST_CONTEXT * self.page_size:
            return [1]
        most = min(available, self._budget(False, is_brief) // shape.query_len)
        return [rows for rows in self.row_rungs if rows <= max(most, 1)]

    def _chunk_shapes(self, scored: bool, most_rows: int, longest: int, capacity: int) -> set[Shape]:
        """Every shape of a prefill step, or of a scoring step, for sequences up to `longest`."""
        doublings = range(self.pages_for(longest).bit_length() + 1)
        stops = {min(self.page_size << power, longest) for power in doublings}
        alone = {
            self._one_row(Span(max(stop - query_len, 0), stop, scored), capacity)
            for stop in stops
            for query_len in self._query_lens(scored)
        }
        return {shape._replace(rows=rows) for shape in alone for rows in self._row_counts(shape, most_rows)}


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
