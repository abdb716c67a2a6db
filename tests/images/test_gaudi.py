"""Images with the real Gaudi back end, on the stand-in."""

from pathlib import Path

import pytest
from standin.child import Launch

from support.images import needs_transformers_5

HERE = Path(__file__).parent
LAUNCHES = [
    Launch("graphs", HERE / "hpu_cases.py", PT_HPU_LAZY_MODE=1, timeout=900),
    Launch("compiled", HERE / "hpu_compiled_cases.py", public_torch=True, timeout=900),
    Launch("ranks", HERE / "hpu_rank_cases.py", ranks=2, GLOO_SOCKET_IFNAME="lo", timeout=900),
]


@needs_transformers_5
@pytest.mark.parametrize(("launch", "case"), [case for launch in LAUNCHES for case in launch.cases()])
def test_on_the_stand_in(launch, case):
    launch.check(case)
