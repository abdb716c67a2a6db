"""Prompt lookup that nobody asked for. It runs only where it changes no bit of the logits, and only while it pays.

That is on the tuned CPU path in one process. What a wider step costs there differs severalfold between processors and
weight sizes, so it is timed. The clock thus decides how many steps a text takes, but never the text.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from optimum_gen.engine.batch import Batch
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shapes
from optimum_gen.engine.speculative.prompt_lookup import Draft, LookupProposer
from optimum_gen.engine.speculative.proposer import Drafts
from optimum_gen.engine.speculative.step_times import StepTimes

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device
    from optimum_gen.engine.runner import Runner

DRAFT_TOKENS = 7
MOST_ROWS = 8  # more fill a processor's arithmetic, so that a drafted token costs as much as a real one
MOST_SLOTS = 4  # every slot is a row of every step, and warm-up builds the draft steps' graphs too
LEAST_SAVING = 0.1  # of a plain step. A smaller one goes to the host's work on the kept tokens


def looks_up_by_default(device: Device, shapes: Shapes) -> bool:
    """On a card a wider step rounds differently, needs graphs of its own, and makes the host wait for every token."""
    options = device.options
    if options.prompt_lookup_num_tokens is not None or options.draft_tokens or options.habana_defaults:
        return False
    if device.name != "cpu" or not device.captures or options.max_graphs is not None:
        return False
    # A state cannot take a token back, and rejected tokens would count as the experts' load.
    if shapes.is_recurrent or options.count_expert_load:
        return False
    return not shapes.has_slots or shapes.max_rows <= MOST_SLOTS


class DefaultLookup(LookupProposer):
    def __init__(self, step_overhead: int, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(step_overhead)
        self._clock = clock
        self._times = StepTimes(step_overhead)
        self._is_exact = False  # known once a step has been captured
        self._started, self._is_replay = 0.0, False  # of the running step
        self._resting = 0  # steps until it looks again
        # By rows and query length: the plain steps that a graph would have saved, had it been captured.
        self._forgone: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))

    def note_cache_exposed(self) -> None:
        """Drafted tokens would miss a change to the cache, so the clock would decide when it takes effect."""
        self.has_withdrawn = True

    def start(self, runner: Runner) -> None:
        self._programs = runner.programs

    def before(self, batch: Batch) -> None:
        self._started, self._is_replay = self._clock(), batch.shape in self._programs

    def after(self, batch: Batch) -> None:
        if not batch.shape.decodes:
            self._times.forget_plain_steps()
            return
        seconds = self._clock() - self._started
        self._is_exact = self._programs.is_batch_invariant(batch.shape)
        if self._is_replay:
            self._times.note(batch.shape, seconds)
        else:
            self._times.capture_seconds = seconds

    def propose(self, rooms: Mapping[Sequence, int], shapes: Shapes, capacity: int) -> tuple[int, Drafts]:
        rows = shapes.row_rung(len(rooms))
        if self.has_withdrawn or not self._is_exact or rows > MOST_ROWS:
            return 1, {}
        if self._resting:
            self._resting -= 1
            return 1, {}
        self._resting = len(rooms) - 1  # unless drafts promise a saving. So looking costs a batch what it costs one row
        drafts = self._drafts(rooms)
        if not any(draft.tokens for draft in drafts.values()):
            return 1, {}
        plain_seconds = self._times.plain_seconds(rows)
        if not plain_seconds or not (savings := self._savings(drafts, shapes, rows)):
            return 1, {}

        self._resting = 0
        captured = [query_len for query_len in savings if self._is_captured(drafts, query_len, shapes, capacity)]
        query_len = max(captured, key=savings.__getitem__, default=1)
        query_len = self._worth_capturing(rows, savings, savings.get(query_len, 0.0), plain_seconds) or query_len
        return query_len, {sequence: draft.tokens[: query_len - 1] for sequence, draft in drafts.items()}

    def _savings(self, drafts: dict[Sequence, Draft], shapes: Shapes, rows: int) -> dict[int, float]:
        """For each query length that promises to pay, the share of the time that it should save."""
        offers = [(draft, self._lookups[sequence].doubt) for sequence, draft in drafts.items()]
        savings = {}
        for query_len in shapes.draft_query_lens:
            steps = self._steps_done(offers, query_len, shapes)
            saved_steps = steps - self._times.cost(rows, query_len)
            if saved_steps < 0:  # each further token is less likely to be kept
                break
            if saved_steps >= LEAST_SAVING:
                savings[query_len] = saved_steps / steps
        return savings

    def _is_captured(self, drafts: dict[Sequence, Draft], query_len: int, shapes: Shapes, capacity: int) -> bool:
        longest = max(sequence.length + len(draft.tokens[: query_len - 1]) for sequence, draft in drafts.items())
        tables: list[list[int]] = [[] for _ in drafts]  # on the tuned path only their count matters
        return shapes.decode_shape(longest, capacity, query_len, tables) in self._programs

    def _steps_done(self, offers: list[tuple[Draft, float]], query_len: int, shapes: Shapes) -> float:
        """How many plain steps a draft step should be worth. Each offer is a row's draft and its doubt.

        The weights are read until the slowest row ends, and so is every slot. Only the rest is saved row by row.
        """
        gains = [draft.expected_gain(query_len - 1, doubt) if draft.tokens else 0.0 for draft, doubt in offers]
        shared = 1.0 if shapes.has_slots else self._step_overhead / (self._step_overhead + len(gains))
        return 1 + shared * min(gains) + (1 - shared) * sum(gains) / len(gains)

    def _worth_capturing(self, rows: int, savings: dict[int, float], best: float, plain_seconds: float) -> int | None:
        """A query length whose graph would by now have repaid its capture, beside the `best` saving of those at hand.

        A capture takes as long as many steps of a small model, so a text that hardly repeats must not cause one.
        """
        forgone = self._forgone[rows]
        better = [query_len for query_len, saving in savings.items() if saving > best]
        for query_len in better:
            forgone[query_len] += savings[query_len] - best
        chosen = max(better, key=forgone.__getitem__, default=None)
        if chosen is None or forgone[chosen] * plain_seconds < self._times.capture_seconds:
            return None
        forgone.clear()
        return chosen
