"""The shapes for a KV cache with a slot for each sequence."""

import bisect
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from optimum_gen.cache.pages import PageTable
from optimum_gen.engine.shapes.base import CAPACITY_UNIT, SCORE_TOKENS, BackendName, Shapes
from optimum_gen.engine.shapes.shape import Shape, Span, decode_kind, in_warm_up_order, ladder, power_of_two, round_up
from optimum_gen.options import Options
from optimum_gen.request import outgrows

SHORTEST_OPEN_SLOT = 1024
OPEN_SLOT_MARGIN = 128  # more than one step can add to a sequence, with the longest draft


def open_ended_length(length: int) -> int:
    """The slot for a sequence that may go on to the end of the context. It doubles, so graphs are rarely rebuilt."""
    return max(SHORTEST_OPEN_SLOT, power_of_two(length + OPEN_SLOT_MARGIN))


@dataclass(frozen=True, kw_only=True)
class SlotShapes(Shapes):
    """The shapes for slots, on any device. A decode step has a row for every slot, and attends to it in place."""

    has_slots = True
    prefill_goes_first = True  # a decode step costs the same however few of its rows are live

    bucket_size: int = 0  # 0 for none

    @classmethod
    def from_options(cls, options: Options, default_prefill_chunk: int) -> "SlotShapes":
        """Those for a model without windows, recurrent layers or RoPE that depends on length."""
        return cls(
            max_rows=options.batch_size,
            bucket_size=max(options.bucket_size, 0),
            prefill_chunk=options.prefill_chunk or default_prefill_chunk,
            grows=options.grows_cache,
            max_length=options.max_length,
            draft_tokens=options.draft_tokens,
        )

    def capacity(self, length: int) -> int:
        unit = self.bucket_size or CAPACITY_UNIT
        if self.grows:
            return ladder(length, unit)
        return round_up(max(length, self.max_length or 0), unit)

    def pool_pages(self, capacity: int) -> int:
        return self.max_rows

    def allocation(self, capacity: int) -> tuple[int, int]:
        return self.max_rows, capacity

    def most_listed(self, capacity: int) -> int:
        return self.max_rows

    def require_room(self, length: int, prompt_length: int, num_beams: int) -> None:
        """Slots are made as long as the longest request, so none is refused."""

    @property
    def row_rungs(self) -> list[int]:
        return [self.max_rows]

    def decode_shape(self, length: int, capacity: int, query_len: int = 1, tables: Sequence[list[int]] = ()) -> Shape:
        context_len = capacity
        if self.bucket_size and not (self.grows or self.is_unmasked):
            context_len = min(ladder(length, self.bucket_size), capacity)
        return Shape(decode_kind(query_len), self.max_rows, query_len, context_len, capacity)

    def decode_rows(self, tables: Sequence[PageTable]) -> Iterable[int]:
        return [table.pages[0] for table in tables]

    def attention_backend(self, shape: Shape) -> BackendName:
        return "walked_slots" if self.is_unmasked else "slots"

    def job_shapes(self, requests: Iterable[tuple[int, int]], capacity: int, stops_early: bool = True) -> list[Shape]:
        """Every shape that the requests can reach. For one batch that cannot stop early, exactly those that run."""
        counts = Counter(requests)
        prefilled_again = self._prefilled_again(counts)
        is_one_batch = counts.total() <= self.max_rows and not prefilled_again
        counts += prefilled_again
        if is_one_batch and not stops_early and not self.draft_tokens:
            lengths = _lengths_in_lockstep(counts)
        else:
            lengths = _union(range(prompt + 1, prompt + new) for prompt, new in counts)
        prompts = Counter[int]()
        for (prompt, _), count in counts.items():
            prompts[prompt] += count

        if self.grows:
            steps = self._growing_steps(prompts, lengths, is_one_batch)
        else:
            steps = self._batch_prefills(prompts, capacity) if is_one_batch else self._any_prefills(prompts, capacity)
            steps |= {self.decode_shape(length, capacity) for length in lengths}
        for shape in [shape for shape in steps if shape.kind == "decode"]:
            steps |= {shape._replace(kind="draft", query_len=query_len) for query_len in self.draft_query_lens}
        return in_warm_up_order(steps)

    def scoring_shapes(self, capacity: int) -> set[Shape]:
        stops = [*range(1, capacity, SCORE_TOKENS), capacity]
        alone = {
            self._one_row(Span(stop - count, stop, scored=True), capacity)
            for count in range(1, self._budget(scored=True) + 1)
            for stop in {count, *stops}
            if count <= stop <= capacity
        }
        return {shape._replace(rows=rows) for shape in alone for rows in self._row_counts(shape, self.max_rows)}

    def recut_shapes(self, capacity: int) -> set[Shape]:
        stops = [*range(self.prefill_chunk, capacity, self.prefill_chunk), capacity]
        alone = {
            self._one_row(Span(stop - count, stop), capacity)
            for count in range(1, self.prefill_chunk + 1)
            for stop in {count, count + 1, *stops}
            if count <= stop <= capacity
        }
        return {shape._replace(rows=rows) for shape in alone for rows in self._row_counts(shape, self.max_rows)}

    def _one_row(self, span: Span, capacity: int) -> Shape:
        query_len = min(self._laddered_query_len(span), capacity)
        if self.is_unmasked:
            return Shape(span.kind, 1, query_len, capacity, capacity)
        reach = span.stop - self.first_key(span.start)
        if span.scored:
            context_len = max(power_of_two(reach), SCORE_TOKENS)
            return Shape("score", 1, query_len, min(context_len, capacity), capacity)
        if span.start == 0:
            return Shape("prefill", 1, query_len, query_len, capacity, causal=True)
        return Shape("prefill", 1, query_len, min(ladder(reach, self.prefill_chunk), capacity), capacity)

    def _row_counts(self, shape: Shape, available: int, is_brief: bool = False) -> list[int]:
        """Powers of two, so that no row is padding. Masked chunks after a prompt's first go alone, to save graphs."""
        if shape.kind == "prefill" and not (shape.causal or self.is_unmasked):
            return [1]
        most = min(available, self.max_rows, self._budget(shape.kind == "score") // shape.query_len)
        return [1 << power for power in range(most.bit_length())]

    def _chunks(self, prompt_length: int) -> list[Span]:
        chunks = []
        start = 0
        while start < prompt_length:
            chunks.append(self.first_chunk(Span(start, prompt_length)))
            start = chunks[-1].stop
        return chunks

    def _prefilled_again(self, counts: Counter[tuple[int, int]]) -> Counter[tuple[int, int]]:
        """The requests that these turn into when they pass `reread_length`."""
        again = Counter[tuple[int, int]]()
        limit = self.reread_length
        for (prompt, new), count in counts.items():
            if limit is not None and outgrows(limit, prompt, new):
                again[limit + 1, prompt + new - limit - 1] += count
        return again

    def _growing_steps(self, prompts: Counter[int], lengths: set[int], is_one_batch: bool) -> set[Shape]:
        """The prefill and decode steps at each capacity that a growing cache passes through."""
        if is_one_batch:
            first = self.capacity(max(prompts, default=0) + 1)
            decodes = {self.decode_shape(length, max(first, self.capacity(length + 1))) for length in lengths}
            return decodes | self._batch_prefills(prompts, first)
        steps = set()
        for capacity in {self.capacity(length + 1) for length in lengths | prompts.keys()}:
            fitting = Counter({prompt: count for prompt, count in prompts.items() if prompt < capacity})
            steps |= self._any_prefills(fitting, capacity)
            steps.add(self.decode_shape(capacity, capacity))
        return steps

    def _batch_prefills(self, prompts: Counter[int], capacity: int) -> set[Shape]:
        """The prefill steps of prompts that are all admitted at once."""
        queues = [deque(self._chunks(prompt)) for prompt in prompts.elements()]
        steps = set()
        while queues := [queue for queue in queues if queue]:
            shape, taken = self.prefill_batch([queue[0] for queue in queues], capacity)
            steps.add(shape)
            for index in taken:
                queues[index].popleft()
        return steps

    def _any_prefills(self, prompts: Counter[int], capacity: int) -> set[Shape]:
        """The prefill steps of prompts that may be admitted in any groups."""
        # Only a prompt's first and last chunks are its own. Those between are the longest prompt's too.
        longest = self._chunks(max(prompts, default=0))
        alike = Counter(self._one_row(span, capacity) for span in longest[1:])
        for prompt, count in prompts.items():
            last = longest[bisect.bisect_left(longest, prompt, key=lambda chunk: chunk.stop)]
            for chunk in {longest[0], last}:
                alike[self._one_row(chunk.head(prompt - chunk.start), capacity)] += count
        return {shape._replace(rows=rows) for shape, count in alike.items() for rows in self._row_counts(shape, count)}


def _lengths_in_lockstep(requests: Counter[tuple[int, int]]) -> set[int]:
    """The longest row of each decode step, when all requests start together and run to their budgets."""
    most_new = max((new for _, new in requests), default=0)
    return {max(prompt + made for prompt, new in requests if made < new) for made in range(1, most_new)}


def _union(ranges: Iterable[range]) -> set[int]:
    """The numbers in any of the ranges. Each is visited once, however many ranges hold it."""
    numbers: set[int] = set()
    reached = 0
    for run in sorted(ranges, key=lambda run: run.start):
        numbers.update(range(max(run.start, reached), run.stop))
        reached = max(reached, run.stop)
    return numbers
