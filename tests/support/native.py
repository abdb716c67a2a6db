"""The compiled CPU kernels as a fixture, with this processor's vectors and with the narrowest."""

import pytest
import torch

from optimum_gen.devices.cpu import build
from optimum_gen.devices.cpu.native import NativeKernels
from optimum_gen.options import Options


@pytest.fixture(
    name="kernels", scope="module", params=["-march=native", "-O3"], ids=["this processor", "baseline vectors"]
)
def native_kernels(request):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(build, "FLAGS", tuple(request.param if flag == "-march=native" else flag for flag in build.FLAGS))
        library = build.load_library()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield NativeKernels(Options(), library)
    torch.set_num_threads(threads)
