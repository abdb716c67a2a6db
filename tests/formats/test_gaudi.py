from pathlib import Path

import pytest
from standin.child import Launch

LAZY = Launch("lazy", Path(__file__).parent / "cases/lazy.py", PT_HPU_LAZY_MODE=1)


@pytest.mark.parametrize(("launch", "case"), LAZY.cases())
def test_case(launch, case):
    launch.check(case)
