"""What Gaudi does with a model in eager mode, on the stand-in. The cases run in a child process."""

from pathlib import Path

import pytest
from standin.child import Launch

LAUNCH = Launch("eager", Path(__file__).parent / "compiled_cases.py", timeout=900)


@pytest.mark.parametrize(("launch", "case"), LAUNCH.cases())
def test_case(launch, case):
    launch.check(case)
