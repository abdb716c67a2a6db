from pathlib import Path

import pytest
from standin.child import WITHOUT_STAND_IN, Launch

HERE = Path(__file__).parent
LAZY = Launch("lazy", HERE / "card_cases.py", timeout=600, PT_HPU_LAZY_MODE=1)
EAGER = Launch("eager", HERE / "card_cases.py", timeout=600, PT_HPU_LAZY_MODE=0)
RANKS = Launch("ranks", HERE / "rank_cases.py", ranks=2, **WITHOUT_STAND_IN)


@pytest.mark.parametrize(("launch", "case"), [*LAZY.cases(), EAGER.case("card_cases", "encoder"), *RANKS.cases()])
def test_case(launch, case):
    launch.check(case)
