"""FP8 on the stand-in. The cases are in cases/, and run in child processes."""

from pathlib import Path

import pytest
from standin.child import Launch

CASES = Path(__file__).parent / "cases"
LAZY = {"PT_HPU_LAZY_MODE": 1, "timeout": 900}
LAUNCHES = [
    Launch("lazy", CASES / "lazy.py", CASES / "large.py", CASES / "kinds.py", CASES / "experts.py", **LAZY),
    Launch("eager", CASES / "eager.py", CASES / "experts.py", GAUDI_STANDIN_CARD="GAUDI3", timeout=900),
    Launch("eager-ranks", CASES / "eager_ranks.py", ranks=2, timeout=900),
    Launch("ranks", CASES / "ranks.py", ranks=2, PT_HPU_ENABLE_LAZY_COLLECTIVES="true", **LAZY),
]


@pytest.mark.parametrize(("launch", "case"), [case for launch in LAUNCHES for case in launch.cases()])
def test_case(launch, case):
    launch.check(case)
