"""How prompts are cut and padded for a pool of pages on a card."""

import functools
from dataclasses import dataclass

from optimum_gen.engine.shapes.paged import PagedShapes
from optimum_gen.engine.shapes.shape import Shape, Span, power_of_two

SHORTEST_CONTEXT = 4  # pages
SHORTEST_CHUNK = 32  # tokens
SHORTEST_SCORE = 8  # tokens
CHEAP_CHUNK = 128  # tokens. Up to here a step costs what reading the weights does, however it is padded
SHORT_CHUNK = 256  # tokens. Up to here a padded context costs little
LONG_CHUNK = 1024  # tokens. From here on it costs enough for rungs between the powers of two
# Lengths between the powers of two. Each has only its shortest context, so it serves near the start of a sequence.
EARLY_QUERY_LENS = (160, 192, 320, 384, 768, 1536)


@dataclass(frozen=True, kw_only=True)
class CardPrefillShapes(PagedShapes):
    """The prefill and scoring steps on a device where each shape costs a graph.

    Padding costs as much as real tokens, and another step reads the weights again. So a chunk is padded by up to
    about a quarter, and otherwise cut at the length below.
    """

    def first_chunk(self, span: Span, is_brief: bool = False) -> Span:
        budget = self._budget(span.scored, is_brief)
        if span.scored:
            return span.head(max((each for each in self._score_query_lens if each <= budget), default=budget))
        for query_len in reversed(self._prefill_query_lens):
            chunk = span.head(query_len)
            if self._query_len(chunk) <= budget and self._is_worth_padding(chunk) and self._mask_fits(chunk):
                return chunk
        return span.head(self._prefill_query_lens[0])

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        return self._chunk_shapes(True, self.max_rows, capacity, capacity)

    @property
    def _brief_chunk(self) -> int:
        return min(self.prefill_chunk, max(self.prefill_chunk // 4, SHORTEST_CHUNK))

    @functools.cached_property
    def _prefill_query_lens(self) -> list[int]:
        """The lengths that a prefill chunk is padded to, rising."""
        doublings = [CHEAP_CHUNK << power for power in range(self.prefill_chunk.bit_length())]
        lengths = {SHORTEST_CHUNK, *doublings, *EARLY_QUERY_LENS, self._brief_chunk, self.prefill_chunk}
        return sorted(length for length in lengths if length <= self.prefill_chunk)

    @functools.cached_property
    def _score_query_lens(self) -> list[int]:
        """The same for a scored chunk, by factors of four."""
        query_lens = [self._budget(scored=True)]
        while query_lens[0] // 4 >= SHORTEST_SCORE:
            query_lens.insert(0, query_lens[0] // 4)
        return query_lens

    def _query_len(self, span: Span) -> int:
        if span.scored:
            return next(each for each in self._score_query_lens if each >= span.length)
        return next(each for each in self._prefill_query_lens if each >= span.length and self._reaches(each, span.stop))

    def _reaches(self, query_len: int, stop: int) -> bool:
        """Whether a chunk of this length has a graph that attends as far as `stop`."""
        if query_len not in EARLY_QUERY_LENS or query_len in (self._brief_chunk, self.prefill_chunk):
            return True
        return self._context_len(query_len, stop) == self._context_len(query_len, 0)

    def _is_worth_padding(self, chunk: Span) -> bool:
        query_len = self._query_len(chunk)
        allowed = min(chunk.stop // 4, max(chunk.length // 4, CHEAP_CHUNK))
        return query_len <= CHEAP_CHUNK or query_len - chunk.length <= allowed

    def _context_len(self, query_len: int, stop: int) -> int:
        needed = self.pages_for(max(stop, query_len))
        pages = max(power_of_two(needed), SHORTEST_CONTEXT)
        if query_len <= SHORT_CHUNK and pages == 2 * SHORTEST_CONTEXT:
            pages *= 2
        halfway = pages * 3 // 4
        if query_len >= LONG_CHUNK and needed <= halfway and halfway * self.page_size > 2 * self.prefill_chunk:
            pages = halfway
        return pages * self.page_size

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = self._query_len(span)
        # Shorter first chunks would gain too little from the causal mode to be worth graphs of their own.
        is_long = query_len > max(SHORTEST_CONTEXT * self.page_size, SHORT_CHUNK)
        if span.start == 0 and is_long and query_len <= capacity and query_len % self.page_size == 0:
            return Shape("prefill", 1, query_len, query_len, capacity, causal=True)
        return Shape(span.kind, 1, query_len, min(self._context_len(query_len, span.stop), capacity), capacity)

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
        powers = range(self.pages_for(longest).bit_length() + 1)
        stops = {min(pages * self.page_size << power, longest) for power in powers for pages in (1, 3)}
        chunks = []
        for query_len in self._score_query_lens if scored else self._prefill_query_lens:
            chunks.append(Span(0, min(query_len, longest), scored))
            chunks += [Span(max(stop - query_len, 1), stop, scored) for stop in stops if stop > 1]
        alone = {self._one_row(chunk, capacity) for chunk in chunks if self._mask_fits(chunk)}
        return {shape._replace(rows=rows) for shape in alone for rows in self._row_counts(shape, most_rows)}
