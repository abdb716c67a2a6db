"""A copy to the host that the host need not wait for at once."""

import torch
from torch import Tensor


class Download:
    """Starts behind the work that the device has been sent. Waiting for it does not wait for work sent later.

    Gaudi copies no 64-bit tensor without blocking.
    """

    def __init__(self, source: Tensor) -> None:
        self._source = source  # it must outlive the copy
        self._target = source.to("cpu", non_blocking=True)  # torch makes this in pinned memory
        self._arrival = None
        if not source.is_cpu:
            self._arrival = torch.get_device_module(source.device).Event()
            self._arrival.record()

    def wait(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._target
