from pathlib import Path

import pytest
from standin.child import Launch

from optimum_gen.diagnostics.tiny import tiny_variants
from optimum_gen.model import registry

CASES = Path(__file__).parent / "cases"
LAZY = {"timeout": 1200, "PT_HPU_LAZY_MODE": 1}
ONE_CARD = Launch("lazy", CASES / "lazy.py", **LAZY)
TWO_CARDS = Launch(
    "hccl", CASES / "hccl.py", ranks=2, PT_HPU_ENABLE_LAZY_COLLECTIVES="true", GLOO_SOCKET_IFNAME="lo", **LAZY
)
OF_FAMILIES = [
    *(f"{model_type}-{variant}" for model_type, variant in tiny_variants()),
    *(f"{kind}-{model_type}" for kind in ("assignments", "pages") for model_type in registry.model_types()),
]


@pytest.mark.parametrize(("launch", "case"), [ONE_CARD.case("lazy", name) for name in OF_FAMILIES])
def test_family_under_hpu_graphs(launch, case):
    launch.check(case)


@pytest.mark.parametrize(("launch", "case"), ONE_CARD.cases() + TWO_CARDS.cases())
def test_case(launch, case):
    launch.check(case)
