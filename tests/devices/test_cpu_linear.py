"""The CPU's products from packed weights of every kind, against torch."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from optimum_gen.devices.cpu import packing
from optimum_gen.devices.cpu.graph import CpuGraph
from optimum_gen.devices.cpu.linear import Matrices
from optimum_gen.devices.cpu.packing import Form
from optimum_gen.devices.cpu.tuning import pack_weights
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.layers.gating import gated
from support.native import native_kernels, rounding_kernels  # noqa: F401

KINDS = {
    "int8 by row": {"kind": torch.int8, "inputs": 75, "group": 75},
    "int8 with zeros": {"kind": torch.int8, "inputs": 160, "group": 64, "zeros": None},
    "int8 in odd groups": {"kind": torch.int8, "inputs": 50, "group": 7, "zeros": -3},
    "fp8 in blocks": {"kind": torch.float8_e4m3fn, "inputs": 70, "group": 16, "rows": 24, "scales": torch.float32},
    "fp8 by tensor": {"kind": torch.float8_e4m3fn, "inputs": 33, "group": 64, "rows": 200},
    "int4": {"inputs": 96, "group": 32, "zeros": 8},
    "int4 with zeros": {"inputs": 138, "group": 32, "zeros": None, "scales": torch.float16},
    "int4 from zero": {"inputs": 128, "group": 128},
    "int4 in odd groups": {"inputs": 46, "group": 9, "zeros": None},
    "int4 reordered": {"inputs": 128, "group": 32, "zeros": None, "gathers": 100},
    "table": {"inputs": 100, "group": 64, "has_table": True, "scales": torch.float32},
}


def random_weight(
    inputs, group, kind=torch.uint8, rows=1, zeros=0, scales=torch.bfloat16, has_table=False, gathers=0, outputs=101
):
    codes = torch.randint(256, (outputs, inputs // 2 if kind == torch.uint8 else inputs), dtype=torch.uint8)
    if kind == torch.float8_e4m3fn:
        codes[codes & 127 == 127] = 0
    blocks = (-(-outputs // rows), -(-inputs // group))
    return QuantizedWeight(
        codes=codes.view(kind),
        scales=(torch.randn(blocks) / (100 if kind == torch.uint8 else 1000)).to(scales),
        group=group,
        rows=rows,
        zeros=torch.randint(-16 * (kind == torch.int8), 17, blocks, dtype=torch.int8) if zeros is None else zeros,
        table=torch.randn(16).bfloat16().float() if has_table else None,
        order=torch.randint(gathers, (inputs,)) if gathers else None,
    )


def as_rounded(hidden, form):
    if form != Form.BLOCKS:
        return hidden.bfloat16().float() if form == Form.HALVES else hidden
    blocks = F.pad(hidden, (0, -hidden.shape[1] % 32)).unflatten(1, (-1, 32))
    first, scales = in_int8(blocks)
    second, _ = in_int8((blocks - first).float())
    has_outlier = scales**2 > 2 * (scales**2).mean(1, keepdim=True)
    return (first + second * has_outlier).flatten(1)[:, : hidden.shape[1]]


def in_int8(blocks):
    highest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    scales = (highest * (1 / torch.tensor(127.0))).double()
    return (blocks * (torch.tensor(127.0) / highest)).round() * scales, scales


def check(linear, hidden, weight, bias, order=None):
    """It equals torch on activations that are rounded as it says, and no bit or fault crosses from row to row."""
    whole, gathered = linear(hidden), hidden if order is None else hidden[:, order]
    expected = F.linear(as_rounded(gathered, linear.matrix.form).double(), weight.double(), bias.double())
    torch.testing.assert_close(whole, expected.float(), atol=2e-5, rtol=0)
    for rows in (*range(1, 12), 25):
        assert torch.equal(linear(hidden[-rows:]), whole[-rows:])
    for fault in (torch.nan, torch.inf):
        hidden[1, 0 if order is None else order[0]] = fault
        spoiled = linear(hidden)
        assert not spoiled[1].isfinite().any()
        assert torch.equal(spoiled[2:], whole[2:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(1, 1, 29), (37, 33, 29), (64, 128, 29), (2101, 70, 130)])
def test_plain_weights(kernels, rounding, dtype, inputs, outputs, rows):
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)
    exact, rounded = kernels.linear(weight, bias), rounding.linear(weight, bias)
    rounds = dtype == torch.bfloat16 and kernels.instruction_set == "avx512_bf16"
    assert (exact.matrix.form, rounded.matrix.form) == (Form.FLOATS, Form.HALVES if rounds else Form.FLOATS)
    for linear in (exact, rounded):
        check(linear, torch.randn(rows, inputs), weight, bias)


@pytest.mark.parametrize("seed", range(8))
def test_compact_weights_give_the_bits_of_plain_ones(rounding, seed, monkeypatch):
    """Whatever their scale, and with any share of zeros, outliers and values that are no numbers."""
    monkeypatch.setattr(packing, "PIECE", 5000)
    torch.manual_seed(seed)
    outputs, inputs = int(torch.randint(1, 200, ())), 16 * int(torch.randint(1, 300 if seed == 7 else 15, ()))
    weight = (torch.randn(outputs, inputs) * 2.0 ** (-125, -60, -6, 0, 5, 60, 124, -6)[seed]).bfloat16()
    is_odd = torch.rand(weight.shape) < (0, 0.001, 0.01, 1)[seed % 4] * (seed != 7)
    weight[is_odd] = torch.randint(-(2**15), 2**15, (int(is_odd.sum()),), dtype=torch.int16).view(torch.bfloat16)
    weight[outputs // 2, : inputs // 2] = 0
    compact = rounding.linear(weight, None)
    plain = rounding.linear(F.pad(weight, (0, 1)), None)  # a width that cannot be compact
    assert plain.matrix.starts is None
    assert (compact.matrix.starts is not None) == (rounding.instruction_set == "avx512_bf16")
    for hidden in (torch.eye(inputs)[:240], *(torch.randn(rows, inputs) for rows in (1, 2, 3, 4, 10, 24, 25))):
        torch.testing.assert_close(compact(hidden), plain(F.pad(hidden, (0, 1))), atol=0, rtol=0, equal_nan=True)


def test_compact_weights_lie_end_to_end_in_about_twelve_bits(rounding):
    first, second = (rounding.linear(torch.randn(64, 2048).bfloat16(), None).packed for _ in range(2))
    assert 8 * first.nbytes / (64 * 2048) == pytest.approx(
        12.1 if rounding.instruction_set == "avx512_bf16" else 16, abs=0.1
    )
    assert second.data_ptr() == first.data_ptr() + first.nbytes


@pytest.mark.parametrize("first_is_smaller", [False, True])
def test_experts_may_be_compact_with_any_number_of_rows(rounding, first_is_smaller):
    linears = [rounding.linear(torch.randn(70, 64).bfloat16(), None) for _ in range(3)]
    if first_is_smaller:
        linears[0] = rounding.linear(random_weight(64, 32, outputs=70), None)
    hidden, choices = torch.randn(40, 64), torch.tensor([1] * 30 + [0] * 9 + [2])[:, None]
    every = torch.stack([torch.cat([linear(row[None]) for row in hidden]) for linear in linears])
    mixed = Matrices([linear.matrix for linear in linears], rounding.launcher).multiply(hidden, choices)
    assert torch.equal(mixed, every[choices, torch.arange(40)[:, None]])


@pytest.mark.parametrize("name", KINDS)
def test_quantized_weights(kernels, rounding, name, monkeypatch):
    monkeypatch.setattr(packing, "PIECE", 5000)
    weight, bias = random_weight(**KINDS[name]), torch.randn(101)
    exact, rounded = kernels.linear(weight, bias), rounding.linear(weight, bias)
    rounds = name.startswith("int") and "odd" not in name and kernels.instruction_set != "portable"
    halves = not name.startswith("int") and kernels.instruction_set == "avx512_bf16"
    assert exact.matrix.form == Form.FLOATS
    assert rounded.matrix.form == (Form.BLOCKS if rounds else Form.HALVES if halves else Form.FLOATS)
    for linear in (exact, rounded):
        hidden = torch.randn(29, KINDS[name].get("gathers") or weight.shape[1])
        hidden[::2, 40 % hidden.shape[1]] = 9
        check(linear, hidden, weight.dequantize(torch.float32), bias, weight.order)


def test_every_fp8_code_has_its_value(kernels, rounding):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None].expand(256, 4)
    weight = QuantizedWeight(codes=codes, scales=torch.ones(256, 1), group=4)
    for linear in (kernels.linear(weight, None), rounding.linear(weight, None)):
        torch.testing.assert_close(linear(torch.eye(4)), codes.float().T, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "code", "value"), [(torch.int8, -128, -128), (torch.int8, 127, 127), (torch.uint8, 255, 15)]
)
def test_the_largest_integer_products_do_not_saturate(rounding, kind, code, value):
    weight = QuantizedWeight(codes=torch.full((1, 64), code, dtype=kind), scales=torch.ones(1, 1), group=128)
    hidden = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, weight.shape[1])
    torch.testing.assert_close(rounding.linear(weight, None)(hidden), hidden.sum(1, keepdim=True) * value)


def test_packed_weights_stay_small(kernels):
    weight = random_weight(256, 32, zeros=None, outputs=64)
    assert kernels.linear(weight, None).packed.nbytes == 64 * 256 * 4.75 / 8


def test_each_row_takes_its_own_matrix_and_a_foreign_number_gives_zeros(rounding):
    kinds = ("int4 reordered", "int4 reordered", "table")
    linears = [rounding.linear(random_weight(**KINDS[kind]), torch.randn(101)) for kind in kinds]
    hidden, choices = torch.randn(40, 100), torch.randint(0, 7, (40, 3))
    every = torch.stack(
        [torch.zeros(40, 101)] * 2 + [linear(hidden) for linear in linears] + [torch.zeros(40, 101)] * 2
    )
    matrices = Matrices([linear.matrix for linear in linears], rounding.launcher, first=2)
    assert torch.equal(matrices.multiply(hidden, choices), every[choices, torch.arange(40)[:, None]])


def test_reordered_matrices_can_be_grouped_while_a_tape_records(kernels):
    """Experts are, when warm-up starts with a decode step."""
    linear = kernels.linear(random_weight(**KINDS["int4 reordered"]), None)
    hidden, choices, kept = torch.randn(3, 100), torch.zeros(3, 1, dtype=torch.long), []

    def step(hidden):
        kept.append(Matrices([linear.matrix], kernels.launcher))
        return kept[0].multiply(hidden, choices)

    tape = CpuGraph(step, kernels.launcher)
    tape(hidden)
    assert torch.equal(tape(hidden.normal_())[:, 0], linear(hidden))


def test_what_does_not_fit_is_refused(kernels):
    weight = random_weight(**KINDS["int4 reordered"])
    for change in ({"group": 16}, {"zeros": weight.zeros[1:]}, {"order": -weight.order}, {"table": torch.ones(8)}):
        with pytest.raises(ValueError, match="do not fit"):
            kernels.linear(replace(weight, **change), None)
    with pytest.raises(ValueError, match="does not fit"):
        kernels.linear(weight, torch.ones(100))
    for linear in (kernels.linear(weight, None), kernels.linear(torch.ones(4, 49), None)):
        with pytest.raises(ValueError, match="input features, got 50"):
            linear(torch.ones(1, 50))


@pytest.mark.parametrize("name", ["plain", "int4 with zeros", "int8 with zeros", "table"])
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_a_gated_product_has_the_bits_of_its_parts(rounding, name, rows):
    weights = [torch.randn(101, 64).bfloat16() if name == "plain" else random_weight(**KINDS[name]) for _ in range(2)]
    gate, up = (rounding.linear(weight, torch.randn(101)) for weight in weights)
    pack_weights(activations := torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Tanh()), rounding)
    silu, tanh = activations
    hidden = torch.randn(rows, gate.in_features)
    assert gate.fuses_with(up, silu)
    assert not gate.fuses_with(up, tanh)
    assert not gate.fuses_with(rounding.linear(torch.randn(101, gate.in_features), None), silu)
    assert torch.equal(gated(gate, up, silu, hidden), silu(gate(hidden)) * up(hidden))


@pytest.mark.parametrize("name", ["int8 by row", "int4 with zeros", "fp8 in blocks"])
def test_rows_keep_their_bits_however_threads_share_them_out(rounding, name):
    linear = rounding.linear(random_weight(**KINDS[name]), None)
    hidden = torch.randn(389, linear.in_features) ** 3  # with many outliers
    alone = torch.cat([linear(row[None]) for row in hidden])
    for rows in (63, 64, 128, 129, 257, 389):
        assert torch.equal(linear(hidden[:rows]), alone[:rows])


@pytest.mark.parametrize(("code", "zero"), [(0, 16), (15, 0), (0, -1), (15, 17)])
def test_the_farthest_zeros_of_int4_do_not_saturate(rounding, code, zero):
    codes = torch.full((1, 32), code * 17, dtype=torch.uint8)
    weight = QuantizedWeight(codes=codes, scales=torch.ones(1, 1), group=64, zeros=zero)
    hidden = torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    torch.testing.assert_close(rounding.linear(weight, None)(hidden), hidden.sum(1, keepdim=True) * (code - zero))
