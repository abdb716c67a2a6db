"""Which of Gaudi's fused operators may be used: those that equal plain ops when a model is loaded."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from optimum_gen.devices.base import Device
from optimum_gen.devices.hpu import clearances
from optimum_gen.errors import first_line
from optimum_gen.parallel.group import Group

logger = logging.getLogger(__name__)

# Of a row's error, relative to its length. Rounding stays well below these, and a wrong layout or mask gives about 1.
TOLERANCES = {torch.float32: 0.005, torch.bfloat16: 0.04}
FP8_TOLERANCE = 0.1  # where activations are rounded to FP8

Operator = Callable[..., Tensor]
Random = Callable[..., Tensor]  # from a shape to normally distributed values in the model's dtype, on the host

# A process keeps its card, so what one model has proved holds for the next.
PASSED: set[tuple[str, Hashable]] = set()


class Operators:
    """One switch for each operator's name."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.failures: dict[str, str] = {}  # why each operator was turned off
        # A tuple, which dynamo can read. The gates open in `agree`, once this rank has its card.
        self._off: tuple[str, ...] = clearances.GATED
        self._agreed: set[str] = set()  # the failures that all ranks know of

    def allows(self, name: str) -> bool:
        return name not in self._off

    def prove(
        self,
        name: str,
        sizes: Hashable,
        fused: Operator,
        plain: Operator,
        make_inputs: Callable[[Random], Sequence[Tensor]],
        tolerance: float | None = None,
    ) -> bool:
        """Whether the operator may be used. The first call for these `sizes` compares `fused` with `plain`.

        `fused` gets the inputs on the card. `plain` gets them as the host reads them back, with floats in float32.
        """
        device = self._device
        key = name, (sizes, device.dtype, device.compiles)
        if not self.allows(name) or key in PASSED:
            return self.allows(name)
        limit = tolerance or TOLERANCES[device.dtype]
        if fault := self._fault(fused, plain, make_inputs, limit):
            self.failures[name] = fault
            self._off += (name,)
            return False
        PASSED.add(key)
        return True

    def agree(self, group: Group) -> bool:
        """Turn off on every rank what is off on any. Returns whether an operator has failed since the last call."""
        gated = clearances.uncleared(self._device.describe())
        for uncleared, failures in group.gather((gated, self.failures)):
            gated = gated | uncleared
            self.failures = failures | self.failures
        self._off = tuple(sorted(gated.union(self.failures)))
        new = sorted(self.failures.keys() - self._agreed)
        for name in new:
            logger.warning(
                "Gaudi's %s %s at this model's sizes. Plain ops take its place, which are slower and may need more "
                "memory. `optimum-gen check MODEL --json FILE` writes a report of the fault.",
                name,
                self.failures[name],
            )
        self._agreed.update(new)
        return bool(new)

    def _fault(
        self, fused: Operator, plain: Operator, make_inputs: Callable[[Random], Sequence[Tensor]], limit: float
    ) -> str | None:
        device, generator = self._device, torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device.dtype)

        with torch.no_grad():
            inputs = [each.to(device.torch_device) for each in make_inputs(random)]
            expected = _on_host(plain(*map(_on_host, inputs)))
            try:
                result = _on_host(self._run(fused, inputs))
            except Exception as error:
                if device.is_out_of_memory(error):
                    raise
                return f"raises {type(error).__name__} ({first_line(error)})"
        if result.shape != expected.shape:
            return f"gives the shape {list(result.shape)} instead of {list(expected.shape)}"
        difference = _relative_difference(result, expected)
        return None if difference <= limit else f"differs from plain ops by {difference:.1%}"

    def _run(self, fused: Operator, inputs: list[Tensor]) -> Tensor:
        """As a step would run it: some operators exist only inside a compiled graph."""
        if not self._device.compiles:
            return fused(*inputs)

        def proof(*tensors: Tensor) -> Tensor:
            return fused(*tensors)

        try:
            return self._device.compile(proof)(*inputs)
        finally:
            torch._dynamo.eval_frame.remove_from_cache(proof)  # so that proofs never add up to dynamo's limit


def _on_host(tensor: Tensor) -> Tensor:
    host = tensor.cpu()
    return host.float() if host.is_floating_point() else host


def _relative_difference(result: Tensor, expected: Tensor) -> float:
    """The worst row's. A row that is shorter than most is measured against the mean length. NaN stays NaN."""
    lengths = expected.norm(dim=-1)
    lengths = lengths.maximum(lengths.mean()).clamp(min=torch.finfo(torch.float32).tiny)
    return ((result - expected).norm(dim=-1) / lengths).max().item()
