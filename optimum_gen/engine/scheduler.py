"""Plans each step, and books what came of it. Plain host code: it knows no tensor."""

from collections import OrderedDict

from optimum_gen.cache.pages import Pages
from optimum_gen.decoding.beam import BeamSearch
from optimum_gen.decoding.drafter import Drafter
from optimum_gen.engine.buckets import Buckets, Shape
from optimum_gen.engine.request import Batch, Request, Results, Scoring, Work
from optimum_gen.engine.sequence import Sequence


class Scheduler:
    """First come, first served. Prompts go before decoding, so that decode steps run as full as they can."""

    def __init__(self, buckets: Buckets, drafter: Drafter, read_interval: int) -> None:
        self.drafter, self.read_interval = drafter, read_interval
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that a cancelled request can leave
        self.running: list[Request] = []  # oldest first
        self.capacity = 0  # the longest text that the cache holds
        self.longest = self.widest = 0  # of the requests submitted since it was last idle
        self._drafts: Batch | None = None  # the last step, if it checked drafts
        self.resize(buckets)

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def resize(self, buckets: Buckets) -> None:
        assert not self.running
        self.buckets, self.pages, self._sampler_rows = buckets, Pages(buckets.slots), list(range(buckets.slots))

    def submit(self, request: Request) -> None:
        self.longest, self.widest = max(self.longest, request.max_length), max(self.widest, request.width)
        self.waiting[request] = None

    def release(self, request: Request) -> None:
        """Forget a request, whether it has finished, is running or still waits."""
        self.waiting.pop(request, None)
        if request.sampler_rows:
            self.running.remove(request)
            self._sampler_rows += request.sampler_rows
            request.sampler_rows = []
            for table in request.tables():
                self.pages.release(table)
        self.drafter.forget(request)
        if self.idle:
            self.longest, self.widest, self._drafts = 0, 0, None

    def plan(self) -> Batch:
        if self._drafts and (rows := self.drafter.still_agreeing(self._drafts)):
            return self._batch(self._drafts.shape, rows, self._drafts.column + 1)
        self._admit()
        self.capacity = max(self.capacity, self._capacity_needed())
        readers = [request for request in self.running if request.unread()]
        return self._plan_prompts(readers) if readers else self._plan_decode()

    def commit(self, batch: Batch, results: Results) -> list[Request]:
        """Returns the requests that have news: tokens on the host, or their end."""
        self._drafts = batch if batch.shape.kind == "draft" else None
        for work in batch.rows.values():
            work.request.table.length = work.start + batch.column + 1 if self._drafts else work.stop
        for sequence in batch.picks.values():
            sequence.picked += not sequence.is_beam
        news = [request for request in self.running if self._accept(request, results)]
        for request in news:
            if request.finished:
                self.release(request)
        return news

    def _admit(self) -> None:
        while self.waiting and next(iter(self.waiting)).width <= len(self._sampler_rows):
            request, _ = self.waiting.popitem(last=False)
            request.sampler_rows = [self._sampler_rows.pop() for _ in range(request.width)]
            self.pages.reserve(request.table, 1)
            self.running.append(request)

    def _capacity_needed(self) -> int:
        if not self.buckets.grows:
            return self.buckets.capacity(self.longest)
        decodes = not any(request.unread() for request in self.running)
        return self.buckets.capacity(
            max(
                each.length + (decodes or bool(each.unread())) if isinstance(each, Sequence) else each.max_length
                for each in self.running
            )
        )

    def _plan_prompts(self, readers: list[Request]) -> Batch:
        chunks = [(request, self.buckets.first_chunk(span)) for request in readers if (span := request.unread())]
        chunks.sort(key=lambda chunk: chunk[1].scored)  # contexts first, so that continuations share steps
        shape, taken = self.buckets.prefill_batch([span for _, span in chunks], self.capacity)
        return self._batch(shape, {row: chunks[index][0].work(chunks[index][1]) for row, index in enumerate(taken)})

    def _plan_decode(self) -> Batch:
        texts = [text for request in self.running if isinstance(request, Sequence) for text in request.texts()]
        width, works = self.drafter.propose(texts, self.buckets, self.capacity)
        for work in works:
            self.pages.reserve(work.request.table, work.stop)
        shape = self.buckets.decode_shape(max(work.stop for work in works), self.capacity, width)
        return self._batch(shape, {work.request.table.pages[0]: work for work in works})  # each is attended in place

    def _batch(self, shape: Shape, rows: dict[int, Work], column: int = 0) -> Batch:
        picks = {
            row: work.request
            for row, work in rows.items()
            if isinstance(work.request, Sequence) and work.stop >= work.request.length
        }
        picking = dict.fromkeys(sequence for sequence in picks.values() if not sequence.is_beam)
        reads = {}
        if any(self._cannot_wait(sequence, shape) for sequence in picking):
            sequences = (each for each in self.running if isinstance(each, Sequence) and not each.is_beam)
            reads = {each: due for each in sequences if (due := each.unseen + (each in picking))}
        return Batch(shape, rows, picks, reads, self.pages.take_copies(), column)

    def _cannot_wait(self, sequence: Sequence, shape: Shape) -> bool:
        """Whether the host must read the token that is about to be picked at once, and not some steps later."""
        return (
            shape.kind != "decode"
            or bool(self.buckets.draft_tokens)
            or bool(self.waiting)  # a finished row should give up its place at once
            or sequence.needs_host
            or sequence.unseen + 1 >= self.read_interval
            or sequence.picked + 1 == sequence.max_new_tokens
            or sequence.length == self.buckets.reread_length
        )

    def _accept(self, request: Request, results: Results) -> bool:
        """Whether the step brought this request news."""
        if isinstance(request, BeamSearch):
            if request.texts()[0] not in results:
                return False
            request.advance(results, self.pages)
        elif request not in results:
            return False
        elif isinstance(request, Scoring):
            request.accept(results[request])
            return request.finished
        elif isinstance(request, Sequence):
            for result in results[request]:
                if not request.finished:  # tokens past a stop are discarded
                    request.accept(result)
            if request.length - 1 == self.buckets.reread_length:
                request.read_again()
        return True
