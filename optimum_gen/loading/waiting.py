"""Linear layers whose weights stay in the checkpoint until they are needed, for a model that would not fit whole."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.parallel.plan import Stored


class Waiting(NamedTuple):
    linear: nn.Module  # its weight has the right shape, on the meta device
    read: Callable[[], Tensor]  # this rank's slice, usually on the host
    place: Stored
    runs: tuple[list[range], list[range]]  # its rows and columns there. Even a lone rank may reorder a fused layer's

    def put(self, weight: Tensor) -> None:
        self.linear.weight = nn.Parameter(weight, requires_grad=False)

    def load(self, device: Device) -> None:
        self.put(self.read().to(device.torch_device))


def largest(weight: Tensor) -> float:
    return max(abs(float(bound)) for bound in (weight.min(), weight.max()))


def load_or_stream(waiting: dict[str, Waiting], streamed: Iterable[nn.Module], device: Device) -> None:
    """The `streamed` layers hold their weights only while they run. All other weights go to the device now."""
    left = {each.linear: each for each in waiting.values()}
    for layer in streamed:
        own = [left.pop(module) for module in layer.modules() if module in left]
        stubs = [_stub(each.read(), device) for each in own]
        layer.register_forward_pre_hook(partial(_enter, own, device))
        layer.register_forward_hook(partial(_leave, own, stubs, device), always_call=True)
        _leave(own, stubs, device)
    for each in left.values():
        each.load(device)


def _stub(weight: Tensor, device: Device) -> Tensor:
    """One number that looks like the weight to whoever asks for its shape or, as FP8 does, its largest magnitude."""
    return torch.full((1, 1), largest(weight), dtype=weight.dtype).to(device.torch_device).expand(weight.shape)


def _enter(own: list[Waiting], device: Device, *_: Any) -> None:
    for each in own:
        each.load(device)


def _leave(own: list[Waiting], stubs: list[Tensor], device: Device, *_: Any) -> None:
    device.flush()
    device.synchronize()  # or the host would send the next layers while this one's memory is still in use
    for each, stub in zip(own, stubs, strict=True):
        each.put(stub)
