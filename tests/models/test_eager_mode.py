from pathlib import Path

import pytest
from standin.child import Launch

from optimum_gen.model import registry

EAGER = Launch("eager", Path(__file__).parent / "cases" / "eager.py", timeout=1800, PT_HPU_LAZY_MODE=0)
# Pages take many shapes, and compiling is slow. These have ALiBi, a latent, sinks with a second pool, and a state.
KINDS_OF_CACHE = ("bloom", "deepseek_v3", "gpt_oss", "granitemoehybrid")
CASES = [*registry.model_types(), *(f"pages-{name}" for name in KINDS_OF_CACHE)]


@pytest.mark.parametrize(("launch", "case"), [EAGER.case("eager", name) for name in CASES])
def test_family_compiled_by_hpu_backend(launch, case):
    launch.check(case)
