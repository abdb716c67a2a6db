import pytest
import torch

from optimum_gen.errors import InputError
from optimum_gen.loading import rounding
from optimum_gen.loading.rounding import round_weight


def heavy_tailed(rows, inputs, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(rows, inputs, generator=generator) * torch.randn(rows, inputs, generator=generator).mul(0.3).exp()
    )


def error(weight, rounded):
    return float((rounded - weight).square().sum() / weight.square().sum())


@pytest.mark.parametrize(("inputs", "group"), [(45, 45), (96, 32)])
def test_int8_is_within_half_a_step(inputs, group):
    weight = heavy_tailed(37, inputs)
    rounded = round_weight(weight, "int8")
    assert (rounded.bits, rounded.group) == (8, group)
    assert (
        (rounded.dequantize(torch.float32) - weight).abs() <= 0.501 * rounded.scales.float().repeat_interleave(group, 1)
    ).all()


@pytest.mark.parametrize("seed", range(4))
def test_int4_loses_less_than_a_grid_fixed_by_the_largest_value(seed):
    weight = heavy_tailed(64, 256, seed)
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    fixed = ((groups / step).round().clamp(-8, 7) * step).view_as(weight)
    rounded = round_weight(weight, "int4")
    assert (rounded.bits, rounded.group) == (4, 32)
    assert error(weight, rounded.dequantize(torch.float32)) < 0.85 * error(weight, fixed)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_row_rounds_the_same_alone_and_in_any_piece(kind, monkeypatch):
    weight = heavy_tailed(23, 96).bfloat16()
    whole = round_weight(weight, kind).dequantize(torch.float32)
    assert torch.equal(round_weight(weight[5:6], kind).dequantize(torch.float32), whole[5:6])
    monkeypatch.setattr(rounding, "PIECE", 500)
    assert torch.equal(round_weight(weight.T.contiguous().T, kind).dequantize(torch.float32), whole)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_rows_of_zeros_or_of_one_value_survive(kind):
    weight = torch.tensor([0.0, 0.5, -3.0, 1e-12])[:, None].expand(4, 64)
    torch.testing.assert_close(round_weight(weight, kind).dequantize(torch.float32), weight, rtol=0.005, atol=0)


def test_inputs_that_fill_no_whole_groups_get_int8():
    assert round_weight(heavy_tailed(4, 40), "int4").bits == 8


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(kind, value):
    weight = heavy_tailed(4, 64)
    weight[2, 40] = value
    with pytest.raises(InputError, match="up_proj holds values that are not finite"):
        round_weight(weight, kind, "up_proj")
