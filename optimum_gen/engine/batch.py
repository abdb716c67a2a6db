"""What the scheduler hands to the runner for one step, and what it gets back."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from optimum_gen.cache.pages import Copy
from optimum_gen.cache.states import Move
from optimum_gen.engine.shapes import Shape

if TYPE_CHECKING:
    from optimum_gen.engine.sequence import Sequence
    from optimum_gen.engine.state import RequestState

ON_DEVICE = -1  # stands for a token that was sampled, and that the host has not read yet


class Work(NamedTuple):
    """One row of a step: `tokens` go into the request's KV cache, from position `start` on."""

    request: RequestState
    start: int
    tokens: list[int]
    length: int  # of the sequence that they are computed in, which some RoPE variants depend on
    targets: list[int] | None = None  # when scoring, the token that follows each one
    move: Move | None = None  # of its recurrent state

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def attended_pages(works: Iterable[Work], page_size: int, is_windowed: bool = False) -> list[list[int]]:
    """Each row's pages, as far as its last new position."""
    return [work.request.table.pages_in(is_windowed)[: -(-work.stop // page_size)] for work in works]


class Batch(NamedTuple):
    """One step, planned. A request's row here is neither its address in the cache nor its row in the sampler."""

    shape: Shape
    rows: dict[int, Work]
    picks: dict[int, Sequence]  # the rows for which a token is sampled, or whose beams get their candidates
    reads: dict[Sequence, int]  # how many of each one's tokens the host then waits for
    copies: list[Copy]
    column: int = 0  # of a draft. The model runs for the first, and the others use its logits
    downloads: Collection[Sequence] = ()  # their tokens start for the host now, and the next step's `reads` take them
    reads_download: bool = False  # `reads` are all in the last step's download, so the host does not wait for this step


class TokenResult(NamedTuple):
    """One token as read from the device. `alternatives` lists the likeliest tokens, best first."""

    token: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()
    is_greedy: bool = False
    score: float = 0.0  # for a beam, the log-probability after penalties


Results = dict["RequestState", list[TokenResult]]  # new tokens, scored targets or a beam's candidates
