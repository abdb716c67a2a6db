"""The few shapes that steps are padded to. Pure functions of lengths: no tensors, no state."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimum_gen.cache.pages import WHOLE_SEQUENCE
from optimum_gen.options import Options
from optimum_gen.request import outgrows

LINEAR_BUCKETS = 8  # beyond this many, bucket lengths grow geometrically
CAPACITY_UNIT = 64  # without buckets, so that similar jobs share a cache and its graphs
SMALLEST_WIDTH, WIDTH_UNIT = 8, 32
SHORTEST_OPEN_SLOT = 1024
OPEN_SLOT_MARGIN = 128  # more than one step can add to a text, with the longest draft
SCORE_TOKENS = 128  # the most positions whose full-vocabulary logits exist at once
KEY_SPAN = 128  # positions that the CPU kernel sums at once. Skipping only whole spans leaves its sums as they are
MOST_SNAPSHOTS = 16  # of recurrent states. Each is as large as thousands of tokens


class Shape(NamedTuple):
    """One graph: `rows` of `width` tokens attend to `prefix` positions of a cache that holds `capacity`."""

    kind: Literal["prefill", "score", "decode", "draft"]
    rows: int
    query_len: int
    context_len: int
    capacity: int
    causal: bool = False  # the rows start at position 0 and attend to nothing else

    @property
    def decodes(self) -> bool:
        return self.kind in ("decode", "draft")

    def __str__(self) -> str:
        return f"{self.kind} {self.rows} x {self.query_len}, attending {self.context_len} of {self.capacity}"


class Span(NamedTuple):
    """The positions of one chunk of a prompt."""

    start: int
    stop: int
    scored: bool = False

    @property
    def kind(self) -> Literal["prefill", "score"]:
        return "score" if self.scored else "prefill"


def decode_kind(query_len: int) -> Literal["decode", "draft"]:
    return "decode" if query_len == 1 else "draft"


def ladder(length: int, unit: int) -> int:
    """The first rung at or above `length`: multiples of `unit` up to 8, then 12, 16, 24, 32, 48 and so on."""
    count = -(-length // unit)
    return unit * (count if count <= LINEAR_BUCKETS else _geometric(count))


def open_ended_length(length: int) -> int:
    """The slot for a text that may go on to the end of the context. It doubles, so graphs are rarely rebuilt."""
    return max(SHORTEST_OPEN_SLOT, power_of_two(length + OPEN_SLOT_MARGIN))


def in_warm_up_order(shapes: Iterable[Shape]) -> list[Shape]:
    """A growing cache's sizes in turn; within each the largest step first, so that a lack of memory shows early."""
    return sorted(shapes, key=lambda shape: (shape.capacity, -shape.rows * shape.query_len, -shape.context_len, shape))


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _geometric(count: int) -> int:
    power = power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


@dataclass(frozen=True)
class Shapes:
    """For a cache with one page for each text, which a step attends in place."""

    max_rows: int
    bucket_size: int  # 0 for none
    prefill_chunk: int  # the most tokens in one prefill step, over all its rows
    grows: bool = False
    max_length: int | None = None
    draft_tokens: int = 0
    reread_length: int | None = None  # a text that generation takes past this length is read again, as a prompt
    trained_length: int | None = None  # beyond this, keys depend on the length of the text that they are read in
    beams: int = 1  # the most max_rows that one request takes
    page_size: int = WHOLE_SEQUENCE
    window: int | None = None  # pages further back than this are given back
    prompt_window: int | None = None  # a prompt's chunk leaves out keys further back than this, which no layer sees
    shares_prefixes: bool = False
    captures_page_work: bool = False  # clearing and copying a page are graphs too, where steps are
    is_recurrent: bool = False  # some layers keep a state for each text

    @classmethod
    def from_options(cls, options: Options, default_prefill_chunk: int, reread_length: int | None = None) -> "Shapes":
        chunk = options.prefill_chunk or default_prefill_chunk
        size, drafts = max(options.bucket_size, 0), options.draft_tokens
        return cls(options.batch_size, size, chunk, options.grows_cache, options.max_length, drafts, reread_length)

    @property
    def in_place(self) -> bool:
        return self.page_size == WHOLE_SEQUENCE

    @property
    def snapshots(self) -> int:
        """How many prefixes can keep their recurrent state."""
        return min(2 * self.max_rows, MOST_SNAPSHOTS) if self.is_recurrent and self.shares_prefixes else 0

    @property
    def states(self) -> int:
        return self.max_rows + self.snapshots

    @property
    def row_rungs(self) -> list[int]:
        """The counts of rows at which tokens are decoded and picked."""
        return [self.max_rows]

    def row_rung(self, rows: int) -> int:
        return next(rung for rung in self.row_rungs if rung >= rows)

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def pool_pages(self, capacity: int) -> int:
        return self.max_rows

    def allocation(self, capacity: int) -> tuple[int, int]:
        """How many pages the device holds, a pool's scratch page included, and their size."""
        return (self.max_rows, capacity) if self.in_place else (self.pool_pages(capacity) + 1, self.page_size)

    def most_listed(self, capacity: int) -> int:
        """The most pages that one decode step reads."""
        return self.max_rows

    def require_room(self, length: int, common: int, query_len: int) -> None:
        """Refuse `width` texts of this length that could never fit, even with `common` tokens shared."""

    def is_walked(self, query_len: int) -> bool:
        """Whether a kernel follows the page tables in a step of this width."""
        return False

    def skips_keys(self, shape: Shape) -> bool:
        """Whether each row of this step attends from its `first_key` on, and not from the start of its text."""
        return self.prompt_window is not None and not (shape.decodes or shape.causal or self.is_walked(shape.query_len))

    def first_key(self, start: int) -> int:
        """The first position that a prompt's chunk attends to, if the chunk begins at `start`."""
        if self.prompt_window is None:
            return 0
        unit = KEY_SPAN if self.in_place else math.lcm(KEY_SPAN, self.page_size)
        return max(start + 1 - self.prompt_window, 0) // unit * unit

    @property
    def draft_query_lens(self) -> list[int]:
        """The widths of steps that check drafts: the last token, and up to `draft_tokens` more."""
        return [query_len for query_len in (2, 4, 8) if query_len <= self.draft_tokens] + [
            self.draft_tokens + 1
        ] * bool(self.draft_tokens)

    def capacity(self, length: int) -> int:
        """The cache that holds a text of `length` tokens. Its last token is never written, so that place is scratch."""
        unit = self.bucket_size or CAPACITY_UNIT
        if self.grows:
            return ladder(length, unit)
        return -(-max(length, self.max_length or 0) // unit) * unit

    def spans(self, stop: int) -> list[Span]:
        return [self.first_chunk(Span(start, stop)) for start in range(0, stop, self.prefill_chunk)]

    def first_chunk(self, span: Span, is_brief: bool = False) -> Span:
        """A brief one keeps the pause of running streams short."""
        return span._replace(stop=min(span.stop, span.start + self._budget(span.scored, is_brief)))

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, rows: int = 1, listed: int = 1) -> Shape:
        """The step in which the longest row attends to `length` positions, and all `rows` to `listed` pages."""
        whole = self.grows or not self.bucket_size
        context_len = capacity if whole else min(ladder(length, self.bucket_size), capacity)
        return Shape(decode_kind(query_len), self.max_rows, query_len, context_len, capacity)

    def prefill_batch(self, spans: Sequence[Span], capacity: int, is_brief: bool = False) -> tuple[Shape, list[int]]:
        """The next step's shape, and which of the waiting chunks it takes: the first, and others like it."""
        shapes = [self._one_row(span, capacity) for span in spans]
        alike = [index for index, shape in enumerate(shapes) if shape == shapes[0]]
        rows = self._row_counts(shapes[0], len(alike), is_brief)[-1]
        return shapes[0]._replace(rows=rows), alike[:rows]

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """Every shape that (prompt length, new tokens) requests can reach, in a cache allocated at `capacity`.

        With one batch of requests that cannot stop early, these are exactly the shapes that run.
        `requests` may be a `Counter`.
        """
        counts = Counter(requests)
        rereads = self._rereads(counts)
        one_batch = counts.total() <= self.max_rows and not rereads
        counts += rereads
        if one_batch and not stops_early and not self.draft_tokens:
            lengths = {
                max(prompt + made for prompt, new in counts if made < new)
                for made in range(1, max((new for _, new in counts), default=0))
            }
        else:
            lengths = _union(range(prompt + 1, prompt + new) for prompt, new in counts)
        prompts = Counter[int]()
        for (prompt, _), count in counts.items():
            prompts[prompt] += count

        if not self.grows:
            shapes = {self.decode_shape(length, capacity) for length in lengths}
            shapes |= self._batch_prefills(prompts, capacity) if one_batch else self._any_prefills(prompts, capacity)
        elif one_batch:
            first = self.capacity(max(prompts, default=0) + 1)
            shapes = {self.decode_shape(length, max(first, self.capacity(length + 1))) for length in lengths}
            shapes |= self._batch_prefills(prompts, first)
        else:
            shapes = set()
            for size in {self.capacity(length + 1) for length in lengths | prompts.keys()}:
                fitting = Counter({prompt: count for prompt, count in prompts.items() if prompt < size})
                shapes |= self._any_prefills(fitting, size) | {self.decode_shape(size, size)}
        decodes = [shape for shape in shapes if shape.kind == "decode"]
        shapes |= {
            shape._replace(kind="draft", query_len=query_len)
            for shape in decodes
            for query_len in self.draft_query_lens
        }
        return in_warm_up_order(shapes)

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        """Every shape in which a continuation can be scored."""
        counts, stops = range(1, self._budget(scored=True) + 1), [*range(1, capacity, SCORE_TOKENS), capacity]
        rows = {
            self._one_row(Span(stop - count, stop, True), capacity)
            for count in counts
            for stop in {count, *stops}
            if count <= stop <= capacity
        }
        return {shape._replace(rows=count) for shape in rows for count in self._row_counts(shape, self.max_rows)}

    def _rereads(self, counts: Counter[tuple[int, int]]) -> Counter[tuple[int, int]]:
        rereads, limit = Counter[tuple[int, int]](), self.reread_length
        for (prompt, new), count in counts.items():
            if limit is not None and outgrows(limit, prompt, new):
                rereads[limit + 1, prompt + new - limit - 1] += count
        return rereads

    def _budget(self, scored: bool, is_brief: bool = False) -> int:
        return min(self.prefill_chunk, SCORE_TOKENS) if scored else self.prefill_chunk

    def _width(self, span: Span) -> int:
        count = span.stop - span.start
        # Short chunks cost little whatever their padding, so they need few rungs.
        query_len = ladder(count, WIDTH_UNIT) if count > 2 * WIDTH_UNIT else max(SMALLEST_WIDTH, power_of_two(count))
        return min(query_len, self._budget(span.scored))

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = min(self._width(span), capacity)
        reach = span.stop - self.first_key(span.start)
        if span.scored:
            return Shape("score", 1, query_len, min(max(power_of_two(reach), SCORE_TOKENS), capacity), capacity)
        context_len = query_len if span.start == 0 else min(ladder(reach, self.prefill_chunk), capacity)
        return Shape("prefill", 1, query_len, context_len, capacity, causal=span.start == 0)

    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        """Powers of two, so that no row is padding. Later chunks of long prompts go alone, which saves graphs."""
        most = min(available, self.max_rows, self._budget(shape.kind == "score") // shape.query_len)
        if shape.kind == "prefill" and not shape.causal:
            most = 1
        return [1 << power for power in range(most.bit_length())]

    def _batch_prefills(self, prompts: Counter[int], capacity: int) -> set[Shape]:
        queues, shapes = [deque(self.spans(prompt)) for prompt in prompts.elements()], set()
        while queues := [queue for queue in queues if queue]:
            shape, taken = self.prefill_batch([queue[0] for queue in queues], capacity)
            shapes.add(shape)
            for index in taken:
                queues[index].popleft()
        return shapes

    def _any_prefills(self, prompts: Counter[int], capacity: int) -> set[Shape]:
        # Only a prompt's first and last chunks are its own. Those between are the longest prompt's too.
        alike = Counter(self._one_row(span, capacity) for span in self.spans(max(prompts, default=0))[1:])
        for prompt, count in prompts.items():
            for start in {0, (prompt - 1) // self.prefill_chunk * self.prefill_chunk}:
                alike[self._one_row(self.first_chunk(Span(start, prompt)), capacity)] += count
        return {shape._replace(rows=rows) for shape, count in alike.items() for rows in self._row_counts(shape, count)}


def _union(ranges: Iterable[range]) -> set[int]:
    """Each number is visited once, however many ranges hold it."""
    numbers: set[int] = set()
    reached = 0
    for run in sorted(ranges, key=lambda run: run.start):
        numbers.update(range(max(run.start, reached), run.stop))
        reached = max(reached, run.stop)
    return numbers


@dataclass(frozen=True)
class SlotShapes(Shapes):
    """The shapes for a KV cache with a slot for each sequence."""
