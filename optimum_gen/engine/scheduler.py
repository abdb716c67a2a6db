"""The scheduler: plans each step, and commits what came of it. Plain host code that knows no tensor."""

from collections.abc import Collection

from optimum_gen.cache.hybrid import HybridPageAllocator
from optimum_gen.cache.pages import PageAllocator
from optimum_gen.cache.windows import WindowedPageAllocator
from optimum_gen.engine.batch import Batch, Results, Work, attended_pages
from optimum_gen.engine.image_positions import overlaps, with_whole_images
from optimum_gen.engine.prefix_cache import PrefixCache
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shape, Shapes, Span
from optimum_gen.engine.speculative.drafter import Drafter
from optimum_gen.engine.state import RequestState
from optimum_gen.fair_queue import FairQueue


class Scheduler:
    """Admits requests in the order of a `FairQueue`, which also says whom to preempt when rows or pages run out.

    With a slot for each sequence, every step costs the same however few rows decode, so prefill goes first. With
    pages, a prefill chunk and a decode step alternate.
    """

    def __init__(self, shapes: Shapes, drafter: Drafter, read_interval: int) -> None:
        self.drafter, self.read_interval = drafter, read_interval
        self._queue = FairQueue[RequestState]()
        self.running: list[RequestState] = []  # in the order of admission
        self.capacity = 0  # the longest sequence that the cache holds
        self.longest = self.most_beams = 0  # of the requests submitted since it was last idle
        self.preempted = 0  # requests, ever
        self._last: Batch | None = None
        self._overtaken = 0  # prefill steps since the oldest prompt had one
        self._admitted = 0  # requests, since the last decode step
        self.reset(shapes)

    @property
    def waiting(self) -> Collection[RequestState]:
        return self._queue.waiting

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    @property
    def window_pages_held(self) -> int:
        """0 unless the windowed layers have a pool of their own."""
        if not isinstance(self.pages, WindowedPageAllocator):
            return 0
        return self.pages.windowed.count - self.pages.windowed.available

    def reset(self, shapes: Shapes) -> None:
        """Start on an empty cache."""
        assert not self.running
        self.shapes = shapes
        self._sampler_rows = list(range(shapes.max_rows))
        self.pages = PageAllocator(shapes.page_size)
        if shapes.is_recurrent:
            self.pages = HybridPageAllocator(shapes.page_size, shapes.max_rows, shapes.snapshots)
        elif shapes.layer_window:
            self.pages = WindowedPageAllocator(shapes.page_size, shapes.layer_window)
        self._prefix_cache = PrefixCache(self.pages, shapes.shares_prefixes)

    def submit(self, request: RequestState) -> None:
        self.shapes.require_room(request.max_length, len(request.prompt), request.num_beams)
        self.longest = max(self.longest, self._length_to_hold(request))
        self.most_beams = max(self.most_beams, request.num_beams)
        self._queue.add(request, request.ticket)

    def release(self, request: RequestState) -> None:
        """Forget a request, whether it has finished, is running or still waits."""
        self._queue.discard(request)
        if request.sampler_rows:
            self._vacate(request)
        if self.idle:
            self.longest, self.most_beams, self._last = 0, 0, None

    def plan(self) -> Batch:
        last = self._last
        if last and last.shape.kind == "draft" and (rows := self.drafter.still_agreeing(last)):
            return self._batch(last.shape, rows, last.column + 1)
        self.longest = max([self.longest, *map(self._length_to_hold, self.running)])
        capacity = max(self.capacity, self.shapes.capacity(self.longest))
        self.pages.grow(self.shapes.pool_pages(capacity))
        if isinstance(self.pages, WindowedPageAllocator):
            self.pages.windowed.grow(self.shapes.window_pool_pages(capacity))
        while True:  # until a step's own rows were not preempted to make room for it
            self._admit()
            self.capacity = max(self.capacity, self._capacity_needed())
            prefilling = [each for each in self.running if each.prefill_span() and self._prefix_cache.may_start(each)]
            decoding = [each for each in self.running if not each.prefill_span()]
            prefill_has_turn = self.shapes.prefill_goes_first or not decoding or last is None or last.shape.decodes
            if prefilling and prefill_has_turn:
                batch = self._plan_prefill(prefilling, decoding)
            else:
                batch = self._plan_decode(decoding)
            if batch:
                return batch

    def commit(self, batch: Batch, results: Results) -> list[RequestState]:
        """Book a step's results. Returns the requests that have an output: tokens on the host, or their end."""
        self._last = batch
        if batch.shape.decodes:
            self._admitted = 0
        for work in batch.rows.values():
            work.request.table.length = work.start + batch.column + 1 if batch.shape.decodes else work.stop
            if isinstance(self.pages, WindowedPageAllocator):
                self.pages.slide(work.request.table, work.request.earliest_start)
        self._prefix_cache.note(results)
        for sequence in batch.picks.values():
            if not sequence.is_beam:  # a beam gets candidates, of which the search makes new beams
                sequence.num_sampled += 1
            if window := self.shapes.window:
                self.pages.release_before(sequence.table, sequence.table.length + 1 - window)
        updated = [request for request in self.running if request.accept(results, self.pages)]
        for request in updated:
            if request.finished:
                self.release(request)
        for request in reversed(self.running[:]):
            if 0 < request.table.length < request.table.state_length:  # a long continuation has overrun its context
                self._preempt(request)
        return updated

    def _length_to_hold(self, request: RequestState) -> int:
        """Pages are taken as a sequence grows, but a slot costs memory and attention for all of its length."""
        return request.slot_length if self.shapes.has_slots else request.max_length

    def _admit(self) -> None:
        while self.waiting:
            request = self._queue.first()
            if self._would_starve_decoding(request):
                return
            if not self._try_to_start(request) and not self._displace():
                return

    def _try_to_start(self, request: RequestState) -> bool:
        if not self._fits_batch(request) or request.num_beams > len(self._sampler_rows):
            return False
        self._prefix_cache.admit(request)
        if self.shapes.has_slots:
            self.pages.reserve(request.table, 1)
        elif self.running and not self._has_room(request):
            self._prefix_cache.release(request)
            self.pages.release(request.table)
            return False
        self._queue.start(request)
        request.note_admitted()
        request.sampler_rows = [self._sampler_rows.pop() for _ in range(request.num_beams)]
        self.running.append(request)
        self._admitted += 1
        return True

    def _displace(self) -> bool:
        """Preempt a request for a waiting one that is more urgent, or has less than its share. False if none is.

        Never with slots: the whole sequence would be prefilled again, in shapes that a job's warm-up does not cover.
        """
        if self.shapes.has_slots or (displacement := self._queue.displacement()) is None:
            return False
        claimant, displaced = displacement
        if not self._fits_batch(claimant):
            return False
        self._preempt(displaced, claimant)
        self.preempted += 1
        self._try_to_start(claimant)
        return True

    def _would_starve_decoding(self, newcomer: RequestState) -> bool:
        """Where prefill goes first, a run of requests that end with their prefill would keep all others waiting."""
        if not self.shapes.prefill_goes_first or self._admitted < self.shapes.max_rows:
            return False
        return any(each.ticket != newcomer.ticket and not each.prefill_span() for each in self.running)

    def _fits_batch(self, request: RequestState) -> bool:
        """Beams that no step of this batch could hold wait for its end, when the engine makes room for them."""
        most = self.shapes.most_listed(max(self.capacity, self.shapes.capacity(self.longest)))
        listed = request.num_beams * self.shapes.pages_for(request.max_length - 1)
        return request.num_beams <= self.shapes.max_rows and listed <= most

    def _has_room(self, newcomer: RequestState) -> bool:
        """For every prompt that is still to be prefilled, and for one more page for each row that can grow."""
        needed = 0
        for request in (*self.running, newcomer):
            reach = min(request.length + self.pages.size, request.max_length - 1)
            needed += sum(self.pages.lacking(table, reach) for table in request.tables()) + request.num_beams - 1
        return needed <= self.pages.available

    def _vacate(self, request: RequestState) -> None:
        self._prefix_cache.release(request)
        self.drafter.forget(request)
        for table in request.tables():
            self.pages.release(table)
        self.running.remove(request)
        self._sampler_rows += request.sampler_rows
        request.leave()

    def _preempt(self, request: RequestState, displaced_by: RequestState | None = None) -> None:
        self._vacate(request)
        self._queue.requeue(request, displaced_by)

    def _with_pages(self, works: list[Work]) -> list[Work]:
        """Those rows whose requests still run, once all of them have their pages."""
        for work in works:
            while work.request.sampler_rows and not self.pages.reserve(work.request.table, work.stop):
                self._preempt(self._queue.least_entitled())
                self.preempted += 1
        return [work for work in works if work.request.sampler_rows]

    def _capacity_needed(self) -> int:
        if not self.shapes.grows:
            return self.shapes.capacity(self.longest)
        all_decode = not any(request.prefill_span() for request in self.running)
        # The rows of the coming step gain a token.
        lengths = [each.length + 1 if all_decode or each.prefill_span() else each.length for each in self.running]
        return self.shapes.capacity(max(lengths))

    def _plan_prefill(self, prefilling: list[RequestState], decoding: list[RequestState]) -> Batch | None:
        spans = {request: span for request in prefilling if (span := request.prefill_span())}
        order = self._prefill_order(spans)
        is_brief = any(sequence.streams for request in decoding for sequence in request.sequences())
        chunks = [self.shapes.first_chunk(_to_next_cut(request, spans[request]), is_brief) for request in order]
        chunks = [with_whole_images(chunk, request.images) for chunk, request in zip(chunks, order, strict=True)]
        shape, taken = self.shapes.prefill_batch(chunks, self.capacity, is_brief)
        works = [order[index].work(chunks[index]) for index in taken]
        if len(self._with_pages(works)) < len(works):
            return None
        self._overtaken = 0 if any(work.request is prefilling[0] for work in works) else self._overtaken + 1
        if any(overlaps(work.request.images, work.start, work.stop) for work in works):
            shape = shape._replace(has_images=True)
        return self._batch(shape, dict(enumerate(works)))

    def _prefill_order(self, spans: dict[RequestState, Span]) -> list[RequestState]:
        """By whose turn it is. Then contexts go first, so that continuations share steps, and with pages short ones."""
        if self._overtaken >= self.shapes.max_rows:
            return list(spans)
        precedence = self._queue.precedence(list(spans))
        if self.shapes.prefill_goes_first:
            return sorted(spans, key=lambda request: (precedence[request], spans[request].scored))
        return sorted(spans, key=lambda request: (precedence[request], spans[request].scored, spans[request].length))

    def _plan_decode(self, decoding: list[RequestState]) -> Batch | None:
        sequences: list[Sequence] = []
        room = self.shapes.most_listed(self.capacity)
        for request in decoding:
            own = request.sequences()
            reach = min(request.length + self.shapes.draft_tokens, self.capacity)
            room -= len(own) * self.shapes.pages_for(reach)
            if room >= 0 or not sequences:
                sequences += own
        query_len, works = self.drafter.propose(sequences, self.shapes, self.capacity)
        if not (works := self._with_pages(works)):
            return None
        tables = [work.request.table for work in works]
        longest = max(work.stop for work in works)
        shape = self.shapes.decode_shape(longest, self.capacity, query_len, attended_pages(works, self.pages.size))
        rows = self.shapes.decode_rows(tables)
        return self._batch(shape, dict(zip(rows, works, strict=True)))

    def _batch(self, shape: Shape, rows: dict[int, Work], column: int = 0) -> Batch:
        if isinstance(self.pages, HybridPageAllocator):
            for row, work in rows.items():
                move = self.pages.move(work.request.table, work.start, work.stop, work.request.goes_on_from(work))
                rows[row] = work._replace(move=move)
        picks = {row: sequence for row, work in rows.items() if (sequence := work.request.sampled_after(work))}
        return self._with_reads(Batch(shape, rows, picks, {}, self.pages.take_copies(), column))

    def _with_reads(self, batch: Batch) -> Batch:
        """The batch, with the tokens that the host reads once it is sent. If the host waits at all, it reads all.

        Tokens that are wanted soon, but not for planning, are read one step late, so that the device is never idle.
        """
        sampled = {sequence for sequence in batch.picks.values() if not sequence.is_beam}
        if any(self._cannot_wait(sequence, batch.shape) for sequence in sampled):
            return batch._replace(reads=self._unread(sampled))
        if self._last and self._last.downloads and (reads := self._unread(set())):
            batch = batch._replace(reads=reads, reads_download=True)
        # While prompts wait, a finished row should soon give up its place.
        if any(sequence.needs_host or self.waiting for sequence in sampled):
            batch = batch._replace(downloads=list(self._unread(sampled)))
        return batch

    def _unread(self, sampled: set[Sequence]) -> dict[Sequence, int]:
        """How many tokens each sequence has on the device, once those in `sampled` have got another."""
        counts = {}
        for request in self.running:
            for sequence in request.sequences():
                count = sequence.num_pending + 1 if sequence in sampled else sequence.num_pending
                if count and not sequence.is_beam:
                    counts[sequence] = count
        return counts

    def _cannot_wait(self, sequence: Sequence, shape: Shape) -> bool:
        """Whether the host must read the token that is about to be sampled at once, and not some steps later."""
        return (
            shape.kind != "decode"
            or (self.shapes.draft_tokens > 0 and self.drafter.proposer.needs_tokens)
            or sequence.is_restricted
            or sequence.num_pending + 1 >= self.read_interval
            or sequence.num_sampled + 1 == sequence.max_new_tokens
            or sequence.length == self.shapes.reread_length
        )


def _to_next_cut(request: RequestState, span: Span) -> Span:
    return span._replace(stop=min([span.stop, *(cut for cut in request.table.cuts if cut > span.start)]))
