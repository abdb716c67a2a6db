"""The shapes of steps over a pool of pages. A decode step's `prefix` counts the listed positions of all its rows."""

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optimum_gen.engine.shapes.base import (
    CAPACITY_UNIT,
    Shape,
    Shapes,
    SlotShapes,
    Span,
    decode_kind,
    in_warm_up_order,
    ladder,
    power_of_two,
)
from optimum_gen.errors import InputError
from optimum_gen.options import Options

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device
    from optimum_gen.model.family import Architecture

SHORTEST_LIST, SHORT_LIST = 8, 128  # pages. Up to the second, a list is small beside the weights, and rungs double
SHORTEST_CONTEXT, NARROWEST_CHUNK, NARROWEST_SCORE = 4, 32, 8  # pages; tokens; tokens
WALKED_WIDTH = 16  # with more tokens a row, gathering the pages for a blocked attention is faster
WALKED_PREFIX = 4096  # a kernel that walks the pages skips padding, so its masks need few widths


def refuse_rewinding(options: Options, architecture: "Architecture") -> None:
    if architecture.is_recurrent and options.prompt_lookup_num_tokens:
        raise InputError(
            "prompt_lookup_num_tokens cannot work with this model: its recurrent layers cannot take back a rejected "
            "draft. Drop the option."
        )


def shapes_for(
    options: Options, architecture: "Architecture", device: "Device | type[Device]", most_tokens: int | None = None
) -> Shapes:
    """`options.page_size` is settled. Without `cache_tokens`, the pool holds at most `most_tokens`."""
    refuse_rewinding(options, architecture)
    whole = SlotShapes.from_options(options, device.default_prefill_chunk, architecture.reread_length)
    windows = [kind.window for kind in architecture.layers]
    window = max(filter(None, windows)) if all(windows) else None
    whole = dataclasses.replace(
        whole,
        trained_length=architecture.trained_length,
        is_recurrent=architecture.is_recurrent,
        prompt_window=window if device.walks_pages else None,  # the tuned CPU path
    )
    if options.page_size is None:
        return whole
    tokens, size = options.cache_tokens or most_tokens, options.page_size
    fields: dict[str, Any] = dataclasses.asdict(whole) | {
        "page_size": size,
        "grows": False,
        "window": window,
        # A reused key must be the one that the text would have had, and a counted token must pass the experts.
        "shares_prefixes": not (options.prefix_caching is False or whole.trained_length or options.count_expert_load),
        # Each takes a few ops a layer, between steps. Graphs that are rationed go to the steps.
        "captures_page_work": device.builds_per_shape and options.max_graphs is None,
        "most_pages": tokens and -(-tokens // size),
        "is_fixed": options.cache_tokens is not None,
    }
    if device.builds_per_shape:
        return CardPageShapes(**fields)
    return CpuPageShapes(**fields, walks=device.walks_pages)


@dataclass(frozen=True)
class CardPageShapes(Shapes):
    """Short ladders, for a device on which each shape costs a graph."""

    most_pages: int | None = None
    is_fixed: bool = False  # the pool has `most_pages` from the start

    @property
    def row_rungs(self) -> list[int]:
        return [rows for rows in (4**power for power in range(self.max_rows.bit_length())) if rows < self.max_rows] + [
            self.max_rows
        ]

    @property
    def draft_query_lens(self) -> list[int]:
        return super().draft_query_lens[-1:]

    def capacity(self, length: int) -> int:
        return self.pages_for(self.max_length or ladder(length, CAPACITY_UNIT)) * self.page_size

    def pool_pages(self, capacity: int) -> int:
        wanted = self.max_rows * self.pages_for(capacity)
        return wanted if self.most_pages is None else self.most_pages if self.is_fixed else min(wanted, self.most_pages)

    def require_room(self, length: int, common: int, query_len: int) -> None:
        shared = common // self.page_size
        needed = shared + query_len * (self.pages_for(length - 1) - shared)  # the last token is never read
        if self.most_pages is not None and needed > self.most_pages:
            raise InputError(
                f"This request can take {needed * self.page_size} tokens of cache, and the pool holds "
                f"{self.most_pages * self.page_size}. Shorten it, or raise cache_tokens."
            )

    def most_listed(self, capacity: int) -> int:
        # A shared page is gathered once for each row that reads it, so a list can be longer than the pool.
        text = self.pages_for(capacity)
        return min(self.max_rows * text, max(2 * self.pool_pages(capacity), self.beams * text))

    def first_chunk(self, span: Span, is_brief: bool = False) -> Span:
        count = span.stop - span.start
        query_lens = self._widths(span.scored, is_brief)
        # Padding costs as much as text, so take the widest that is at least half full.
        query_len = (
            query_lens[-1]
            if span.scored
            else max((each for each in query_lens if 2 * count >= each), default=query_lens[0])
        )
        return span._replace(stop=span.start + min(count, query_len))

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, rows: int = 1, listed: int = 1) -> Shape:
        shapes = _decode_shapes(self, capacity, query_len)
        return next(shape for shape in shapes if shape.rows >= rows and shape.context_len >= listed * self.page_size)

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """Sharing and setting aside can cut a text anywhere, so only their count and longest text matter."""
        counts = Counter(requests)
        rows, longest = min(counts.total() * self.beams, self.max_rows), max(prompt + new for prompt, new in counts)
        shapes = self._chunk_shapes(False, rows, longest, capacity)
        for query_len in (1, *self.draft_query_lens):
            rungs = {shape.context_len // self.page_size for shape in _decode_shapes(self, capacity, query_len)}
            for count in (min(rung, rows) for rung in self.row_rungs):
                most = count * self.pages_for(longest)
                shapes |= {self.decode_shape(0, capacity, query_len, count, min(listed, most)) for listed in rungs}
        return in_warm_up_order(shapes)

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        return self._chunk_shapes(True, self.max_rows, capacity, capacity)

    def _budget(self, scored: bool, is_brief: bool = False) -> int:
        budget = super()._budget(scored)
        return min(budget, max(self.prefill_chunk // 4, NARROWEST_CHUNK)) if is_brief else budget

    def _widths(self, scored: bool, is_brief: bool = False) -> list[int]:
        query_lens = [self._budget(scored)]
        while query_lens[0] // 4 >= (NARROWEST_SCORE if scored else NARROWEST_CHUNK):
            query_lens.insert(0, query_lens[0] // 4)
        return [query_len for query_len in query_lens if query_len <= self._budget(scored, is_brief)] or query_lens[:1]

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = next(each for each in self._widths(span.scored) if each >= span.stop - span.start)
        pages = max(power_of_two(self.pages_for(max(span.stop, query_len))), SHORTEST_CONTEXT)
        if span.scored and pages > SHORTEST_CONTEXT:  # its few queries make a padded context cheap
            pages = max(pages, 4 * SHORTEST_CONTEXT)
        return Shape(span.kind, 1, query_len, min(pages * self.page_size, capacity), capacity)

    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        """Only short prompts share a step, since a longer one fills it alone."""
        if shape.kind == "score":  # so few tokens cost no more than reading the weights, so the rows are padded
            listed = self.most_listed(shape.capacity) * self.page_size
            return [
                max(min(self.max_rows, self._budget(scored=True) // shape.query_len, listed // shape.context_len), 1)
            ]
        shares = shape.context_len <= SHORTEST_CONTEXT * self.page_size
        most = min(available, self._budget(False, is_brief) // shape.query_len) if shares else 1
        return [rows for rows in self.row_rungs if rows <= max(most, 1)]

    def _chunk_shapes(self, scored: bool, rows: int, longest: int, capacity: int) -> set[Shape]:
        stops = {min(self.page_size << power, longest) for power in range(self.pages_for(longest).bit_length() + 1)}
        spans = (Span(max(stop - query_len, 0), stop, scored) for stop in stops for query_len in self._widths(scored))
        ones = {self._one_row(span, capacity) for span in spans}
        return {shape._replace(rows=count) for shape in ones for count in self._row_counts(shape, rows)}


@functools.lru_cache(maxsize=64)
def _decode_shapes(shapes: CardPageShapes, capacity: int, query_len: int) -> list[Shape]:
    """By rows, then pages. Only the most rows go on to long lists, where padded rows cost little beside the pages."""
    longest, rungs = shapes.most_listed(capacity), [SHORTEST_LIST] if query_len == 1 else [SHORT_LIST // 4, SHORT_LIST]
    while (last := rungs[-1]) < longest:
        rungs.append(2 * last if last < SHORT_LIST or query_len > 1 else last + power_of_two(last + 1) // 8)
    steps, fewer = [], 0
    for rows in shapes.row_rungs:
        most = longest if rows == shapes.max_rows else min(rows * shapes.pages_for(capacity), SHORT_LIST, longest)
        own = rungs[bisect.bisect_right(rungs, fewer) : bisect.bisect_left(rungs, most) + 1]
        own = own or rungs[-1:] * (rows == shapes.max_rows)
        steps += [
            Shape(decode_kind(query_len), rows, query_len, min(pages, longest) * shapes.page_size, capacity)
            for pages in own
        ]
        fewer = rows
    return steps


@dataclass(frozen=True)
class CpuPageShapes(CardPageShapes):
    """For a CPU, where a new shape costs next to nothing and padding costs its full share."""

    walks: bool = False  # a kernel reads the pages where they lie

    @property
    def row_rungs(self) -> list[int]:
        rungs = {rows for power in range(self.max_rows.bit_length()) for rows in (1 << power, 3 << power)}
        return [*sorted(rows for rows in rungs if rows < self.max_rows), self.max_rows]

    @property
    def draft_query_lens(self) -> list[int]:
        return super(CardPageShapes, self).draft_query_lens

    def first_chunk(self, span: Span, is_brief: bool = False) -> Span:
        return Shapes.first_chunk(self, span, is_brief)

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, rows: int = 1, listed: int = 1) -> Shape:
        context_len = ladder(listed, 1) * self.page_size
        if self.walks:
            context_len = min(self.pages_for(max(power_of_two(length), WALKED_PREFIX)) * self.page_size, capacity)
        return Shape(decode_kind(query_len), self.row_rung(rows), query_len, context_len, capacity)

    def is_walked(self, query_len: int) -> bool:
        return self.walks and query_len <= max(WALKED_WIDTH, self.draft_tokens + 1)

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        return []

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        return set()

    def most_listed(self, capacity: int) -> int:
        return self.max_rows * capacity if self.walks else super().most_listed(capacity)

    def _budget(self, scored: bool, is_brief: bool = False) -> int:
        return min(Shapes._budget(self, scored), max(self.prefill_chunk // (1 + is_brief), 1))

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = self._width(span)
        keys = span.stop if self.is_walked(query_len) else span.stop - self.first_key(span.start)
        # Rows share a step only if they attend equally far, so short ones are padded more.
        reach = -(-keys // CAPACITY_UNIT) * CAPACITY_UNIT if query_len > WALKED_WIDTH else power_of_two(keys)
        reach = max(reach, WALKED_PREFIX if self.is_walked(query_len) else CAPACITY_UNIT)
        return Shape(span.kind, 1, query_len, min(self.pages_for(reach) * self.page_size, capacity), capacity)

    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        return [max(min(available, self._budget(shape.kind == "score", is_brief) // shape.query_len), 1)]
