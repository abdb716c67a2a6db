"""The GPU's kernels, run on a CPU. Nothing is compiled, and stand-ins replace the operators that need a GPU."""

import copy
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from optimum_gen import Generator
from optimum_gen.devices.base import Device
from optimum_gen.devices.cuda import compiling, experts, int4, kernels, matrices, pages
from optimum_gen.devices.cuda.device import CudaDevice
from optimum_gen.devices.cuda.linear import QuantizedLinear, join_projections
from optimum_gen.devices.joining import QUERY_KEY_VALUE
from optimum_gen.devices.kernels import Kernels
from optimum_gen.devices.quantized import unpack_nibbles
from optimum_gen.diagnostics import quantized, self_check
from optimum_gen.layers.moe import Mixture, MoeBlock
from optimum_gen.loading.rounding import round_weight
from optimum_gen.model import registry
from optimum_gen.options import Options
from support.checker import check_family, check_prompts, random_prompts, tiny_model
from support.updating import answers, check_update, old_and_new

ON_GPU = {"device": "cuda", "use_hpu_graphs": True, "batch_size": 2}
WALKED = {"page_size": 16, "cache_tokens": 256, **ON_GPU}


def listed_attention(query, key, value, score_mod, block_mask, scale, return_aux, kernel_options):
    """What compiled FlexAttention does: each task reads the blocks on its list, and no others."""
    size, outputs, log_totals = block_mask.BLOCK_SIZE[1], [], []
    assert size % kernel_options["BLOCK_N"] == 0
    for task, (count, blocks) in enumerate(zip(block_mask.kv_num_blocks, block_mask.kv_indices, strict=True)):
        read = (blocks[0, 0, : int(count), None] * size + torch.arange(size)).flatten()
        scores = query[task, 0] @ key[0, 0, read].T * scale
        scores = score_mod(scores, task, 0, torch.arange(query.shape[2])[:, None], read)
        outputs.append(scores.softmax(-1) @ value[0, 0, read])
        log_totals.append(scores.logsumexp(-1))
    return torch.stack(outputs)[:, None], SimpleNamespace(lse=torch.stack(log_totals)[:, None])


def block_lists(lengths, counts, blocks, *others):
    *_, block_size, _ = others
    return SimpleNamespace(kv_num_blocks=counts, kv_indices=blocks, BLOCK_SIZE=block_size)


@pytest.fixture
def gpu_on_cpu(monkeypatch):
    """A CudaDevice with its tensors on the host, which neither compiles nor captures."""
    monkeypatch.setattr(CudaDevice, "require_hardware", lambda: None)
    monkeypatch.setattr(CudaDevice, "torch_device", torch.device("cpu"))
    monkeypatch.setattr(CudaDevice, "capture", Device.capture)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**33))
    monkeypatch.setattr(flex, "flex_attention", listed_attention)
    if not hasattr(flex, "AuxRequest"):  # an old torch, on which a real GPU would gather the pages
        monkeypatch.setattr(flex, "AuxRequest", dict, raising=False)
        monkeypatch.setattr(pages, "flex_attention", SimpleNamespace(**vars(flex) | {"BlockMask": block_lists}))
    monkeypatch.setattr(matrices, "WORTH_COMPILING", 0)
    monkeypatch.setattr(pages, "ENOUGH_TASKS", 8)
    for module in (kernels, matrices, pages):
        monkeypatch.setattr(module, "can_compile", lambda: True)
        monkeypatch.setattr(module, "compiled", lambda function, tunes=False: function)


# Windows, ALiBi, sinks, capped scores, a latent cache, and layers with different counts of heads.
@pytest.mark.parametrize("model_type", ["llama", "mistral", "bloom", "gpt_oss", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("options", [ON_GPU, WALKED], ids=["slots", "walked"])
def test_the_kernels_match_transformers(gpu_on_cpu, model_type, options):
    check_family(model_type, calls=[((37, 3, 14), 4)], **options)


@pytest.mark.parametrize("model_type", sorted({"deepseek_v32", "nemotron_h"} & {*registry.model_types()}))
@pytest.mark.parametrize("options", [ON_GPU, WALKED], ids=["slots", "walked"])
def test_masks_with_holes_and_experts_without_a_gate(gpu_on_cpu, model_type, options):
    check_family(model_type, calls=[((150, 3), 4)], **options)


@pytest.mark.parametrize("model_type", ["qwen2", "gpt_oss", "deepseek_v3"])
def test_joined_and_stacked_weights_are_updated_and_sleep_empties_the_allocator(gpu_on_cpu, monkeypatch, model_type):
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache := mock.Mock())
    generator = check_update(*old_and_new(model_type), **WALKED)
    generator.sleep()
    assert empty_cache.called
    assert not any(generator.engine.runner.buffers)
    generator.wake()
    assert answers(generator) == answers(Generator(old_and_new(model_type)[1], **WALKED))


@pytest.mark.parametrize("window", [None, 20])
def test_a_row_reads_only_the_pages_that_it_sees(gpu_on_cpu, monkeypatch, window):
    monkeypatch.setattr(pages.flex_attention, "flex_attention", spy := mock.Mock(side_effect=listed_attention))
    model = tiny_model("mistral", sliding_window=window, head_dim=32)
    generator, (first, tail) = Generator(model, **WALKED), random_prompts([70, 5])
    check_prompts(generator, model, [first[:40] + tail, first[:50]], 3)
    check_prompts(generator, model, [first], 2)
    blocks = spy.call_args.kwargs["block_mask"].kv_num_blocks.sum()
    assert blocks == model.config.num_key_value_heads * (5 if window is None else 2)


def test_a_large_pool_is_read_in_segments(gpu_on_cpu, monkeypatch):
    monkeypatch.setattr(pages, "SEGMENT_VALUES", 2 * 2 * 16 * 16)  # two pages of two KV heads
    monkeypatch.setattr(pages.flex_attention, "flex_attention", spy := mock.Mock(side_effect=listed_attention))
    check_family("gpt_oss", calls=[((70, 20), 3)], **WALKED)
    assert max(call.args[1].numel() for call in spy.call_args_list) == pages.SEGMENT_VALUES


def test_pages_that_hold_no_whole_tile_are_gathered(gpu_on_cpu):
    assert not check_family("llama", calls=[((9,), 3)], **ON_GPU, page_size=4).device.walks_pages


@pytest.mark.parametrize("layout", quantized.LAYOUTS)
def test_quantized_layers_match_transformers(gpu_on_cpu, layout):
    paths = self_check.paths("use_hpu_graphs", ["llama"])
    [path] = [each for each in paths if each.name == f"graphs, quantized, {layout}"]
    assert self_check.run_path(path, "cuda", goes_on=KeyboardInterrupt).difference < 1e-4


def sorted_product(hidden, matrices, offs):
    """torch's grouped product, which torch 2.7 lacks. Rows behind the last group are left undefined."""
    output = torch.full((len(hidden), matrices.shape[2]), torch.nan)
    for matrix, start, stop in zip(matrices, [0, *offs.tolist()], offs.tolist(), strict=False):
        output[start:stop] = hidden[start:stop] @ matrix
    return output


@pytest.mark.parametrize("tokens", [1, 40], ids=["gathered", "grouped"])
@pytest.mark.parametrize("rank", [(0, 1), (1, 3)], ids=["all experts", "some experts"])
@pytest.mark.parametrize("kind", [None, "int8", "int4"])
def test_stacked_experts_equal_the_plain_loop(gpu_on_cpu, monkeypatch, tokens, rank, kind):
    monkeypatch.setattr(experts, "has_grouped_product", lambda dtype: True)
    grouped = mock.Mock(side_effect=getattr(torch.nn.functional, "grouped_mm", sorted_product))
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", grouped, raising=False)
    torch.manual_seed(0)
    ours, plain = kernels.CudaKernels(Options()), Kernels(Options(use_hpu_graphs=False))
    mixture = Mixture(layers=[0], experts=7, top_k=3, hidden_size=64, width=32, activation="silu", biased=True)
    block = MoeBlock(mixture, ours, *rank).to_empty(device="cpu").requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.2)
    for path, layer in list(block.experts.named_modules()):
        if kind and isinstance(layer, torch.nn.Linear):
            block.experts.set_submodule(path, QuantizedLinear(round_weight(layer.weight, kind), layer.bias, "cpu"))
    hidden, (weights, routing) = torch.randn(tokens, 64), torch.rand(tokens, 7).topk(3)
    expected = plain.experts(block, hidden, routing, weights)

    ours.stack_experts(block, torch.float32)
    for index in block.experts_range:
        monkeypatch.setattr(block.experts[index], "forward", None)  # so the plain loop cannot stand in
    torch.testing.assert_close(ours.experts(block, hidden, routing, weights), expected)
    assert grouped.call_count == (2 if tokens > 1 else 0)


def test_stacking_holds_no_weight_twice(gpu_on_cpu):
    layer = Generator(tiny_model("mixtral"), **ON_GPU).engine.decoder.layers[0]
    [block] = [module for module in layer.modules() if isinstance(module, MoeBlock)]
    storages = {each.untyped_storage().data_ptr() for each in block.experts.parameters()}
    assert len(storages) == 2
    assert layer.self_attn.q_proj.weight.untyped_storage() is layer.self_attn.v_proj.weight.untyped_storage()


def test_joined_projections_follow_their_input():
    attention = torch.nn.ModuleDict({name: torch.nn.Linear(4, 3) for name in QUERY_KEY_VALUE})
    plain, first, second = copy.deepcopy(attention), torch.randn(2, 4), torch.randn(2, 4)
    join_projections(attention)
    for name, hidden in [("k_proj", first), ("q_proj", second), ("v_proj", first), ("v_proj", first)]:
        torch.testing.assert_close(attention[name](hidden), plain[name](hidden))


def test_int4_tiles_are_widened_to_the_weight(monkeypatch):
    def tiled(codes):
        """Code by code, as torch's packing kernel places them."""
        codes = unpack_nibbles(codes).tolist()
        words = torch.zeros(len(codes) // 8, len(codes[0]) // 128, 32, 4, dtype=torch.int64)
        for band, step, thread, word in itertools.product(*map(range, words.shape)):
            row, first = codes[band * 8 + thread // 4], step * 128 + word * 32 + thread % 4 * 2
            own = [row[first + offset] for offset in (0, 8, 16, 24, 1, 9, 17, 25)]
            words[band, step, thread, word] = sum(code << 4 * place for place, code in enumerate(own))
        return words.int()

    monkeypatch.setattr(int4, "tiled", tiled)
    monkeypatch.setattr(int4, "WIDENED_ON_CARD", 8 * 256)
    torch.manual_seed(0)
    weight, hidden = round_weight(torch.randn(16, 256), "int4"), torch.randn(1, int4.MOST_ROWS + 1, 256).bfloat16()
    expected = hidden.float() @ weight.dequantize(torch.float32).T
    assert (int4.Int4Linear(weight, None)(hidden) - expected).norm() < 2**-7 * expected.norm()


def test_the_total_memory_leaves_out_other_processes(gpu_on_cpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 5)
    assert CudaDevice(Options()).memory().total == 2**30 + 5


def test_a_broken_compiler_gives_a_notice_and_no_error(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "compiled", mock.Mock(side_effect=RuntimeError("no C compiler")))
    assert not compiling.can_compile.__wrapped__()
    assert "no C compiler" in caplog.text
