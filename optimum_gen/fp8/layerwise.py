"""Gives Neural Compressor one high-precision weight at a time, so a model need only fit once it is in FP8."""

from collections.abc import Mapping

from torch import nn

from optimum_gen.devices.base import Device
from optimum_gen.loading.waiting import Waiting, largest

ROUNDING = 1 / 15  # the most by which E4M3 moves a value


class Feeder:
    """Neural Compressor calls a module's `_hf_hook` just before it quantizes it or passes it by.

    `originals` has each layer's largest magnitude from before it was saved in FP8. With that put back, which rounds to
    the same code, the layer gets the scale and the codes that it was saved with.
    """

    def __init__(self, waiting: Mapping[str, Waiting], device: Device, originals: Mapping[str, float]) -> None:
        self._waiting, self._device, self._originals = waiting, device, originals
        self._paths = {each.linear: path for path, each in waiting.items()}
        self.largest: dict[str, float] = {}  # in this rank's slice of each layer that has been read
        for linear in self._paths:
            vars(linear)["_hf_hook"] = self

    def zeroed(self) -> frozenset[str]:
        """The layers that hold only zeros. The first row settles that for nearly all."""
        weights = ((path, each.read()) for path, each in self._waiting.items())
        return frozenset(path for path, weight in weights if not (weight[0].cpu().any() or largest(weight)))

    def pre_forward(self, linear: nn.Module) -> None:
        path = self._paths[linear]
        weight = self._waiting[path].read()
        found = largest(weight)
        original = self._originals.get(path, found)
        if 0 < abs(original - found) <= ROUNDING * original:
            weight = weight.to("cpu", copy=True)
            values, at = weight.view(-1), weight.abs().argmax()
            values[at], found = values[at].sign() * original, original
        self.largest[path] = found
        self._waiting[path].put(weight.to(self._device.torch_device))

    def detach_hook(self, linear: nn.Module) -> None:
        """The caller removes the attribute."""
