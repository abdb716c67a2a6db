"""What the rest of the code knows about other processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from optimum_gen.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

# By collective back end: how a device that queues work sends it, as it must before each collective.
QUEUE_CUTS: dict[str, Callable[[], object]] = {}
# By back end, what its device must free before the process group ends.
BEFORE_CLOSE: dict[str, Callable[[], None]] = {}


class Group:
    """The ranks that share one model. This base class is the group of one, where nothing needs sending."""

    rank: int = 0
    size: int = 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum a contiguous device tensor over the ranks, in place."""

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous device tensor with rank 0's."""

    def share(self, value: T) -> T:
        """Rank 0's value, sent from host to host."""
        return value

    def gather(self, value: T) -> list[T]:
        """Each rank's value, sent from host to host."""
        return [value]

    def barrier(self) -> None:
        """Wait for every rank."""

    def close(self) -> None:
        """Leave the group."""


def on_first_rank(group: Group, action: Callable[[], T]) -> T:
    """Rank 0 acts. Every rank gets its result, or its InputError."""
    result: Any = None
    if group.rank == 0:
        try:
            result = action()
        except InputError as error:
            result = error
    result = group.share(result)
    if isinstance(result, InputError):
        raise result
    return result
