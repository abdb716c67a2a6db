"""How long decode steps take with and without drafts, as measured while they run."""

from collections import defaultdict, deque
from statistics import median_low
from typing import NamedTuple

from optimum_gen.engine.shapes import Shape

PLAIN_SAMPLES, DRAFT_SAMPLES = 3, 5  # their median ignores a step that the system interrupted
PLAIN_LIFETIME = 64  # steps. After that the context has grown, and a plain step's time is no basis for comparison
DRAFT_LIFETIME = 256  # steps. After that a width that was too slow is tried again
FIRST_CAPTURE_SECONDS = 0.05  # until one has been timed


class _Sample(NamedTuple):
    value: float
    step: int


class StepTimes:
    """A draft step's cost is its time over that of a plain step with as many rows, which varies little with context."""

    def __init__(self, step_overhead: int) -> None:
        self.capture_seconds = FIRST_CAPTURE_SECONDS  # of the first step of a shape, which builds its graph
        self._step_overhead = step_overhead
        self._steps = 0
        self._plain: dict[int, deque[_Sample]] = defaultdict(lambda: deque(maxlen=PLAIN_SAMPLES))  # by rows
        self._costs: dict[int, dict[int, deque[_Sample]]] = defaultdict(dict)  # by rows, and by query length

    def note(self, shape: Shape, seconds: float) -> None:
        """A graph of this shape has been replayed."""
        if shape.query_len == 1:
            self._plain[shape.rows].append(_Sample(seconds, self._steps))
        elif plain_seconds := self.plain_seconds(shape.rows):
            costs = self._costs[shape.rows].setdefault(shape.query_len, deque(maxlen=DRAFT_SAMPLES))
            costs.append(_Sample(seconds / plain_seconds, self._steps))
        self._steps += 1

    def forget_plain_steps(self) -> None:
        """The contexts have changed, and with them the time of a step."""
        self._plain.clear()

    def plain_seconds(self, rows: int) -> float | None:
        """None unless enough such steps have run lately."""
        plain = self._plain[rows]
        is_known = len(plain) == PLAIN_SAMPLES and self._steps - plain[0].step <= PLAIN_LIFETIME
        return _median(plain) if is_known else None

    def cost(self, rows: int, query_len: int) -> float:
        """In plain steps. For a width that has not run lately, each column costs what it does in the nearest one."""
        known = {
            width: costs
            for width, costs in self._costs[rows].items()
            if len(costs) > 1 and self._steps - costs[-1].step <= DRAFT_LIFETIME
        }
        per_column = rows / (self._step_overhead + rows)
        if known:
            nearest = min(known, key=lambda width: abs(width - query_len))
            per_column = max(_median(known[nearest]) - 1, 0) / (nearest - 1)
        return 1 + per_column * (query_len - 1)


def _median(samples: deque[_Sample]) -> float:
    return median_low([sample.value for sample in samples])
