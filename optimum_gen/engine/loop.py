"""The generation loop: admit, run one step, and now and then read the new tokens."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from tqdm import tqdm

from optimum_gen.decoder import Decoder
from optimum_gen.engine.buckets import Buckets, Shape, Span
from optimum_gen.engine.runner import Runner
from optimum_gen.engine.sampling import candidates_needed
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.sequence import Chunk, Request, Scoring, Sequence

MEMORY_REMEDY = (
    "Lower --batch_size, --max_new_tokens, --max_input_tokens or --prefill_chunk; "
    "or add --limit_hpu_graphs, a larger --bucket_size or --bf16; or use more cards."
)


class Engine:
    """Requests join and leave the running batch between steps. On several ranks, each makes the same calls."""

    def __init__(self, decoder: Decoder, eos_ids: Collection[int], measuring: bool = False) -> None:
        """While `measuring` for FP8, nothing but real text may run: no filler, and no step past a stop."""
        self.decoder, self.device, self.measuring = decoder, decoder.device, measuring
        self.buckets = Buckets.from_options(self.device.options, self.device.default_prefill_chunk)
        self.scheduler = Scheduler(self.buckets)
        with self._running():
            self.runner = Runner(decoder, self.buckets.slots, eos_ids)
        self.read_interval = 1 if measuring else self.device.read_interval
        self.decode_steps = 0
        self.just_picked: dict[int, Sequence] = {}  # by slot: whose logits the last step left in the runner
        self._longest = 0  # of the requests submitted since the engine was last idle
        self._unread: list[dict[int, Sequence]] = []  # for each turn in the runner's history, who got a token

    def submit(self, request: Request) -> None:
        self._longest = max(self._longest, request.max_length)
        self.scheduler.submit(request)

    def cancel(self, request: Request) -> None:
        """Stop work on a request and free its slot. Nothing happens if it has finished."""
        request.finished = True
        self._release(request)

    def step(self) -> list[Request]:
        """Run the model once. Returns the requests that have news: tokens that reached the host, or their end."""
        if self.scheduler.idle:
            return []
        try:
            with self._running():
                return self._step()
        except BaseException as error:
            # Half a step leaves the cache and the host at odds, so no running request can be trusted.
            for request in list(self.scheduler.running):
                request.failure = error
                self.cancel(request)
            self.runner.programs.drop("a step failed")
            self.runner.release()
            self._unread = []
            raise

    def job_shapes(self, lengths: Collection[tuple[int, int]], stops_early: bool = True) -> list[Shape]:
        """The shapes that (prompt length, new tokens) requests can reach here."""
        capacity = self.buckets.capacity(max(prompt + new for prompt, new in lengths))
        return self.buckets.job_shapes(lengths, max(capacity, self.runner.capacity), stops_early)

    def warm_up(self, shapes: list[Shape], samplers: Iterable[int], progress: bool = False) -> None:
        """Run each shape and sampler once on filler, so that no request has to wait for a graph to be built."""
        assert self.scheduler.idle, "filler would overwrite running requests"
        if self.measuring:
            return
        runner = self.runner
        with self._running():
            for shape in tqdm(shapes, desc="Warming up", unit="shape", disable=not progress, leave=False):
                runner.reserve(shape.capacity)
                runner.programs.cause = "warm-up"
                runner.open_slot(0, penalized=[])
                filler = {slot: Chunk(Span(0, 1), [0], 1) for slot in range(shape.rows)}
                if shape.kind == "decode":
                    runner.decode(shape, {}, turn=0)
                elif shape.kind == "score":
                    runner.score(shape, filler)
                else:
                    runner.prefill(shape, filler, picking=(), turn=0)
            for candidates in samplers:
                runner.sample({}, candidates, turn=0)
            self.device.synchronize()
        runner.programs.cause = "not covered by warm-up"
        self._rest()

    @contextmanager
    def _running(self) -> Iterator[None]:
        # The engine's tensors outlive the call, so they must not become inference tensors of the caller's.
        with torch.inference_mode(False), torch.no_grad(), self.device.explaining_memory("generating", MEMORY_REMEDY):
            yield

    def _step(self) -> list[Request]:
        self.just_picked, admitted = {}, self.scheduler.admit()
        self.runner.reserve(self._capacity_needed())
        for request in admitted:
            self.runner.open_slot(_slot(request), _penalized_tokens(request))
        if batch := self.scheduler.next_prefill(self.runner.capacity):
            return self._score(*batch) if batch[0].kind == "score" else self._prefill(*batch)
        return self._decode()

    def _capacity_needed(self) -> int:
        if not self.buckets.grows:
            return self.buckets.capacity(self._longest)
        running = self.scheduler.running
        prompts_pending = any(request.chunks for request in running)
        return self.buckets.capacity(max(_length_after_step(request, prompts_pending) for request in running))

    def _score(self, shape: Shape, batch: list[tuple[Request, Chunk]]) -> list[Request]:
        results = self.runner.score(shape, {_slot(request): chunk for request, chunk in batch})
        for (request, chunk), tokens in zip(batch, results, strict=True):
            assert isinstance(request, Scoring)
            request.accept(chunk, tokens)
        finished = [request for request, _ in batch if request.finished]
        for request in finished:
            self._release(request)
        return finished

    def _prefill(self, shape: Shape, batch: list[tuple[Request, Chunk]]) -> list[Request]:
        picking = {
            _slot(request): request for request, _ in batch if isinstance(request, Sequence) and not request.chunks
        }
        self.runner.prefill(shape, {_slot(request): chunk for request, chunk in batch}, picking, len(self._unread))
        return self._after_pick(picking, first_tokens=True) if picking else []

    def _decode(self) -> list[Request]:
        sequences = {_slot(sequence): sequence for sequence in self.scheduler.decoding()}
        positions = {slot: sequence.length - 1 for slot, sequence in sequences.items()}
        shape = self.buckets.decode_shape(max(positions.values()) + 1, self.runner.capacity)
        self.runner.decode(shape, positions, len(self._unread))
        self.decode_steps += 1
        return self._after_pick(sequences, first_tokens=False)

    def _after_pick(self, sequences: dict[int, Sequence], first_tokens: bool) -> list[Request]:
        if candidates := candidates_needed((each.params for each in sequences.values()), self.decoder.vocab_size):
            self.runner.sample(sequences, candidates, len(self._unread))
        self._unread.append(sequences)
        self.just_picked = sequences
        for sequence in sequences.values():
            sequence.picked += 1
        must_read = (
            first_tokens
            or len(self._unread) >= self.read_interval
            or bool(self.scheduler.waiting)  # a finished row should give up its slot at once
            or any(each.watches_text or each.picked == each.max_new_tokens for each in sequences.values())
        )
        return self._read() if must_read else []

    def _read(self) -> list[Request]:
        turns, self._unread = self._unread, []
        involved = dict.fromkeys(sequence for turn in turns for sequence in turn.values() if not sequence.finished)
        with_details = any(sequence.params.logprobs or sequence.params.top_logprobs for sequence in involved)
        for sequences, results in zip(turns, self.runner.read(with_details), strict=False):
            for slot, sequence in sequences.items():
                if not sequence.finished:  # tokens past a stop are discarded
                    sequence.accept(results[slot])
        for sequence in involved:
            if sequence.finished:
                self._release(sequence)
        return list(involved)

    def _release(self, request: Request) -> None:
        self.scheduler.release(request)
        if self.scheduler.idle:
            self._rest()

    def _rest(self) -> None:
        self._longest, self._unread = 0, []
        if not self.device.options.keeps_cache:
            self.runner.release()


def _slot(request: Request) -> int:
    assert request.slot is not None
    return request.slot


def _penalized_tokens(request: Request) -> list[int] | None:
    return request.prompt if isinstance(request, Sequence) and request.params.repetition_penalty != 1.0 else None


def _length_after_step(request: Request, prompts_pending: bool) -> int:
    if not isinstance(request, Sequence):
        return request.max_length
    return request.length if prompts_pending and request.picked else request.length + 1
