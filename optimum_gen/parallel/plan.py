"""Which heads, and which slice of each weight, one rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from optimum_gen.errors import InputError

LEAST_UNIT = 32  # of a quantized width: kernels take no smaller groups


def share(total: int, parts: int, index: int, offset: int = 0) -> range:
    """Run number `index` when `total` items are cut into `parts` near-equal runs."""
    return range(offset + total * index // parts, offset + total * (index + 1) // parts)


@dataclass(frozen=True)
class Shard:
    """One rank's place in a model with `heads` query heads and `kv_heads` key/value heads."""

    heads: int
    kv_heads: int
    head_dim: int
    rank: int = 0
    ranks: int = 1
    width_unit: int = 1  # a group or a block of the quantized weights

    def __post_init__(self) -> None:
        if self.ranks > self.heads:
            raise InputError(
                f"This model has {self.heads} query heads, too few for {self.ranks} ranks. "
                f"Use a --world_size of at most {self.heads}."
            )

    @property
    def own_kv_heads(self) -> range:
        """Whole heads, or a copy of one when ranks outnumber them."""
        if self.ranks <= self.kv_heads:
            return self.share(self.kv_heads)
        head = next(head for head in range(self.kv_heads) if self.rank in share(self.ranks, self.kv_heads, head))
        return range(head, head + 1)

    @property
    def own_heads(self) -> range:
        """The query heads that read this rank's KV heads, divided among the ranks that hold copies."""
        per_kv_head, kv = self.heads // self.kv_heads, self.own_kv_heads
        if self.ranks <= self.kv_heads:
            return range(kv.start * per_kv_head, kv.stop * per_kv_head)
        team = share(self.ranks, self.kv_heads, kv.start)
        return share(per_kv_head, len(team), team.index(self.rank), offset=kv.start * per_kv_head)

    def share(self, total: int) -> range:
        return share(total, self.ranks, self.rank)

    def own_width(self, total: int) -> range:
        """Whole units. Where those are too few, ranks share one, and each keeps its scale."""
        unit = self.width_unit
        while (units := -(-total // unit)) < self.ranks and unit > 1:
            if unit % 2 or unit // 2 < LEAST_UNIT:
                raise InputError(
                    f"A width of {total}, quantized in groups of {self.width_unit}, cannot be cut for {self.ranks} "
                    f"ranks. Use a --world_size of at most {units}, or for experts --parallel_strategy ep."
                )
            unit //= 2
        own = self.share(units)
        return range(own.start * unit, min(own.stop * unit, total))


class Part(Enum):
    """What a stretch of a weight's features belongs to."""

    QUERY = auto()
    KEY_VALUE = auto()
    WIDTH = auto()


QUERY, KEY_VALUE, WIDTH = Part
OUTPUT_AXIS, INPUT_AXIS = 0, 1


@dataclass(frozen=True)
class Split:
    """How a linear layer is cut. `runs(shard, size)` lists the features to keep, in the order to keep them."""

    axis: int
    runs: Callable[[Shard, int], list[range]]


class Stored(NamedTuple):
    """A place in a checkpoint: the tensor `name`, or `part` of it if it is a stack of this `shape`."""

    name: str
    shape: tuple[int, ...] | None = None
    part: tuple[int | slice, ...] = ()
    transposed: bool = False  # that part is [inputs, outputs]


def by_output(*parts: Part) -> Split:
    """Each rank computes some of the outputs. Several parts describe a fused weight, in stored order."""
    return Split(OUTPUT_AXIS, lambda shard, size: _runs(parts, shard, size))


def by_input(part: Part) -> Split:
    """Each rank computes a partial sum, which the layer adds up. Rank 0 alone keeps the bias."""
    return Split(INPUT_AXIS, lambda shard, size: _runs((part,), shard, size))


def by_token() -> Split:
    """For the output head."""
    return Split(OUTPUT_AXIS, lambda shard, size: [shard.share(size)])


def by_head(axis: int) -> Split:
    """For features that fall equally to the query heads, however many each has."""

    def runs(shard: Shard, size: int) -> list[range]:
        own, each = shard.own_heads, size // shard.heads
        return [range(own.start * each, own.stop * each)]

    return Split(axis, runs)


def by_kv_head() -> Split:
    """For a fused weight that stores each KV head's queries, key and value together. Kept as all q, all k, all v."""

    def runs(shard: Shard, _size: int) -> list[range]:
        per_kv_head = shard.heads // shard.kv_heads
        queries = [head + 2 * (head // per_kv_head) for head in shard.own_heads]
        keys = [head * (per_kv_head + 2) + per_kv_head for head in shard.own_kv_heads]
        heads = [*queries, *keys, *(key + 1 for key in keys)]
        return [range(head * shard.head_dim, (head + 1) * shard.head_dim) for head in heads]

    return Split(OUTPUT_AXIS, runs)


def _runs(parts: tuple[Part, ...], shard: Shard, size: int) -> list[range]:
    runs, offset = [], 0
    for part in parts:
        if part is WIDTH:
            total, unit = size // len(parts), 1
            own = shard.own_width(total)
        else:
            total, own = (shard.heads, shard.own_heads) if part is QUERY else (shard.kv_heads, shard.own_kv_heads)
            unit = shard.head_dim
        runs.append(range(offset + own.start * unit, offset + own.stop * unit))
        offset += total * unit
    return runs
