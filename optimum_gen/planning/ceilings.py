"""The speed that a card's bandwidth and FLOPs allow. Only work that no implementation can avoid is counted."""

from typing import NamedTuple

from optimum_gen.model.family import Architecture
from optimum_gen.planning.footprint import Footprint


class StepTime(NamedTuple):
    """In seconds. Reading and arithmetic overlap, so a step takes the longer of them."""

    reading: float
    arithmetic: float

    @property
    def seconds(self) -> float:
        return max(self)

    @property
    def limit(self) -> str:
        return "bandwidth" if self.reading >= self.arithmetic else "FLOPs"


class Roofline(NamedTuple):
    """One rank on its card."""

    architecture: Architecture
    footprint: Footprint
    bandwidth: float
    flops: float

    def prefill(self, rows: int, length: int) -> StepTime:
        own = self.footprint
        attended = length * sum(self._mean_attended(1, length))
        products = length * own.layer_products + own.head_products + attended * self._products_per_attended
        return StepTime(own.weights_read / self.bandwidth, 2 * rows * products / self.flops)

    def decode(self, rows: int, shortest: int, longest: int) -> StepTime:
        """The mean step, while each row grows from attending `shortest` positions to `longest`."""
        own, attended = self.footprint, self._mean_attended(shortest, longest)
        cache = sum(size * count for size, count in zip(own.cache_per_position, attended, strict=True))
        products = own.layer_products + own.head_products + sum(attended) * self._products_per_attended
        return StepTime((own.weights_read + rows * cache) / self.bandwidth, 2 * rows * products / self.flops)

    @property
    def _products_per_attended(self) -> int:
        """A score and a weighted value, for each query head."""
        return 2 * len(self.footprint.shard.own_heads) * self.architecture.head_dim

    def _mean_attended(self, shortest: int, longest: int) -> list[float]:
        """For each layer. One with a window attends to no more than that."""
        lengths, windows = range(shortest, longest + 1), [kind.window or longest for kind in self.architecture.layers]
        means = {window: sum(min(length, window) for length in lengths) / len(lengths) for window in set(windows)}
        return [means[window] for window in windows]
