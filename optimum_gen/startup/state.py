"""`Startup`: a run that is open, and has yet to load its weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from optimum_gen.config import RunConfig
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group

if TYPE_CHECKING:  # these import torch, which must wait for the device
    from optimum_gen.devices.base import Device
    from optimum_gen.fp8.runs import Run
    from optimum_gen.loading.assistant import Assistant
    from optimum_gen.loading.source import Source
    from optimum_gen.replicas.deployment import Deployment

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Startup:
    """Everything short of the weights, so that a command can refuse bad input before it loads them."""

    config: RunConfig
    device: Device
    group: Group
    source: Source
    processor: InputProcessor
    assistant: Assistant | None = None
    fp8: Run | None = None
    deployment: Deployment | None = None  # where the model runs in replicas, and this process only drives them

    @property
    def options(self) -> Options:
        return self.config.options

    @property
    def max_rows(self) -> int:
        """How many prompts run at once."""
        copies = len(self.deployment.fleet.replicas) if self.deployment else 1
        return copies * self.options.batch_size

    def beside_model(self, function: Callable[[Startup], T]) -> T:
        """Call `function` in a process that has the device and the weights' files."""
        return self.deployment.inspect(function) if self.deployment else function(self)

    def close(self) -> None:
        """End the replicas and their private Ray, if there are any."""
        if self.deployment:
            self.deployment.close()
