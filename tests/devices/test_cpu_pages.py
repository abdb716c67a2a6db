"""The CPU kernel that attends, in place or through a page table, against torch."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

from optimum_gen.cache.grid import CacheGrid
from optimum_gen.devices.cpu.graph import CpuGraph
from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options
from support.native import native_kernels, rounding_kernels  # noqa: F401

SCALE, HIDDEN = 0.2, -1e9
LENGTHS = [700, 3, 256, 257, 40, 513]  # the kernel takes 128 positions at a time


@dataclass
class Texts:
    query: Tensor  # [rows, heads, width, size]
    keys: Tensor  # [rows, KV heads, positions, size]
    values: Tensor
    positions: Tensor  # [rows, width]
    mask: Tensor  # [rows, 1 or heads, width, positions]

    def alone(self, row):
        stop = int(self.positions[row].max()) + 1
        query, keys, values, positions, mask = (tensor[row : row + 1] for tensor in vars(self).values())
        return Texts(query, keys[:, :, :stop], values[:, :, :stop], positions, mask[..., :stop])


def random_texts(heads=4, kv_heads=2, size=32, width=1, window=None, mask_heads=1):
    torch.manual_seed(0)
    rows, longest = len(LENGTHS), max(LENGTHS)
    positions = (torch.tensor(LENGTHS)[:, None] - width + torch.arange(width)).clamp(min=0)
    distances = positions[:, None, :, None] - torch.arange(longest)
    mask = torch.randn(rows, mask_heads, width, longest)
    mask.masked_fill_((distances < 0) | (distances >= (window or longest)), HIDDEN)
    query = torch.randn(rows, width, heads, size).transpose(1, 2)
    return Texts(query, *torch.randn(2, rows, kv_heads, longest, size), positions, mask)


def by_torch(texts, sinks=None, cap=None):
    group = texts.query.shape[1] // texts.keys.shape[1]
    keys, values = (tensor.double().repeat_interleave(group, 1) for tensor in (texts.keys, texts.values))
    scores = texts.query.double() @ keys.mT * SCALE
    scores = (scores if cap is None else (scores / cap).tanh() * cap) + texts.mask
    totals = scores.logsumexp(-1, keepdim=True)
    return ((scores - (totals if sinks is None else totals.logaddexp(sinks.view(-1, 1, 1)))).exp() @ values).float()


def in_pages(texts, page_size):
    """The arguments of `walk_pages`. The pages are scattered, and what no text has written is NaN."""
    rows, kv_heads, longest, size = texts.keys.shape
    per_row = -(-longest // page_size)
    grid, spare = CacheGrid(rows * per_row + 3, kv_heads, page_size), per_row * page_size - longest
    table = torch.randperm(grid.pages)[: rows * per_row].view(rows, per_row)
    pools = torch.full((2, *grid, size), torch.nan, dtype=texts.keys.dtype)
    for pool, tensor in zip(pools, (texts.keys, texts.values), strict=True):
        for row in range(rows):
            at = torch.arange(texts.positions[row].max() + 1)
            pool[table[row, at // page_size], :, at % page_size] = tensor[row, :, at].transpose(0, 1)
    mask = torch.nn.functional.pad(texts.mask, (0, spare), value=HIDDEN)
    step = SimpleNamespace(grid=grid, page_table=table, positions=texts.positions.clone(), mask=mask)
    return texts.query, *pools.view(2, -1, size), step, SCALE


def in_bfloat16(texts):
    return replace(texts, keys=texts.keys.bfloat16(), values=texts.values.bfloat16())


def in_place(kernels, texts, sinks=None):
    return kernels.attention(texts.query, texts.keys, texts.values, texts.mask, SCALE, "None", False, sinks)


def assert_equals_torch(kernels, texts, page_size=16):
    torch.testing.assert_close(kernels.walk_pages(*in_pages(texts, page_size)), by_torch(texts), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (4, 1, 7), (2, 2, 80), (5, 1, 131)])
@pytest.mark.parametrize(("page_size", "width", "window"), [(1, 1, None), (7, 3, 300), (32, 2, 5), (300, 1, 1)])
def test_walking_pages_equals_torch(kernels, heads, kv_heads, size, page_size, width, window):
    mask_heads = heads if (size + width) % 2 else 1
    assert_equals_torch(kernels, random_texts(heads, kv_heads, size, width, window, mask_heads), page_size)


@pytest.mark.parametrize(("heads", "kv_heads", "size", "width"), [(9, 3, 64, 70), (2, 2, 33, 1), (50, 1, 6, 9)])
def test_a_bfloat16_cache_is_read_exactly_or_with_rounded_queries(kernels, rounding, heads, kv_heads, size, width):
    texts = in_bfloat16(random_texts(heads, kv_heads, size, width, window=200))
    expected = by_torch(texts)
    torch.testing.assert_close(in_place(kernels, texts), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(rounding.walk_pages(*in_pages(texts, 32)), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("width", [1, 5, 131])
def test_without_a_mask_attention_is_causal(kernels, width):
    arguments = (torch.randn(2, 6, width, 24), *torch.randn(2, 2, 3, width, 24), None, SCALE, "None", False)
    torch.testing.assert_close(
        kernels.attention(*arguments), Kernels(Options(use_hpu_graphs=False)).attention(*arguments)
    )


@pytest.mark.parametrize("rows", [1, 6])
def test_sinks_join_the_softmax_and_values_may_be_the_start_of_the_keys(kernels, rows):
    texts, sinks = random_texts(heads=8, size=72), torch.randn(8) * 5
    texts = texts.alone(0) if rows == 1 else texts
    query, keys, _, step, _ = in_pages(texts, 16)
    texts.values = texts.keys[..., :40]
    walked = kernels.walk_pages(query, keys, keys[:, :40], step, SCALE, sinks)
    torch.testing.assert_close(walked, by_torch(texts, sinks), atol=1e-5, rtol=0)
    assert torch.equal(in_place(kernels, texts, sinks), walked)


@pytest.mark.parametrize("cap", [0.5, 50.0])
def test_scores_are_capped_before_the_mask(kernels, cap):
    texts = random_texts(width=2)
    walked = kernels.walk_pages(*in_pages(texts, 16), None, cap)
    torch.testing.assert_close(walked, by_torch(texts, cap=cap), atol=1e-5, rtol=0)


@pytest.mark.parametrize("scale", [0.0, -SCALE])
def test_the_scale_need_not_be_positive(kernels, scale):
    texts = random_texts(width=2)
    *arguments, _ = in_pages(texts, 16)
    expected = by_torch(replace(texts, query=texts.query * scale / SCALE), cap=3.0)
    torch.testing.assert_close(kernels.walk_pages(*arguments, scale, None, 3.0), expected, atol=1e-5, rtol=0)


def test_a_cache_that_does_not_fit_the_queries_is_refused(kernels):
    texts = random_texts()
    for change in ({"keys": texts.keys[..., :8]}, {"values": texts.values[:, :, :9]}, {"query": texts.query[:, :3]}):
        with pytest.raises(ValueError, match="do not fit"):
            in_place(kernels, replace(texts, **change))


@pytest.mark.parametrize("head", [0, 3])
def test_what_one_head_hides_the_others_still_see(kernels, head):
    texts = random_texts(mask_heads=4)
    texts.mask[0, head, :, :300] = texts.mask[0, head, :, 600:] = HIDDEN
    assert_equals_torch(kernels, texts)


@pytest.mark.parametrize("hidden", [HIDDEN, torch.finfo(torch.float32).min, -torch.inf])
def test_a_whole_span_may_be_hidden(kernels, hidden):
    texts = random_texts()
    texts.mask[0, ..., 4:600] = hidden
    assert_equals_torch(kernels, texts)


@pytest.mark.parametrize(("size", "window"), [(64, None), (19, 300)])
@pytest.mark.parametrize("rounds", [False, True])
def test_no_bit_depends_on_the_batch_the_width_or_the_pages(kernels, rounding, size, window, rounds):
    texts = random_texts(size=size, width=40, window=window)
    kernels, texts = (rounding, in_bfloat16(texts)) if rounds else (kernels, texts)
    whole = in_place(kernels, texts)
    for page_size in (1, 5, 1000):
        assert torch.equal(kernels.walk_pages(*in_pages(texts, page_size)), whole)
    for row in range(len(LENGTHS)):
        assert torch.equal(kernels.walk_pages(*in_pages(texts.alone(row), 32))[0], whole[row])
    last = replace(texts, query=texts.query[:, :, -1:], positions=texts.positions[:, -1:], mask=texts.mask[:, :, -1:])
    assert torch.equal(kernels.walk_pages(*in_pages(last, 32)), whole[:, :, -1:])


@pytest.mark.parametrize("name", ["query", "keys", "values"])
def test_a_nan_fills_its_own_row_and_no_other(kernels, name):
    texts = random_texts()
    clean = kernels.walk_pages(*in_pages(texts, 16))
    getattr(texts, name)[0, :, -1] = torch.nan
    spoiled = kernels.walk_pages(*in_pages(texts, 16))
    assert spoiled[0].isnan().all()
    assert torch.equal(spoiled[1:], clean[1:])


@pytest.mark.parametrize("size", [4, 12, 20, 36])
@pytest.mark.parametrize("width", [1, 40])
def test_what_an_earlier_call_left_in_the_working_memory_is_not_read(kernels, size, width):
    earlier = random_texts(size=128, width=100)
    for tensor in (earlier.query, earlier.keys, earlier.values):
        tensor.fill_(torch.nan)
    in_place(kernels, earlier)
    assert_equals_torch(kernels, random_texts(size=size, width=width))


def test_what_has_left_the_window_is_not_read(kernels):
    texts = random_texts(window=100)
    clean = kernels.walk_pages(*in_pages(texts, 16))
    texts.keys[0, :, :600] = texts.values[0, :, :600] = torch.nan
    assert torch.equal(kernels.walk_pages(*in_pages(texts, 16)), clean)


def test_any_memory_layout_is_read_rightly(kernels):
    texts = random_texts(width=2)
    query, keys, values, step, _ = in_pages(texts, 16)
    step.page_table, step.positions = (tensor.T.contiguous().T for tensor in (step.page_table, step.positions))
    torch.testing.assert_close(kernels.walk_pages(query, keys, values, step, SCALE), by_torch(texts), atol=1e-5, rtol=0)
    keys, values = (tensor.bfloat16()[:, :, :600] for tensor in (texts.keys, texts.values))
    texts = replace(texts, keys=keys, values=values, mask=texts.mask[..., :600])
    torch.testing.assert_close(in_place(kernels, texts), by_torch(texts), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["page_table", "positions"])
def test_an_index_out_of_bounds_is_refused_in_a_replay_too(kernels, name):
    query, keys, values, step, _ = arguments = in_pages(random_texts(), 16)
    limit = step.grid.pages if name == "page_table" else step.mask.shape[-1]
    tape = CpuGraph(lambda: kernels.walk_pages(query, keys, values, step, SCALE), kernels.launcher)
    getattr(step, name)[-1, -1] = limit - 1
    tape()
    for index in (-1, limit):
        getattr(step, name)[-1, -1] = index
        for run in (tape, lambda: kernels.walk_pages(*arguments)):
            with pytest.raises(IndexError, match="attend"):
                run()
