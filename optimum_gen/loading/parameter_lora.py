"""A LoRA on a bare parameter, which peft calls `target_parameters`: a stack of experts, or a router.

On transformers 5, peft turns the usual `target_modules` into these by itself.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

NESTING = ".base_layer"  # peft wraps a module once for each parameter that it adapts
# For each stack, the layers that lie one below another in an expert's matrix, under each name that checkpoints use.
EXPERT_LAYERS = {
    "gate_up_proj": (("w1", "gate_proj"), ("w3", "up_proj")),
    "up_proj": (("up_proj",),),
    "down_proj": (("w2", "down_proj"),),
}


class Factors(NamedTuple):
    """The update is `scale * left @ right`. For a stack, both have the experts along a first axis."""

    left: Tensor
    right: Tensor
    scale: float = 1.0

    @classmethod
    def fitted(cls, down: Tensor, up: Tensor, shape: tuple[int, ...], is_transposed: bool) -> "Factors | None":
        """From peft's A and B, or None if they do not fit a parameter of this shape."""
        left, right = up, down
        if len(shape) == 3 and len(down) % shape[0] == 0:
            # A's rows go expert by expert, but B's columns go rank by rank.
            left, right = up.unflatten(1, (-1, shape[0])).permute(2, 0, 1), down.unflatten(0, (shape[0], -1))
            if is_transposed:
                left, right = right.mT, left.mT
        return cls(left, right) if (*left.shape[:-1], right.shape[-1]) == shape else None

    @property
    def rank(self) -> int:
        return self.left.shape[-1]

    def of_expert(self, expert: int, rows: slice = slice(None)) -> "Factors":
        return Factors(self.left[expert, rows], self.right[expert], self.scale)

    def add_to(self, weight: Tensor) -> None:
        add_product = weight.baddbmm_ if weight.dim() == 3 else weight.addmm_
        add_product(self.left.float(), self.right.float(), alpha=self.scale)


def targeted(module: nn.Module | None, path: str, targets: list[str]) -> list[str]:
    """The module's parameters that `targets` name, from that of peft's outermost wrapper to that of its innermost."""
    endings = tuple(f".{target}" for target in targets)
    names = [name for name, _ in module.named_parameters(recurse=False)] if module is not None else []
    return [name for name in reversed(names) if f".{path}.{name}".endswith(endings)]


def by_expert(parameter: str, factors: Factors) -> Iterator[tuple[list[str], Factors]]:
    """For a checkpoint that stores experts one by one: each layer's possible names, and its share of the update."""
    path, _, stack = parameter.rpartition(".")
    layers = EXPERT_LAYERS[stack]
    experts, outputs, _ = factors.left.shape
    width = outputs // len(layers)
    for expert in range(experts):
        for index, spellings in enumerate(layers):
            names = [f"{path}.{expert}.{layer}.weight" for layer in spellings]
            yield names, factors.of_expert(expert, slice(index * width, (index + 1) * width))
