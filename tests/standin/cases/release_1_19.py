"""An old release, on a card with 1 MiB of memory."""

import torch
from gaudi_standin import stats
from pytest import raises

AUTOLOADED = hasattr(torch, "hpu")

from habana_frameworks.torch.hpex.kernels import FusedSDPA  # noqa: E402
from habana_frameworks.torch.utils.internal import is_lazy  # noqa: E402


def case_an_unset_mode_is_lazy_and_does_not_autoload():
    assert (is_lazy(), AUTOLOADED) == (True, False)


def case_sdpa_has_no_14th_argument():
    q = torch.ones(1, 1, 2, 4, device="hpu")
    with raises(TypeError, match="13 arguments"):
        FusedSDPA.apply(q, q, q, None, 0.0, True, None, "None", True, None, "left", False, False, (-1, -1))


def case_fp16_silu_falls_back_to_the_cpu():
    with stats.counting() as added:
        torch.nn.functional.silu(torch.ones(2, dtype=torch.float16, device="hpu"))
    assert added["cpu_fallbacks"] == 1


def case_memory_runs_out_and_comes_back():
    held = torch.ones(200_000, device="hpu")
    for allocate in (lambda: held + 1, lambda: torch.ones(200_000).to("hpu")):
        with raises(RuntimeError, match=r"^\[Rank:0\] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::8"):
            allocate()
    held = None
    assert torch.ones(200_000, device="hpu").sum().item() == 200_000
