"""What a session asks of an engine. `EngineCore`, `PlainEngine`, `PoolingEngine` and `Fleet` are the engines."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from optimum_gen.request import Output, Request

if TYPE_CHECKING:
    from torch import Tensor

    from optimum_gen.engine.warm_up import Workload
    from optimum_gen.loading.updating.catalog import Catalog
    from optimum_gen.model.decoder import Decoder


class Stats(NamedTuple):
    """Plain counts, which any thread may read at any time."""

    waiting: int
    running: int
    rows: int  # how many sequences can be decoded together
    graphs_built: int = 0
    decode_steps: int = 0
    drafted: int = 0  # tokens
    accepted: int = 0
    pages: int = 0  # in the pool
    pages_held: int = 0  # the others are free, or hold a prefix that may be evicted
    window_pages_held: int = 0  # where windowed layers have a pool of their own
    preempted: int = 0  # requests that had to give up their pages, ever

    def only_totals(self) -> Stats:
        """The counts that only ever grow, and 0 for those that describe the present."""
        totals = ("graphs_built", "decode_steps", "drafted", "accepted", "preempted")
        return Stats(0, 0, 0, **{name: getattr(self, name) for name in totals})

    @classmethod
    def summed(cls, each: Iterable[Stats]) -> Stats:
        return cls(*map(sum, zip(*each, strict=True)))

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.drafted, 1)


class TokenLogits(NamedTuple):
    """The logits that one token was sampled from, on the host."""

    position: int  # among the request's new tokens. After preemption, one may be sampled a second time
    logits: Tensor


class Engine(Protocol):
    """Runs requests a step at a time. It is not thread-safe, except for `stats` and `wake`."""

    model: Any

    @property
    def decoder(self) -> Decoder | None: ...

    @property
    def past_key_values(self) -> list[list[Tensor]] | None: ...

    def submit(self, request_id: int, request: Request) -> None:
        """Queue a request. Raises `InputError` for one that could never run."""

    def cancel(self, request_id: int) -> None:
        """Free what a request holds. It gives no more outputs.

        It may have finished already, if an interrupt kept its last output from the session.
        """

    def step(self) -> list[Output]:
        """Run the model at most once. If that raises, the next step reports each request that was lost with it."""

    def wake(self) -> None:
        """End a step that only waits for other processes."""

    def warm_up(self, workload: Workload, progress: bool = False) -> None:
        """Build every graph that this workload can reach."""

    def drop_graphs(self, cause: str) -> None: ...

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        """The logits at every position of one sequence, on the host. Steps keep too few, so this is a pass apart."""

    def last_logits(self) -> dict[int, TokenLogits]:
        """By id, for each request that got a token in the last step."""

    def stats(self) -> Stats: ...

    def weight_catalogs(self) -> list[Catalog]:
        """The weights of each part of the model. Raises `InputError` if they cannot be updated."""

    # The rest is called only while no request is unfinished.

    def forget_results(self) -> None:
        """Forget all that was computed with the weights and kept for later requests, such as the prefix cache."""

    def free_cache(self) -> None:
        """Give up the KV cache's memory. No request may come until `restore_cache`."""

    def restore_cache(self) -> None:
        """Take that memory back. If it is not to be had, this raises and may be called again."""
