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


@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_family_under_hpu_graphs(model_type, variant):
    ONE_CARD.check(f"lazy.case_{model_type}-{variant}")


@pytest.mark.parametrize("model_type", registry.model_types())
def test_assigned_tensors_are_used_under_hpu_graphs(model_type):
    ONE_CARD.check(f"lazy.case_assignments-{model_type}")


@pytest.mark.parametrize("model_type", registry.model_types())
def test_pages_under_hpu_graphs(model_type):
    ONE_CARD.check(f"lazy.case_pages-{model_type}")


@pytest.mark.parametrize(("launch", "case"), ONE_CARD.cases() + TWO_CARDS.cases())
def test_case(launch, case):
    launch.check(case)
