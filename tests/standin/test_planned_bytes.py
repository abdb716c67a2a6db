"""`plan` gives the meter's figure for a decode step's bytes, within 4%."""

from pathlib import Path

import pytest
from standin.child import Launch
from standin.test_ceilings import LAUNCH as CEILINGS
from transformers import CONFIG_MAPPING

# A model, its rows and their context, for each kind of layer.
STEPS = {
    "dense": ("llama-3.1-8b", 16, 4000),
    "fp8_experts": ("qwen3-30b-a3b-fp8", 4, 1950),
    "windows": ("gemma-3-27b", 8, 6050),
    "latent": ("deepseek-v3-fp8", 16, 1950),
    "gathered_states": ("qwen3.5-27b", 32, 160),
    "states_in_place": ("qwen3.5-27b", 64, 32),
}
LAUNCH = Launch("weightless", Path(__file__).parent / "cases" / "planned_bytes.py", timeout=900, **CEILINGS.variables)


@pytest.mark.parametrize(("launch", "case"), LAUNCH.cases() + [LAUNCH.case("planned_bytes", name) for name in STEPS])
def test_plan_and_meter_agree(launch, case):
    if "states" in case and "qwen3_5_text" not in CONFIG_MAPPING:
        pytest.skip("transformers 4 has no Qwen3.5")
    launch.check(case)
