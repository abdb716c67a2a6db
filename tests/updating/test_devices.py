"""Updates and sleep on the stand-in and on two ranks, in child processes."""

from pathlib import Path

import pytest
from standin.child import WITHOUT_STAND_IN, Launch

from support.updating import variants_of

HERE = Path(__file__).parent
LATENT = "deepseek_v3"  # the only family where a sweep would take too long
LAZY = Launch("lazy", HERE / "card_cases.py", timeout=900, PT_HPU_LAZY_MODE=1)
EAGER = Launch("eager", HERE / "card_cases.py", timeout=900, PT_HPU_LAZY_MODE=0, FAMILIES=LATENT)
RANKS = Launch("ranks", HERE / "rank_cases.py", ranks=2, timeout=900, DEVICE="cpu", **WITHOUT_STAND_IN)
CARDS = Launch(
    "cards", HERE / "rank_cases.py", ranks=2, timeout=900, DEVICE="hpu", FAMILIES=LATENT, GLOO_SOCKET_IFNAME="lo"
)


def all_cases(launch):
    """Those that its file defines, and one for each tiny model of its families."""
    [file], variants = launch.files, variants_of(launch.variables.get("FAMILIES"))
    return [*launch.cases(), *(launch.case(file.stem, f"{name}_{variant}") for name, variant in variants)]


@pytest.mark.parametrize(("launch", "case"), [case for each in (LAZY, EAGER, RANKS, CARDS) for case in all_cases(each)])
def test_case(launch, case):
    launch.check(case)
