"""The speed that a card's bandwidth and FLOPs allow. Only work that no implementation can avoid is counted."""

from typing import NamedTuple

from optimum_gen.cache.specs import KeyValue, Latent, Recurrent, Stateless
from optimum_gen.model.family import Architecture
from optimum_gen.planning.footprint import Footprint

# For each feature of a query head and each attended position. Latent values may be narrower, so only scores count.
PRODUCTS = {KeyValue: 2, Latent: 1, Recurrent: 0, Stateless: 0}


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
        attended = length * self._attention_products(self._mean_attended(1, length))
        products = length * own.layer_products + own.head_products + attended
        return StepTime(own.weights_read / self.bandwidth, 2 * rows * products / self.flops)

    def decode(self, rows: int, shortest: int, longest: int) -> StepTime:
        """The mean step, while each row grows from attending `shortest` positions to `longest`."""
        own, attended = self.footprint, self._mean_attended(shortest, longest)
        owners = self.architecture.cache_owners
        cache = sum(own.cache_per_position[owner] * count for owner, count in zip(owners, attended, strict=True))
        products = own.layer_products + own.head_products + self._attention_products(attended)
        return StepTime(
            (own.weights_read + rows * (cache + own.state_per_text)) / self.bandwidth, 2 * rows * products / self.flops
        )

    def _attention_products(self, attended: list[float]) -> float:
        """Scores and weighted values of one token, which attends to so many positions in each layer."""
        total = 0.0
        for kind, count in zip(self.architecture.layers, attended, strict=True):
            own = kind.state.shard(self.footprint.shard)
            total += count * PRODUCTS[type(kind.state)] * len(own.own_heads) * own.head_dim
        return total

    def _mean_attended(self, shortest: int, longest: int) -> list[float]:
        """For each layer. One with a window attends to no more than that."""
        lengths, windows = range(shortest, longest + 1), [kind.window or longest for kind in self.architecture.layers]
        means = {window: sum(min(length, window) for length in lengths) / len(lengths) for window in set(windows)}
        return [means[window] for window in windows]
