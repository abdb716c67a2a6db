"""Putting the ranks' pieces back together."""

from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.parallel.group import Group


class SumRanks(nn.Module):
    """Adds up the partial sums of a linear layer that was split by input."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def forward(self, partial: Tensor) -> Tensor:
        if self.group.size > 1:
            partial = partial.contiguous()
            self.group.all_reduce(partial)
        return partial

    def gather(self, piece: Tensor, own: range, total: int) -> Tensor:
        """Join the ranks' runs of the last axis. A sum of zero-padded pieces is exact, and allows unequal runs."""
        return piece if self.group.size == 1 else self(F.pad(piece, (own.start, total - own.stop)))
