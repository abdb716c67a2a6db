"""What the scheduler, the runner and `plan` ask about shapes, whatever the kind of KV cache."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from optimum_gen.cache.pages import WHOLE_SEQUENCE, PageTable
from optimum_gen.engine.shapes.program_list import PAGE_COPY, PAGE_RESET, ProgramList
from optimum_gen.engine.shapes.shape import Shape, Span, in_warm_up_order, ladder, power_of_two, round_up

if TYPE_CHECKING:
    from optimum_gen.engine.warm_up import Workload

BackendName = Literal["slots", "walked_slots", "in_place", "page_list", "page_table", "walked_page_table"]

CAPACITY_UNIT = 64  # without buckets, so that similar jobs share a cache and its graphs
SHORTEST_QUERY = 8
QUERY_UNIT, FINE_QUERY_UNIT = 32, 16
SCORE_TOKENS = 128  # the most positions whose full-vocabulary logits exist at once
KEY_SPAN = 128  # positions that the CPU kernel sums at once. Skipping only whole spans leaves its sums as they are
MASK_LIMIT = 2**31  # bytes in one row's mask, at which an offset in Gaudi's fused attention overflows and gives NaN
UNLIMITED = 2**40  # as a capacity
SPARE_WINDOW_SHARE = 8  # of this many pages in the main pool, one can keep its windowed part for reuse
MOST_SNAPSHOTS = 16  # of recurrent states. Each is as large as thousands of tokens


@dataclass(frozen=True, kw_only=True)
class Shapes(ABC):
    """The rules by which steps are padded, and the KV cache is sized, for one model on one device."""

    has_slots: ClassVar[bool]  # each sequence has one page of its own, which `past_key_values` shows
    prefill_goes_first: ClassVar[bool]  # otherwise prefill chunks and decode steps alternate

    max_rows: int  # the most sequences that run at once
    prefill_chunk: int  # the most tokens in one prefill step, over all its rows
    max_length: int | None = None
    grows: bool = False  # the cache is lengthened as the sequences grow
    draft_tokens: int = 0
    reread_length: int | None = None  # a sequence that generation takes past this length is prefilled again
    trained_length: int | None = None  # beyond this, a key depends on the length that it was computed at
    beams: int = 1  # the most rows that one request takes
    page_size: int = WHOLE_SEQUENCE
    window: int | None = None  # pages further back than this are given back
    layer_window: int | None = None  # the widest, where windowed layers have their own pool beside global ones
    prompt_window: int | None = None  # a prefill chunk leaves out keys further back than this, which no layer sees
    shares_prefixes: bool = False
    captures_page_work: bool = False  # clearing and copying a page are graphs too, where steps are
    mask_itemsize: int = 4  # bytes
    is_unmasked: bool = False  # every step attends in place and without a mask, so a long context pads for free
    is_recurrent: bool = False  # some layers keep a state for each sequence

    # The size of the cache.

    @abstractmethod
    def capacity(self, length: int) -> int:
        """The capacity for a sequence of `length` tokens. Its last token is never written, so that place is scratch."""

    @abstractmethod
    def pool_pages(self, capacity: int) -> int:
        """How many pages can be handed out."""

    @abstractmethod
    def allocation(self, capacity: int) -> tuple[int, int]:
        """How many pages the device holds, a pool's scratch page included, and their size."""

    @abstractmethod
    def most_listed(self, capacity: int) -> int:
        """The most pages that one decode step attends to."""

    @abstractmethod
    def require_room(self, length: int, prompt_length: int, num_beams: int) -> None:
        """Refuse a request that could never fit, even though its beams share their prompt."""

    def gathered_positions(self, capacity: int) -> int:
        """The most positions that a decode step copies out of one layer's cache."""
        return 0

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    @property
    def snapshots(self) -> int:
        """How many prefixes can keep their recurrent state."""
        if self.is_recurrent and self.shares_prefixes:
            return min(2 * self.max_rows, MOST_SNAPSHOTS)
        return 0

    @property
    def states(self) -> int:
        """How many recurrent states the cache holds."""
        return self.max_rows + self.snapshots

    # Decode steps.

    @abstractmethod
    def decode_shape(self, length: int, capacity: int, query_len: int = 1, tables: Sequence[list[int]] = ()) -> Shape:
        """The step in which the longest row attends to `length` positions, and each row to its pages in `tables`."""

    @abstractmethod
    def decode_rows(self, tables: Sequence[PageTable]) -> Iterable[int]:
        """The row of a decode step that each of these sequences takes."""

    @property
    @abstractmethod
    def row_rungs(self) -> list[int]:
        """The counts of rows at which tokens are decoded and sampled."""

    def row_rung(self, rows: int) -> int:
        return next(rung for rung in self.row_rungs if rung >= rows)

    @property
    def draft_query_lens(self) -> list[int]:
        """The query lengths of steps that verify drafts: the last token, and up to `draft_tokens` more."""
        if not self.draft_tokens:
            return []
        shorter = [query_len for query_len in (2, 4, 8) if query_len <= self.draft_tokens]
        return [*shorter, self.draft_tokens + 1]

    # Prefill and scoring steps.

    def first_chunk(self, span: Span, is_brief: bool = False) -> Span:
        """The part of `span` that one step takes. A brief one keeps the pause of running streams short."""
        length = self._budget(span.scored, is_brief)
        # This does not depend on where the span stops, so all prompts are cut at the same positions.
        while length > 1 and not self._mask_fits(span._replace(stop=span.start + length)):
            length //= 2
        return span.head(length)

    def prefill_batch(self, spans: Sequence[Span], capacity: int, is_brief: bool = False) -> tuple[Shape, list[int]]:
        """The next step's shape, and which of the waiting chunks it takes: the first, and others like it."""
        alone = [self._one_row(span, capacity) for span in spans]
        alike = [index for index, shape in enumerate(alone) if shape == alone[0]]
        rows = self._row_counts(alone[0], len(alike), is_brief)[-1]
        return alone[0]._replace(rows=rows), alike[:rows]

    @abstractmethod
    def _one_row(self, span: Span, capacity: int) -> Shape:
        """The shape of a step that holds only this chunk."""

    @abstractmethod
    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        """The counts of rows, rising, at which up to `available` chunks of this shape share a step."""

    def _mask_fits(self, chunk: Span) -> bool:
        if self.is_unmasked:
            return True
        shape = self._one_row(chunk, UNLIMITED)
        return shape.query_len * (shape.context_len + 1) * self.mask_itemsize < MASK_LIMIT  # sinks add a key

    def _budget(self, scored: bool, is_brief: bool = False) -> int:
        """The most tokens in one step, over all its rows."""
        budget = self._brief_chunk if is_brief else self.prefill_chunk
        return min(budget, SCORE_TOKENS) if scored else budget

    @property
    def _brief_chunk(self) -> int:
        """The most tokens in a prefill step beside a stream."""
        return self.prefill_chunk

    def _laddered_query_len(self, span: Span) -> int:
        if self.is_unmasked and span.length > FINE_QUERY_UNIT:  # a CPU pays for padding in full, and little for a shape
            query_len = round_up(span.length, FINE_QUERY_UNIT)
        elif span.length > 2 * QUERY_UNIT:
            query_len = ladder(span.length, QUERY_UNIT)
        else:  # short chunks cost little whatever their padding, so they need few rungs
            query_len = max(SHORTEST_QUERY, power_of_two(span.length))
        return min(query_len, self._budget(span.scored))

    # Attention.

    @abstractmethod
    def attention_backend(self, shape: Shape) -> BackendName:
        """The name of the back end that this step's `context_len` was chosen for."""

    def skips_keys(self, shape: Shape) -> bool:
        """Whether each row of this step attends from its `first_key` on, and not from the start of its sequence."""
        if self.prompt_window is None or shape.decodes or shape.causal:
            return False
        return self.attention_backend(shape) != "walked_page_table"

    def first_key(self, start: int) -> int:
        """The first position that a prefill chunk attends to, if the chunk begins at `start`."""
        if self.prompt_window is None:
            return 0
        unit = KEY_SPAN if self.has_slots else math.lcm(KEY_SPAN, self.page_size)
        return max(start + 1 - self.prompt_window, 0) // unit * unit

    # The windowed layers' own pool, where there is a `layer_window`.

    def window_pool_pages(self, capacity: int) -> int:
        """How many pages it can hand out: every row's window, and room for a long chunk and for reusable prefixes."""
        if self.layer_window is None:
            return 0
        pool = self.pool_pages(capacity)
        spare = max(self.pages_for(capacity), pool // SPARE_WINDOW_SHARE)
        return min(self.max_rows * self._window_pages(self.draft_tokens + 1) + spare, pool)

    def windowed_shape(self, shape: Shape) -> Shape:
        """The step as the windowed layers see it. It follows from `shape`, and so adds no graph."""
        pages = self._window_pages(shape.query_len)
        if shape.in_place:
            pages = min(shape.rows * pages, self.window_pool_pages(shape.capacity)) + 1
        elif shape.decodes:
            pages *= shape.rows
        return shape._replace(context_len=min(shape.context_len, pages * self.page_size))

    def first_windowed_key(self, start: int) -> int:
        """The start of the first page that the windowed layers attend to, in a chunk that begins at `start`."""
        assert self.layer_window is not None
        return max(start + 1 - self.layer_window, 0) // self.page_size * self.page_size

    def _window_pages(self, query_len: int) -> int:
        """The most pages that the windows of this many consecutive tokens touch."""
        assert self.layer_window is not None
        return self.pages_for(self.layer_window + query_len - 2) + 1

    # Warm-up.

    @abstractmethod
    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """The shapes to warm up for (prompt length, new tokens) requests, in a cache allocated at `capacity`.

        `requests` may be a `Counter`.
        """

    @abstractmethod
    def scoring_shapes(self, capacity: int) -> set[Shape]:
        """The shapes to warm up for scoring continuations."""

    def recut_shapes(self, capacity: int) -> set[Shape]:
        """The prefill steps that `job_shapes` lacks if a chunk may end anywhere, as it does before an image."""
        return set()

    def programs(self, workload: Workload, capacity: int = 0) -> ProgramList:
        """The programs that a workload can reach, in a cache that may hold `capacity` already."""
        steps = self._reachable_steps(workload, capacity)
        return ProgramList(
            page_work=self._page_work(workload),
            steps=steps,
            sampler_rows=self._sampler_rows(shape for shape in steps if shape.kind != "score"),
            samplers=sorted(workload.samplers),
            beam_candidates=sorted(workload.beam_candidates),
            encoder_sizes=workload.images.encoder_sizes if workload.images and steps else (),
        )

    def proposer_programs(self, workload: Workload, steps: Sequence[Shape]) -> ProgramList:
        """The programs of a proposer that runs `steps`. It samples only in decode steps, and never for beams."""
        if not steps:
            return ProgramList()
        return ProgramList(
            page_work=self._page_work(workload),
            steps=steps,
            sampler_rows=self._sampler_rows(shape for shape in steps if shape.decodes),
            samplers=sorted(workload.samplers),
        )

    def _reachable_steps(self, workload: Workload, capacity: int) -> list[Shape]:
        longest = max(prompt + new for prompt, new in workload.lengths)
        capacity = max(capacity, self.capacity(longest))
        repeats = workload.copies
        batch_size = self.max_rows // self.beams
        if len(workload.lengths) * workload.copies > batch_size:
            # Beams fill several rows each, so even a short job may be admitted in several waves.
            repeats *= workload.beams
        requests = Counter({lengths: count * repeats for lengths, count in Counter(workload.lengths).items()})
        steps = set(self.job_shapes(requests, capacity, workload.stops_early))
        if workload.scoring:
            for reached in {shape.capacity for shape in steps}:
                steps |= self.scoring_shapes(reached)
        if workload.images is not None:
            for reached in {shape.capacity for shape in steps} if workload.images.is_two_way else ():
                steps |= self.recut_shapes(reached)
            steps |= {shape._replace(has_images=True) for shape in steps if shape.kind == "prefill"}
        return in_warm_up_order(steps)

    def _page_work(self, workload: Workload) -> list[str]:
        if workload.beam_candidates or self.shares_prefixes:
            return [PAGE_RESET, PAGE_COPY]
        return [PAGE_RESET]

    def _sampler_rows(self, steps: Iterable[Shape]) -> list[int]:
        return sorted({self.row_rung(shape.rows) for shape in steps})
