"""The step under real CUDA graphs. These need a GPU, and no download."""

import pytest
import torch

from optimum_gen import SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import tiny_variants
from support.checker import check_family, random_prompts, tiny_model
from support.plain import Generator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GRAPHS = {"device": "cuda", "use_hpu_graphs": True, "batch_size": 2, "bucket_size": 8, "bucket_internal": True}


@pytest.mark.parametrize("flash", [False, True])
def test_every_family_matches_transformers(flash):
    for model_type, variant in tiny_variants():
        assert check_family(model_type, variant, use_flash_attention=flash, **GRAPHS).graphs_built > 0


@pytest.mark.parametrize("settings", [{"do_sample": True, "seed": 1, "top_p": 0.9}, {"num_beams": 3}], ids=str)
def test_decoding_equals_the_cpus(settings):
    model, prompts, params = (
        tiny_model("llama"),
        random_prompts([3, 20, 9]),
        SamplingParams(max_new_tokens=30, **settings),
    )
    on_gpu = Generator(model, prompt_lookup_num_tokens=3, **GRAPHS).generate(prompts, params)
    assert on_gpu == Generator(model, device="cpu").generate(prompts, params)


def test_the_self_check_passes():
    assert main(["check", "--device", "cuda"]) == 0
