"""torch.compile for single operations. Compiling those takes seconds, where a whole model would take minutes."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimum_gen.errors import first_line

logger = logging.getLogger(__name__)

MOST_VERSIONS = 1024  # of one function, over all the models of a process. torch's own limit is 8


@functools.cache
def can_compile() -> bool:
    """Tried once, since Triton needs a C compiler and Python's headers, and the user may have turned dynamo off."""
    try:
        was_compiled = bool(compiled(_flag_if_compiled)(torch.zeros(2, device="cuda")).all())
    except RuntimeError as error:
        logger.warning("torch.compile does not work here, so the GPU runs slower operators: %s", first_line(error))
        return False
    return was_compiled


def _flag_if_compiled(zeros: Tensor) -> Tensor:
    return zeros + int(torch.compiler.is_compiling())


@functools.cache
def compiled(function: Callable[..., Any], tunes: bool = False) -> Callable[..., Any]:
    """`function` as few kernels, with a version for each shape but for the axes that `varying` has marked.

    If it `tunes`, its kernels' block sizes are searched for at the first call.
    """
    # A pool of compiling processes would take longer to start than these few kernels take to compile.
    options: dict[str, Any] = {"compile_threads": 1, "coordinate_descent_tuning": tunes}
    fused = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=MOST_VERSIONS, accumulated_recompile_limit=MOST_VERSIONS):
            return fused(*arguments)

    return call


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """`tensor`, marked so that one compiled version serves every size above 1 of these axes."""
    tensor = tensor.detach()  # the mark stays on the object, and a view would be compiled for its base's shape too
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor
