"""The fused kernels, against references built from torch's own functions."""

import torch
from gaudi_standin import settings, stats
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpex.kernels import (
    FusedSDPA,
    RotaryPosEmbeddingHelperV1,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from pytest import raises
from torch.nn import functional
from torch.testing import assert_close

E4M3 = torch.float8_e4m3fn
torch.manual_seed(0)
Q, K, V = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 6)
MASK = torch.randn(2, 1, 5, 5)
LENGTHS = torch.tensor([5, 3], dtype=torch.int32)
ANGLES = torch.randn(9, 4)
POSITIONS = torch.tensor([[0, 1, 2, 3, 4], [8, 7, 2, 2, 0]])


def to_device(value):
    if isinstance(value, list):
        return [to_device(item) for item in value]
    return value.to("hpu") if isinstance(value, torch.Tensor) else value


def run(kernel, *args, **kwargs):
    """Calls a kernel on the device, where it must be one op and no sync."""
    args, kwargs = to_device(list(args)), {name: to_device(value) for name, value in kwargs.items()}
    with stats.counting() as added:
        result = kernel(*args, **kwargs)
    assert (added["ops"], added["syncs"]) == (1, 0)
    return tuple(item.cpu() for item in result) if isinstance(result, tuple) else result.cpu()


def attention(q, k, v, mask=None, **options):
    return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def case_sdpa_matches_torch():
    keep = (MASK > 0) | torch.eye(5, dtype=torch.bool)
    assert_close(run(FusedSDPA.apply, Q, K, V, MASK, 0.0, False, 0.3), attention(Q, K, V, MASK, scale=0.3))
    assert_close(run(FusedSDPA.apply, Q, K, V, keep), attention(Q, K, V, keep))
    assert_close(run(FusedSDPA.apply, Q, K, V, None, 0.0, True, None, "fast"), attention(Q, K, V, is_causal=True))


def case_sdpa_refuses_a_mask_plane_of_2_gib():
    one = torch.zeros(1, 1, 1, 1).to("hpu")
    query, key = one.expand(1, 1, 2**13, 1), one.expand(1, 1, 2**16, 1)
    with raises(RuntimeError, match="2 GiB"):
        FusedSDPA.apply(query, key, key, one.expand(1, 1, 2**13, 2**16))


def case_sdpa_windows_look_back_only_so_far():
    band = torch.ones(5, 5, dtype=torch.bool).tril().triu(-2)
    arguments = None, 0.0, True, None, "None", True, None, "left", False, False, (2, 0)
    assert_close(run(FusedSDPA.apply, Q, K, V, *arguments), attention(Q, K, V, band))


def case_sdpa_fills_padded_and_fully_masked_rows_with_junk():
    for side, real, padded in (("right", slice(3), slice(3, 5)), ("left", slice(2, 5), slice(2))):
        result = run(FusedSDPA.apply, Q, K, V, None, 0.0, True, None, "None", True, LENGTHS, side)
        assert_close(result[1, :, real], attention(Q[1, :, real], K[1, :, real], V[1, :, real], is_causal=True))
        assert 50 < result[1, :, padded].abs().mean() < 100
    assert 50 < run(FusedSDPA.apply, Q, K, V, torch.full_like(MASK, -1e9)).abs().mean() < 100


def case_sdpa_refuses_what_a_card_refuses_or_gets_wrong():
    plain, causal = (Q, K, V, None, 0.0, False, None), (Q, K, V, None, 0.0, True, None)
    for error, message, arguments in (
        (AttributeError, "lower", (*plain, None)),
        (AttributeError, "lower", (*plain, "None", None, None, None)),
        (AssertionError, "multiple", (Q[:, :3], K, V)),
        (ValueError, "4-D", (Q, K, V, MASK[0, 0])),
        (AssertionError, "needs is_causal", (*plain, "None", None, LENGTHS)),
        (AssertionError, "bfloat16", (*plain, "fp32")),
        (RuntimeError, "together with a mask", (Q, K, V, MASK, 0.0, True)),
        (RuntimeError, "equally long", (Q[:, :, :1], K, V, None, 0.0, True)),
        (RuntimeError, "mixed dtypes", (Q.bfloat16(), K, V)),
        (RuntimeError, "mixed dtypes", (Q, K, V, MASK.bfloat16())),
        (RuntimeError, "int32", (*causal, "None", None, LENGTHS.long())),
        (ValueError, "unknown softmax", (*plain, "quick")),
        (RuntimeError, "without recompute", (*causal, "None", False, None, "left", False, False, (2, 0))),
    ):
        with raises(error, match=message):
            run(FusedSDPA.apply, *arguments)
    with hpu.sdp_kernel(enable_recompute=False), raises(RuntimeError, match="without recompute"):
        run(FusedSDPA.apply, *causal, "None", None, None, "left", False, False, (2, 0))
    with raises(NotImplementedError, match="CPU"):
        FusedSDPA.apply(Q, K, V)


def case_rms_norm_matches_torch_and_promotes_mixed_dtypes():
    gamma = torch.randn(8)
    assert_close(run(FusedRMSNorm.apply, Q, gamma, 0.1), functional.rms_norm(Q, [8], gamma, 0.1))
    assert run(FusedRMSNorm.apply, Q.bfloat16(), gamma, 0.1).dtype == torch.float32
    assert run(FusedRMSNorm.apply, Q.bfloat16(), gamma.bfloat16(), 0.1).dtype == torch.bfloat16
    with raises(RuntimeError, match="rank 2"):
        run(FusedRMSNorm.apply, Q[0, 0], gamma, 0.1)


def tables(angles):
    return angles.cos(), angles.sin()


def case_rotary_turns_halves_or_neighbours():
    turns = torch.polar(torch.ones(()), ANGLES[POSITIONS][:, None])
    halves = torch.complex(Q[..., :4], Q[..., 4:]) * turns
    halves = torch.cat([halves.real, halves.imag], -1)
    doubled = ANGLES.repeat(1, 2)
    assert_close(run(RotaryPosEmbeddingHelperV2.apply, Q, *tables(doubled[None, None]), POSITIONS), halves)
    assert_close(run(RotaryPosEmbeddingHelperV1.apply, Q, *tables(doubled[POSITIONS][:, None]), 0), halves)
    neighbours = torch.view_as_real(torch.complex(Q[..., ::2], Q[..., 1::2]) * turns).flatten(-2)
    gathered = tables(ANGLES.repeat_interleave(2, -1)[POSITIONS][:, None])
    assert_close(run(apply_rotary_pos_emb, Q, *gathered, None, 0, RotaryPosEmbeddingMode.PAIRWISE), neighbours)


def case_rotary_promotes_to_float32_and_refuses_misuse():
    cos, sin = tables(ANGLES.repeat(1, 2)[None, None])
    assert run(apply_rotary_pos_emb, Q.bfloat16(), cos, sin, POSITIONS).dtype == torch.float32
    assert run(apply_rotary_pos_emb, Q.bfloat16(), cos.half(), sin.half(), POSITIONS).dtype == torch.bfloat16
    for error, message, arguments in (
        (AttributeError, "value", (cos, sin, POSITIONS, 0, 0)),
        (RuntimeError, "as wide as", (cos[..., :4], sin[..., :4], POSITIONS)),
        (RuntimeError, "out of range", (cos, sin, POSITIONS + 1)),
        (RuntimeError, "out of range", (cos, sin, POSITIONS - 1)),
        (RuntimeError, "PAIRWISE", (cos, sin, POSITIONS, 0, RotaryPosEmbeddingMode.PAIRWISE)),
    ):
        with raises(error, match=message):
            run(apply_rotary_pos_emb, Q, *arguments)


HIDDEN, ROUTER_WEIGHTS = torch.randn(3, 4), torch.rand(3, 2)
ROUTING = torch.tensor([[0, 2], [1, 0], [2, 1]])
GATES, UPS, DOWNS = torch.randn(3, 6, 4), torch.randn(3, 6, 4), torch.randn(3, 4, 6)


def experts(**changes):
    arguments = {
        "hidden_states": HIDDEN,
        "expert_routing_table": ROUTING,
        "router_weights": ROUTER_WEIGHTS,
        "w1": list(GATES),
        "w2": list(UPS),
        "w3": list(DOWNS),
        "permuted_weights": True,
        "activation": "silu",
        "experts_min": 0,
        "experts_max": 2,
        **changes,
    }
    return run(torch.ops.hpu.mixture_of_experts, **{name: arg for name, arg in arguments.items() if arg is not None})


def case_moe_matches_a_dense_reference_in_every_layout():
    gate, up = (torch.einsum("th,tkih->tki", HIDDEN, weights[ROUTING]) for weights in (GATES, UPS))
    expected = torch.einsum("tki,tkhi,tk->th", functional.silu(gate) * up, DOWNS[ROUTING], ROUTER_WEIGHTS)
    fused = torch.cat([GATES, UPS], 1)
    assert_close(experts(), expected)
    assert_close(experts(w1=None, w2=None, w12=list(fused)), expected)
    assert_close(experts(w1=None, w2=None, w12=list(fused.mT), w3=list(DOWNS.mT), permuted_weights=False), expected)


def case_moe_takes_a_share_of_the_experts_only_in_a_graph():
    def share(a, b):
        return experts(w1=list(GATES[a:b]), w2=list(UPS[a:b]), w3=list(DOWNS[a:b]), experts_min=a, experts_max=b - 1)

    if settings.LAZY:
        assert_close(share(0, 1) + share(1, 3), experts())
        return
    for bounds in ((0, 1), (1, 3)):
        with raises(RuntimeError, match="ignores experts_min and experts_max"):
            share(*bounds)


def case_clamped_moe_matches_a_dense_reference():
    (gate_bias, up_bias), down_bias = torch.randn(2, *GATES.shape[:2]), torch.randn(DOWNS.shape[:2])
    gate, up = (torch.einsum("th,tkih->tki", HIDDEN, weights[ROUTING]) for weights in (GATES, UPS))
    gate, up = (gate + gate_bias[ROUTING]).clamp(max=0.5), (up + up_bias[ROUTING]).clamp(-0.5, 0.5)
    outputs = torch.einsum("tki,tkhi->tkh", gate * torch.sigmoid(1.702 * gate) * (up + 1), DOWNS[ROUTING])
    arguments = {
        "hidden_states": HIDDEN,
        "expert_routing_table": ROUTING,
        "router_weights": ROUTER_WEIGHTS,
        "w12": list(torch.stack((GATES, UPS), 2).flatten(1, 2)),
        "w3": list(DOWNS),
        "w12_bias": list(torch.stack((gate_bias, up_bias), 2).flatten(1)),
        "w3_bias": list(down_bias),
    }
    scalars = {"permuted_weights": True, "experts_min": 0, "experts_max": 2, "limit": 0.5}
    mixed = run(torch.ops.hpu.mixture_of_experts.bias_fused_weights, **arguments, **scalars)
    assert_close(mixed, torch.einsum("tkh,tk->th", outputs + down_bias[ROUTING], ROUTER_WEIGHTS))


def case_moe_refuses_misuse():
    for message, change in (
        ("no activation", {"activation": "gelu_new"}),
        ("2-D", {"hidden_states": HIDDEN[None]}),
        ("mixed dtypes", {"router_weights": ROUTER_WEIGHTS.bfloat16()}),
        ("span 4 experts", {"experts_max": 3}),
    ):
        with raises(RuntimeError, match=message):
            experts(**change)


def case_fp8_casts_scale_and_saturate_at_the_cards_limit():
    limit = {"GAUDI2": 240, "GAUDI3": 448}[hpu.get_device_name()]
    values = torch.tensor([1.0, -1000.0])
    for scale in (2.0, torch.tensor(2.0), [2.0, 2.0]):
        data, largest = run(torch.ops.hpu.cast_to_fp8_v2, values, scale, False, True, E4M3)
        assert (data.dtype, data.float().tolist(), largest.item()) == (E4M3, [2, -limit], 1000)
        assert run(torch.ops.hpu.cast_from_fp8, data, scale, torch.bfloat16).tolist() == [4, -2 * limit]
    with raises(RuntimeError, match="float16"):
        run(torch.ops.hpu.cast_to_fp8_v2, values.half(), None, False, False, E4M3)


def case_fp8_gemm_applies_both_scales():
    a, b, extra = torch.randn(2, 4).to(E4M3), torch.randn(3, 4).to(E4M3), torch.randn(2, 3)
    product, gemm = a.float() @ b.float().T, torch.ops.hpu.fp8_gemm_v2
    assert_close(run(gemm.scalar, a, False, b, True, None, torch.float32, 2.0, 3.0, extra[0]), product * 6 + extra[0])
    by_channel = run(gemm, a, False, b, True, extra, torch.float32, None, extra[1], None, True)
    assert_close(by_channel, product * extra[1] + extra)
    with raises(RuntimeError, match="needs D"):
        run(gemm, a, False, b, True, None, torch.float32, accumulate=True)


def case_a_float8_cache_can_be_written_read_and_cleared():
    cache = torch.zeros(4, 2, dtype=E4M3, device="hpu")
    rows = torch.tensor([3, 1], device="hpu")
    cache.index_copy_(0, rows, torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to("hpu", E4M3))
    assert cache.index_select(0, rows).float().tolist() == [[1, 2], [3, 4]]
    cache.index_fill_(0, rows[:1], 0.5)
    assert cache.float().tolist() == [[0, 0], [3, 4], [0, 0], [0.5, 0.5]]
