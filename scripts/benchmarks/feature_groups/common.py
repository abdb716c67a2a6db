"""What the groups of features share."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from optimum_gen import Generator
from optimum_gen.diagnostics.prose import reference_prose

from .._limits import Limits
from .._timing import PLAIN

ROUNDS = 2


class Row(NamedTuple):
    label: str
    rate: float  # tokens a second
    ratio: float  # our speed over the reference's
    reference: str


class Size(NamedTuple):
    rows: int
    prompt: int
    new: int

    def __str__(self) -> str:
        return f"{self.rows} x ({self.prompt} in, {self.new} out)"


class Bench:
    """The model under test, and whatever is slow to make and serves several groups."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._generators: dict[int, Generator] = {}
        self._bandwidth = 0.0

    def generator(self, rows: int) -> Generator:
        if rows not in self._generators:
            self._generators[rows] = Generator.from_pretrained(self.model, batch_size=rows, **PLAIN)
        return self._generators[rows]

    def prompts(self, rows: int, length: int) -> list[list[int]]:
        """Pieces of real prose, since the cost of sampling depends on the logits."""
        starts = (997 * row % (len(self._prose) - length) for row in range(rows))
        return [self._prose[start : start + length] for start in starts]

    def bandwidth(self) -> float:
        """The best reading so far, since one on a shared host can be far too low."""
        self._bandwidth = max(self._bandwidth, self._limits.bandwidth())
        return self._bandwidth

    @cached_property
    def _limits(self) -> Limits:
        return Limits()

    @cached_property
    def peaks(self) -> dict[str, float]:
        return self._limits.peaks()

    @cached_property
    def _prose(self) -> list[int]:
        return self.generator(1).tokenizer(reference_prose(), verbose=False).input_ids


Group = Callable[[Bench], Iterator[Row]]
