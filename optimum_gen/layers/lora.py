"""Layers that add each row's own LoRA adapter. The adapters lie one behind another along the rank."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.kernels import Kernels, add_own_ranks
from optimum_gen.devices.overwriting import Writer, find_writer


class Choice:
    """The adapter of each row in the step that is running, since families call their linear layers without the step."""

    def __init__(self) -> None:
        self.numbers: dict[str | None, int] = {None: 0}  # by name
        self.rows: Tensor | None = None

    @contextmanager
    def of(self, rows: Tensor | None) -> Iterator[None]:
        self.rows = rows
        try:
            yield
        finally:
            self.rows = None


class AdaptedLinear(nn.Module):
    """`down` is [ranks, inputs], `up` [ranks, outputs] and scaled, and `owners` the ranks' adapters, in order."""

    def __init__(self, base: nn.Module, down: Tensor, up: Tensor, owners: Tensor, choice: Choice, kernels: Kernels):
        super().__init__()
        self.base, self.choice, self.kernels = base, choice, kernels
        self.down, self.up, self.owners = (nn.Parameter(each, requires_grad=False) for each in (down, up, owners))

    def forward(self, hidden: Tensor) -> Tensor:
        output, rows = self.base(hidden), self.choice.rows
        if rows is None:
            return output
        return self.kernels.add_adapters(output, hidden, self.down, self.up, self.owners, rows)

    def weight_writer(self, name: str) -> Writer | None:
        return find_writer(self.base, name)


class AdaptedEmbedding(AdaptedLinear):
    """`down` is a table, [tokens, ranks]."""

    def forward(self, tokens: Tensor) -> Tensor:
        output, rows = self.base(tokens), self.choice.rows
        if rows is None:
            return output
        low = F.embedding(tokens, self.down).to(output.dtype)
        return add_own_ranks(output, low, self.up.to(output.dtype), self.owners, rows)
