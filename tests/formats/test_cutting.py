"""Any cut of a quantized weight means the same numbers as that cut of the whole."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gen import InputError
from optimum_gen.devices import quantized
from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight
from optimum_gen.loading.formats import cutting, nf4
from optimum_gen.loading.formats.base import Scheme, StoredWeight
from optimum_gen.parallel.plan import Shard

OUTPUTS, INPUTS = 40, 208  # so that the last blocks are short


def random_weight(kind, rows, group):
    torch.manual_seed(0)
    scales = torch.rand(-(-OUTPUTS // rows), -(-INPUTS // group)) + 0.5
    nibbles = torch.randint(256, (OUTPUTS, INPUTS // 2), dtype=torch.uint8)
    zeros = torch.randint(16, scales.shape, dtype=torch.int8)
    fields = {
        "fp8": {"codes": torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn)},
        "int8": {"codes": torch.randint(-128, 128, (OUTPUTS, INPUTS), dtype=torch.int8), "zeros": zeros},
        "int4": {"codes": nibbles, "zeros": 8},
        "uint4": {"codes": nibbles, "zeros": zeros},
        "table": {"codes": nibbles, "table": nf4.VALUES},
    }
    return QuantizedWeight(scales=scales, group=group, rows=rows, **fields[kind])


def runs(size):
    """Up to two, in either order, whose edges are mostly even."""
    edge = st.sampled_from([1, 2, 8, 16, 32]).flatmap(lambda unit: st.sampled_from([*range(0, size, unit), size]))
    edges = st.sets(edge, min_size=2, max_size=4).map(sorted)
    return edges.flatmap(lambda each: st.permutations([range(*pair) for pair in pairwise(each)][::2]))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    kind=st.sampled_from(["fp8", "int8", "int4", "uint4", "table"]),
    block=st.sampled_from([(1, 32), (1, 64), (1, INPUTS), (16, 64), (1, 8)]),
    is_shuffled=st.booleans(),
    rows=runs(OUTPUTS) | st.just([range(1, OUTPUTS, 2)]),
    columns=runs(INPUTS),
)
def test_a_cut_keeps_every_value_and_has_the_planned_size(kind, block, is_shuffled, rows, columns):
    weight = random_weight(kind, *block)
    stored, expected = StoredWeight.of(weight), weight.dequantize(torch.float32)
    if is_shuffled:
        shuffle = torch.randperm(INPUTS, generator=torch.Generator().manual_seed(0))
        codes = quantized.unpack_nibbles(weight.codes) if weight.bits == 4 else weight.codes.view(torch.int8)
        codes = codes[:, shuffle]
        codes = quantized.pack_nibbles(codes) if weight.bits == 4 else codes.view(weight.codes.dtype)
        stored = replace(StoredWeight.of(replace(weight, codes=codes)), groups=shuffle // weight.group)
        expected = expected[:, shuffle]
    own = cutting.cut(stored, rows, columns)
    expected = expected[[row for run in rows for row in run]][:, [column for run in columns for column in run]]
    assert torch.equal(own.widened(torch.float32), expected)

    scheme = Scheme(weight.bits, weight.group, weight.rows, 4, kind in ("int8", "uint4"), kind == "table", is_shuffled)
    size = sum(each.nbytes for each in vars(own).values() if isinstance(each, torch.Tensor))
    assert size == cutting.held_bytes(scheme, INPUTS, tuple(rows), tuple(columns))


def test_a_large_layer_is_read_and_multiplied_in_parts(monkeypatch):
    monkeypatch.setattr(cutting, "CODES_AT_ONCE", 7 * INPUTS)
    monkeypatch.setattr(quantized, "WIDENED_ON_HOST", 17 * INPUTS)
    weight, hidden, bias = random_weight("uint4", 16, 64), torch.randn(2, 3, INPUTS), torch.randn(OUTPUTS)
    own = cutting.cut(StoredWeight.of(weight), [range(OUTPUTS)], [range(INPUTS)])
    expected = hidden @ weight.dequantize(torch.float32).T + bias
    torch.testing.assert_close(DequantizingLinear(own, bias, torch.device("cpu"))(hidden), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("total", "unit", "widths"),
    [
        (2880, 32, [352, 352, 352, 384, 352, 352, 352, 384]),  # gpt-oss
        (768, 128, [64, 128, 64, 128, 64, 128, 64, 128]),  # too few blocks, so ranks share them
        (200, 64, [64, 64, 72]),
    ],
)
def test_widths_are_shared_in_whole_groups(total, unit, widths):
    own = [Shard(8, 8, 8, rank, len(widths), unit).own_width(total) for rank in range(len(widths))]
    assert [len(each) for each in own] == widths
    assert [feature for each in own for feature in each] == list(range(total))


def test_a_width_of_too_few_groups_is_refused():
    with pytest.raises(InputError, match=r"width of 64, quantized in groups of 64, cannot be cut for 3 .* at most 2"):
        Shard(8, 8, 8, 0, 3, 64).own_width(64)
