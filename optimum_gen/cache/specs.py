"""What a layer keeps between steps. The pool, the step and `plan` read this, and know no family."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from optimum_gen.parallel.plan import Shard


class PerToken(NamedTuple):
    """A buffer with `heads` rows of `width` values for each position. The attention's child `module` writes it."""

    module: str
    heads: int
    width: int


class PerSequence(NamedTuple):
    """A float32 buffer with a row of this shape for each sequence, however long."""

    shape: tuple[int, ...]


Buffer = PerToken | PerSequence


@dataclass(frozen=True)
class KeyValue:
    """A key and a value for each token. Sizes that are left out are the architecture's."""

    kv_heads: int | None = None
    head_dim: int | None = None
    source: int | None = None  # an earlier layer of the same sizes, whose cache this one reads instead of keeping any

    def shard(self, whole: Shard) -> Shard:
        """A rank's place in this layer, from its place in the model."""
        return replace(whole, kv_heads=self.kv_heads or whole.kv_heads, head_dim=self.head_dim or whole.head_dim)

    def cached_heads(self, whole: Shard) -> int:
        return len(self.shard(whole).own_kv_heads)

    def buffers(self, whole: Shard) -> tuple[Buffer, ...]:
        sizes = self.cached_heads(whole), self.shard(whole).head_dim
        return (PerToken("k_cache", *sizes), PerToken("v_cache", *sizes)) if self.source is None else ()


@dataclass(frozen=True)
class Latent:
    """One row of `width` values for each token, which all heads share, and so is whole on every rank."""

    width: int
    index_width: int = 0  # under sparse attention, of the key by which the indexer scores the token

    def shard(self, whole: Shard) -> Shard:
        return whole

    def cached_heads(self, whole: Shard) -> int:
        return 1

    def buffers(self, whole: Shard) -> tuple[Buffer, ...]:
        latent = PerToken("k_cache", 1, self.width)
        return (latent, PerToken("index_cache", 1, self.index_width)) if self.index_width else (latent,)


@dataclass(frozen=True)
class RecurrentShard(Shard):
    """Its `kv_heads` are the groups that share a query and a key of `head_dim` features. Each head has a value."""

    value_dim: int = 1

    @property
    def channels(self) -> tuple[int, int, int]:
        """This rank's features of queries, keys and values."""
        keys = len(self.own_kv_heads) * self.head_dim
        return keys, keys, len(self.own_heads) * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """For each sequence, the last inputs of a convolution over `taps` tokens, and a matrix for each head."""

    heads: int
    groups: int
    key_dim: int
    value_dim: int
    taps: int

    def shard(self, whole: Shard) -> RecurrentShard:
        return RecurrentShard(
            self.heads, self.groups, self.key_dim, whole.rank, whole.ranks, whole.width_unit, self.value_dim
        )

    def cached_heads(self, whole: Shard) -> int:
        return 0

    def buffers(self, whole: Shard) -> tuple[Buffer, ...]:
        own = self.shard(whole)
        return PerSequence((self.taps - 1, sum(own.channels))), PerSequence(
            (len(own.own_heads), self.key_dim, self.value_dim)
        )


@dataclass(frozen=True)
class Stateless:
    """A layer that is only an MLP or experts, and keeps nothing."""

    def shard(self, whole: Shard) -> Shard:
        return whole

    def cached_heads(self, whole: Shard) -> int:
        return 0

    def buffers(self, whole: Shard) -> tuple[Buffer, ...]:
        return ()


StateSpec = KeyValue | Latent | Recurrent | Stateless
