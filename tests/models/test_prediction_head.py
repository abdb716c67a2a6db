"""A checkpoint's own head loads with every transformers, also one that has no `MtpModel` to compare it with."""

import pytest

from optimum_gen import SamplingParams
from optimum_gen.model import registry
from support.drafts import CONSTANT, save_with_head
from support.plain import Generator

WITH_HEADS = {"deepseek_v3", "glm4_moe", "deepseek_v32", "glm_moe_dsa"}


@pytest.mark.parametrize("model_type", sorted(WITH_HEADS & {*registry.model_types()}))
def test_a_head_drafts_and_changes_no_text(tmp_path, model_type):
    save_with_head(tmp_path, model_type)
    job = [[1, 2, 3, 4, 5]], SamplingParams(max_new_tokens=12, ignore_eos=True, do_sample=True, seed=0)
    generator = Generator.from_pretrained(tmp_path, use_mtp=True, **CONSTANT)
    assert generator.generate(*job) == Generator.from_pretrained(tmp_path).generate(*job)
    assert generator.session.stats().accepted
