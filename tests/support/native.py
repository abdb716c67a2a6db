"""The compiled CPU kernels as fixtures, on two threads and for every instruction set that this processor runs."""

import pytest
import torch

from optimum_gen.devices.cpu import build, instruction_sets, operations
from optimum_gen.devices.cpu.native import NativeKernels
from optimum_gen.options import Options


def _kernels(instruction_set, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(instruction_sets.CAP, instruction_set)
        return NativeKernels(Options(dtype=dtype), build.load_library())


@pytest.fixture(name="kernels", scope="module", params=instruction_sets.available())
def native_kernels(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations, "PARALLEL_WORK", 0)
        yield _kernels(request.param, "float32")
    torch.set_num_threads(threads)


@pytest.fixture(name="rounding", scope="module")
def rounding_kernels(kernels):
    """Those of a bfloat16 run."""
    return _kernels(kernels.instruction_set, "bfloat16")
