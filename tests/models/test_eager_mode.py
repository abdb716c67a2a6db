from pathlib import Path

import pytest
from standin.child import Launch

from optimum_gen.model import registry

EAGER = Launch("eager", Path(__file__).parent / "cases" / "eager.py", timeout=1800, PT_HPU_LAZY_MODE=0)


@pytest.mark.parametrize(("launch", "case"), [EAGER.case("eager", name) for name in registry.model_types()])
def test_family_compiled_by_hpu_backend(launch, case):
    launch.check(case)
