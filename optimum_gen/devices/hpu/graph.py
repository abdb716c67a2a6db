"""An HPU graph that is never freed during a capture.

The bridge has one capture flag, which freeing any graph clears without a word. Replays would then run part of a step.
"""

import weakref
from collections.abc import Callable
from typing import Any

from habana_frameworks.torch import hpu
from torch import Tensor

from optimum_gen.devices.capturing import drop, undisturbed


class Graph:
    """`function`, captured at the first call. The tensor cache is off, or the graph would keep every layer's output.

    So only what `function` returns outlives it. State must exist before the capture and be written in place, where
    `copy_` needs the same shape and dtype on both sides.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, owner = function, weakref.proxy(self)

        def step(*inputs: Tensor) -> Any:  # the bridge wants a plain function, with a name
            return owner._function(*inputs)

        # The finalizer holds the bridge's graph too, so neither the collector nor another thread frees it directly.
        self._held = [hpu.wrap_in_hpu_graph_func(step, disable_tensor_cache=True)]
        weakref.finalize(self, drop, self._held)

    def __call__(self, *inputs: Tensor) -> Any:
        with undisturbed():
            return self._held[0](*inputs)
