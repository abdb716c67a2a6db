"""Chooses the device. Nothing here imports torch before the device has set its environment."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from optimum_gen.devices.hpu import environment as gaudi
from optimum_gen.options import Options

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device


def names_gaudi(device: str | None) -> bool:
    return device == "hpu" or (device is None and importlib.util.find_spec("habana_frameworks") is not None)


def names_cpu(device: str | None) -> bool:
    if device is not None or names_gaudi(device):
        return device == "cpu"

    import torch

    return not torch.cuda.is_available()


def find_device(options: Options) -> type[Device]:
    """The kind of device that `options` names, or else the best that is installed. An absent one is refused."""
    kind: type[Device]
    if names_gaudi(options.device):
        gaudi.prepare(options)
        from optimum_gen.devices.hpu.device import HpuDevice

        kind = HpuDevice
    elif names_cpu(options.device):
        from optimum_gen.devices.cpu.device import CpuDevice

        kind = CpuDevice
    else:
        from optimum_gen.devices.cuda.device import CudaDevice

        kind = CudaDevice
    kind.require_hardware()
    return kind


def open_device(options: Options) -> Device:
    return find_device(options)(options)
