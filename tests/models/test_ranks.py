from pathlib import Path

import pytest
from standin.child import WITHOUT_STAND_IN, Launch

from optimum_gen.diagnostics.tiny import tiny_variants

CASES = Path(__file__).parent / "cases"
ON_CPU = {"timeout": 1200, **WITHOUT_STAND_IN}
TWO = Launch("2", CASES / "ranks.py", CASES / "smollm_ranks.py", ranks=2, **ON_CPU)
THREE = Launch("3", CASES / "ranks.py", ranks=3, **ON_CPU)


@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
@pytest.mark.parametrize("launch", [TWO, THREE], ids=["2", "3"])
def test_family_matches_one_process(launch, model_type, variant):
    launch.check(f"ranks.case_{model_type}-{variant}")


@pytest.mark.parametrize(("launch", "case"), TWO.cases() + THREE.cases())
def test_case(launch, case):
    launch.check(case)
