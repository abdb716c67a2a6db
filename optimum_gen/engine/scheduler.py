"""Gives slots to waiting requests, and picks what the next step works on."""

from collections import OrderedDict

from optimum_gen.engine.buckets import Buckets, Shape
from optimum_gen.engine.sequence import Chunk, Request, Sequence


class Scheduler:
    """First come, first served. Prompts go before decoding, so that decode steps run as full as they can."""

    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that a cancelled request can leave
        self.running: list[Request] = []  # oldest first
        self._free = list(range(buckets.slots))

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def submit(self, request: Request) -> None:
        self.waiting[request] = None

    def admit(self) -> list[Request]:
        """Move waiting requests into free slots, and return them."""
        admitted = []
        while self.waiting and next(iter(self.waiting)).width <= len(self._free):
            request, _ = self.waiting.popitem(last=False)
            request.slots, self._free = self._free[: request.width], self._free[request.width :]
            request.plan(self.buckets)
            admitted.append(request)
        self.running += admitted
        return admitted

    def release(self, request: Request) -> None:
        """Forget a request, whether it has finished, is running or still waits."""
        self.waiting.pop(request, None)
        if request.slots:
            self.running.remove(request)
            self._free, request.slots = sorted(self._free + request.slots), []

    def resize(self, buckets: Buckets) -> None:
        assert not self.running
        self.buckets, self._free = buckets, list(range(buckets.slots))

    def next_prefill(self, capacity: int) -> tuple[Shape, list[tuple[Request, Chunk]]] | None:
        """Take the chunks of the next prefill step, if any are left."""
        unread = [request for request in self.running if request.chunks]
        if not unread:
            return None
        unread.sort(key=lambda request: request.chunks[0].span.scored)  # contexts first, so continuations share steps
        shape, taken = self.buckets.prefill_batch([request.chunks[0].span for request in unread], capacity)
        return shape, [(unread[index], unread[index].chunks.popleft()) for index in taken]

    def decoding(self) -> list[Sequence]:
        return [request for request in self.running if isinstance(request, Sequence) and not request.chunks]
