from pathlib import Path

import pytest
from standin.child import WITHOUT_STAND_IN, Launch

from optimum_gen.diagnostics.tiny import tiny_variants
from optimum_gen.model import registry

CASES = Path(__file__).parent / "cases"
ON_CPU = {"timeout": 1200, **WITHOUT_STAND_IN}
TWO = Launch(
    "2", CASES / "ranks.py", CASES / "smollm_ranks.py", ranks=2, quick="four_kv_heads_need_not_divide", **ON_CPU
)
THREE = Launch("3", CASES / "ranks.py", ranks=3, **ON_CPU)


@pytest.mark.parametrize(
    ("launch", "case"), [launch.case("ranks", "-".join(label)) for launch in (TWO, THREE) for label in tiny_variants()]
)
def test_family_matches_one_process(launch, case):
    launch.check(case)


@pytest.mark.parametrize(
    ("launch", "case"),
    [launch.case("ranks", f"in_place-{name}") for launch in (TWO, THREE) for name in registry.model_types()],
)
def test_family_decodes_in_place_with_drafts_and_beams(launch, case):
    launch.check(case)


@pytest.mark.parametrize(("launch", "case"), TWO.cases() + THREE.cases())
def test_case(launch, case):
    launch.check(case)
