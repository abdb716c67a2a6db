"""Runs fixed-shape functions on the device, as graphs where the device has them."""

import array
import functools
import itertools
import logging
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen.devices.base import Device

logger = logging.getLogger(__name__)


def weakly(method: Callable[..., Tensor], *first: object) -> Callable[..., Tensor]:
    """Like `partial`, but a program made of it does not keep the method's owner, and so its own graph, alive."""
    reference = weakref.WeakMethod(method)
    return lambda *inputs: reference()(*first, *inputs)  # type: ignore[misc]


@dataclass
class _Program:
    function: Callable[..., Tensor]
    inputs: list[Tensor]
    is_graph: bool
    uncaptured: Callable[..., Tensor] | None  # what a graph that holds the KV cache was made of
    is_late: bool = False  # a graph that the device may make by itself, once the program is repeated

    @functools.cached_property
    def input_memory(self) -> memoryview:
        return self.inputs[0].numpy().data.cast("B").cast("q")


class _Key(NamedTuple):
    name: str
    key: Hashable

    def __str__(self) -> str:
        return f"{self.name} {self.key}"


class Programs:
    """One program per key. Its inputs stay on the device and are refilled, so a replay copies nothing else."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.cause = "first use"  # of whatever is built next, for --verbose
        self.graphs = 0  # now held
        self.graphs_built = 0  # captured or compiled, ever
        self.built = Counter[Hashable]()  # how often each key was prepared
        self._programs: dict[Hashable, _Program] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._programs

    def is_batch_invariant(self, key: Hashable) -> bool:
        """Whether this program's graph vouches that a row has the same bits in a step of any shape. Few can."""
        return getattr(self._programs[key].function, "is_batch_invariant", False)

    def run(
        self,
        key: Hashable,
        function: Callable[..., Tensor],
        *host_inputs: Tensor,
        capture: bool | None = None,
        uses_cache: bool = False,
    ) -> Tensor:
        """`function(*inputs)`. The result is valid until the same key runs again.

        A step says whether it wants a graph; housekeeping leaves `capture` out.
        """
        program = self._programs.get(key)
        if program is None:
            return self._build(key, function, host_inputs, capture, uses_cache)
        return self._launch(program, host_inputs)

    def rerun_on_host(self, key: Hashable, numbers: "array.array[int]") -> Tensor | None:
        """A shortcut for a CPU's program that has run before, and takes one vector of integers. Otherwise None.

        A small model's step leaves the caches cold, and then each call into torch costs a hundredth of that step.
        """
        program = self._programs.get(key)
        if program is None or self.device.name != "cpu":
            return None
        program.input_memory[:] = numbers
        return program.function(*program.inputs)

    def drop(self, cause: str) -> None:
        """Forget the graphs, because tensors that they hold have been replaced."""
        if self.graphs:
            self.device.synchronize()  # a graph may still be running
            self.cause = cause
        self._programs = {key: program for key, program in self._programs.items() if not program.is_graph}
        self.graphs = 0

    def release_cache_graphs(self) -> None:
        """Free the graphs that hold the KV cache, and keep what it takes to capture them again."""
        self.device.synchronize()  # a graph may still be running
        self._programs = {key: program for key, program in self._programs.items() if not program.is_late}
        for program in self._programs.values():
            if program.uncaptured is not None:
                program.function = program.uncaptured

    def capture_cache_graphs(self) -> None:
        """Capture them on the new cache, in their first order. Each runs once, with its last inputs as filler."""
        for program in self._programs.values():
            if program.function is program.uncaptured:
                program.function = self.device.capture(program.function)
                program.function(*program.inputs)
                self.device.flush()
                self.graphs_built += 1

    def _launch(self, program: _Program, host_inputs: tuple[Tensor, ...]) -> Tensor:
        for target, values in zip(program.inputs, host_inputs, strict=True):
            target.copy_(values, non_blocking=True)  # so no caller may change `values` afterwards
        result = program.function(*program.inputs)
        self.device.flush()
        return result

    def _build(
        self,
        key: Hashable,
        function: Callable[..., Tensor],
        host_inputs: tuple[Tensor, ...],
        capture: bool | None,
        uses_cache: bool,
    ) -> Tensor:
        device, limit = self.device, self.device.options.max_graphs
        is_step, capture = capture is not None, bool(capture) and (limit is None or self.graphs < limit)
        inputs = [torch.empty_like(values, device=device.torch_device) for values in host_inputs]
        uncaptured = function if capture and uses_cache else None
        runs = function
        if is_step:
            runs = device.capture(function) if capture else device.capture_if_repeated(function)
        is_late = not capture and runs is not function
        program = _Program(runs, inputs, capture or is_late, uncaptured, is_late)
        started = time.perf_counter()
        result = self._launch(program, host_inputs)
        self._programs[key] = program
        self.graphs += capture
        self.graphs_built += capture or (device.compiles and is_step)
        self.built[key] += 1
        action = "Captured" if capture else "Compiled" if device.compiles else "First ran"
        level = logging.WARNING if device.options.verbose and is_step else logging.DEBUG
        logger.log(level, "%s %s in %.2f s: %s", action, key, time.perf_counter() - started, self.cause)
        return result


def run_on_columns(
    programs: Programs,
    key: Hashable,
    method: Callable[..., Tensor],
    columns: Mapping[str, list[int]],
    capture: bool | None,
) -> Tensor:
    """Run `method(key, inputs)`, where the inputs are the columns by name. They travel as one tensor.

    This is how every program that uses the KV cache runs.
    """
    numbers = array.array("q", itertools.chain(*columns.values()))
    if (result := programs.rerun_on_host(key, numbers)) is not None:
        return result
    packed = torch.frombuffer(numbers, dtype=torch.long)
    function, sizes = weakly(method, key), {name: len(values) for name, values in columns.items()}

    def unpacking(inputs: Tensor) -> Tensor:
        return function(dict(zip(sizes, inputs.split(list(sizes.values())), strict=True)))

    return programs.run(key, unpacking, packed, capture=capture, uses_cache=True)


class Named(Programs):
    """A second model's programs. They are kept among the first one's, and share its limit on graphs."""

    def __init__(self, shared: Programs, name: str) -> None:
        self.device, self._shared, self._name = shared.device, shared, name

    def __contains__(self, key: Hashable) -> bool:
        return _Key(self._name, key) in self._shared

    def run(
        self,
        key: Hashable,
        function: Callable[..., Tensor],
        *host_inputs: Tensor,
        capture: bool | None = None,
        uses_cache: bool = False,
    ) -> Tensor:
        return self._shared.run(_Key(self._name, key), function, *host_inputs, capture=capture, uses_cache=uses_cache)

    def rerun_on_host(self, key: Hashable, numbers: "array.array[int]") -> Tensor | None:
        return self._shared.rerun_on_host(_Key(self._name, key), numbers)

    def drop(self, cause: str) -> None:
        self._shared.drop(cause)
