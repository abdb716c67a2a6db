"""The step on a real GPU. These need one, and no download."""

import copy
from types import SimpleNamespace

import pytest
import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.cache.grid import CacheGrid
from optimum_gen.devices.cuda import int4, matrices
from optimum_gen.devices.cuda.kernels import CudaKernels
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.diagnostics import quantized, self_check
from optimum_gen.diagnostics.tiny import tiny_variants
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.options import Options
from support.checker import check_generator, check_prompts, plain_logits, random_prompts, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GRAPHS = {"device": "cuda", "use_hpu_graphs": True, "batch_size": 2}
CACHES = {
    "slots": {"bucket_size": 8, "bucket_internal": True},
    "walked": {"page_size": 16, "cache_tokens": 256},
}
REAL_HEADS = {"head_dim": 128, "max_position_embeddings": 2048}


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_every_family_matches_transformers(model_type, variant, cache):
    model = tiny_model(model_type, variant)
    generator = Generator(model, **GRAPHS, **CACHES[cache])
    # In float32, transformers' own recurrent layers are up to 9e-5 away from its float64 logits.
    is_recurrent = generator.engine.decoder.architecture.is_recurrent
    check_generator(generator, copy.deepcopy(model).double() if is_recurrent else model)
    assert generator.graphs_built > 0


@pytest.mark.parametrize("settings", [{"do_sample": True, "seed": 1, "top_p": 0.9}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("cache", CACHES)
def test_decoding_equals_the_cpus(settings, cache):
    model, prompts = tiny_model("llama"), random_prompts([3, 20, 9])
    params = SamplingParams(max_new_tokens=30, **settings)
    on_gpu = Generator(model, prompt_lookup_num_tokens=3, **GRAPHS, **CACHES[cache]).generate(prompts, params)
    on_cpu = Generator(model, device="cpu", use_hpu_graphs=False).generate(prompts, params)
    assert [each.token_ids for each in on_gpu] == [each.token_ids for each in on_cpu]


@pytest.mark.parametrize("window", [None, 200])
def test_long_texts_that_share_pages_match_transformers(window):
    model = tiny_model("mistral", sliding_window=window, **REAL_HEADS)
    generator = Generator(model, prefix_caching=True, cache_tokens=2048, **GRAPHS)
    assert generator.device.walks_pages
    first, tail = random_prompts([700, 60])
    check_prompts(generator, model, [first], 3)
    check_prompts(generator, model, [first[:300] + tail, first[:635], tail], 8)


# Real widths in 16 bits reach cuDNN, the grouped product and every compiled kernel.
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("model_type", "dtype", "sizes"),
    [
        ("mixtral", "bfloat16", REAL_HEADS),
        ("mixtral", "float16", REAL_HEADS),
        ("gpt_oss", "bfloat16", {"head_dim": 64}),
        ("deepseek_v3", "bfloat16", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "moe_intermediate_size": 128}),
    ],
)
def test_real_widths_match_transformers_in_16_bits(model_type, dtype, sizes, cache):
    model = tiny_model(model_type, hidden_size=1024, intermediate_size=128, **sizes)
    generator = Generator(model, dtype=dtype, **GRAPHS, **CACHES[cache])
    requests = generator.processor.requests(random_prompts([40, 23]), SamplingParams(max_new_tokens=9, ignore_eos=True))
    for completion, logits in record_logits(generator, requests):
        gaps = (logits - plain_logits(model, completion.prompt_token_ids, completion.token_ids)).abs().amax(-1)
        assert gaps.median() < self_check.TOLERANCES["bfloat16"]  # where the router nearly ties, a token may differ


def test_pages_beyond_the_reach_of_32_bit_offsets_are_read():
    pool, size, width = 2**31 // 128**2 + 2, 128, 128
    keys = torch.empty(pool * size, width, dtype=torch.bfloat16, device="cuda")
    last, query = keys[-size:].normal_(), torch.randn(1, 4, 1, width).to(keys)
    table, mask = torch.tensor([[pool - 1]], device="cuda"), keys.new_zeros(1, 1, 1, size)
    step = SimpleNamespace(grid=CacheGrid(pool, 1, size), page_table=table, mask=mask)
    mixed = CudaKernels(Options()).walk_pages(query, keys, keys, step, 0.1)
    expected = (query.float() @ last.float().T * 0.1).softmax(-1) @ last.float()
    assert (mixed - expected).norm() < 2**-7 * expected.norm()


@pytest.mark.parametrize("rows", [1, int4.MOST_ROWS + 1])
def test_the_int4_kernel_equals_the_plain_product(rows):
    torch.manual_seed(0)
    with torch.device("cuda"):
        codes, zeros = (
            torch.randint(256, (1024, 256), dtype=torch.uint8),
            torch.randint(16, (1024, 4), dtype=torch.int8),
        )
        weight = QuantizedWeight(codes=codes, scales=torch.rand(1024, 4).half(), group=128, zeros=zeros)
        hidden = torch.randn(1, rows, 512).bfloat16()
    assert int4.fits_kernel(weight, torch.bfloat16)
    expected = hidden.float() @ weight.dequantize(torch.float32).T
    assert (int4.Int4Linear(weight, None)(hidden) - expected).norm() < 2**-7 * expected.norm()


@pytest.mark.parametrize("layout", quantized.LAYOUTS)
def test_compiled_quantized_products_match_transformers(layout, monkeypatch):
    monkeypatch.setattr(matrices, "WORTH_COMPILING", 0)
    monkeypatch.setattr(matrices, "TUNES", False)
    paths = self_check.paths("use_hpu_graphs", ["llama"])
    [path] = [each for each in paths if each.name == f"graphs, quantized, {layout}"]
    assert self_check.run_path(path, "cuda", goes_on=KeyboardInterrupt).difference < 1e-4
