"""No figure of `scripts/benchmark.py gaudi_bytes` may rise. They are counts, so every run gives the same."""

from pathlib import Path

import pytest
from standin.child import Launch
from transformers import CONFIG_MAPPING

CEILINGS = {
    # Dense attention, on a fragmented pool
    "llama": {"bytes / least": 1.2},
    "llama_shared": {"bytes / least": 1.29},
    # Quantized experts
    "qwen_fp8_1": {"bytes / least": 1.06},
    "qwen_fp8_64": {"bytes / least": 1.17},
    "deepseek_fp8": {"bytes / least": 1.3},
    "gpt_oss": {"bytes / least": 4.6},
    "gpt_oss_checked": {"bytes / least": 1.03},
    # Windows
    "gemma_cache": {"bytes / least": 1.24, "held / least": 1.06},
    # Padding of prompts
    "prompt": {"worst FLOPs / least": 1.27, "mean FLOPs / least": 1.11},
    # Ops in a step
    "ops": {"device ops": 94},
    # The sampler
    "top_p": {"unfused bytes / the logits'": 169.62, "ops": 183},
    # Recurrent states
    "delta_net": {"bytes / least": 2.35},
}
LAUNCH = Launch(
    "weightless",
    Path(__file__).parent / "cases" / "ceilings.py",
    timeout=900,
    PT_HPU_LAZY_MODE=1,
    GAUDI_STANDIN_WEIGHTLESS=1,
    GAUDI_STANDIN_MEMORY=2**42,
)


@pytest.mark.parametrize(("launch", "case"), LAUNCH.cases() + [LAUNCH.case("ceilings", name) for name in CEILINGS])
def test_ceiling(launch, case):
    if case.endswith("delta_net") and "qwen3_5_text" not in CONFIG_MAPPING:
        pytest.skip("transformers 4 has no Qwen3.5")
    launch.check(case)
