"""The meter, against costs worked out by hand, in either mode."""

import torch
from gaudi_standin import costs, dispatch, settings, stats
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from pytest import raises
from torch.nn import functional


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("hpu")


def charged(function, *args):
    """(bytes_heavy, bytes_all, flops)."""
    hpu.synchronize()
    with stats.counting() as added:
        function(*args)
    return added["bytes_heavy"], added["bytes_all"], added["flops"]


def as_graph(function):
    return hpu.wrap_in_hpu_graph_func(function) if settings.LAZY else torch.compile(function, backend="hpu_backend")


def case_a_product_costs_its_operands_and_result():
    assert charged(functional.linear, ones(2, 8), ones(4, 8)) == (4 * (16 + 32 + 8), 4 * (16 + 32 + 8), 2 * 2 * 4 * 8)


def case_light_ops_are_not_heavy_and_views_are_free():
    assert charged(torch.add, ones(4, 8), ones(8).expand(4, 8)) == (0, 4 * (32 + 8 + 32), 0)
    assert charged(lambda x: x.T[1:], ones(4, 8)) == (0, 0, 0)


def case_gathers_and_scatters_cost_their_rows_and_not_the_buffer():
    pool, index = ones(100, 8), torch.tensor([3, 5]).to("hpu")
    assert charged(pool.index_select, 0, index)[0] == 2 * 64 + 16
    assert charged(pool.index_copy_, 0, index, ones(2, 8))[0] == 2 * 64 + 16


def case_a_write_to_state_is_heavy():
    assert charged(ones(4, 8).mul_, ones(8))[0] == 4 * (32 + 8 + 32)


def case_a_widened_weight_is_heavy_once_in_graphs_too():
    def widened(x, codes, scale):
        return functional.linear(x, codes.float() * scale)

    args = ones(2, 8), ones(4, 8, dtype=torch.int8), ones(8)
    product = 4 * (16 + 32 + 8)
    expected = (product + 32 + 32 + 128, product + (32 + 128) + (128 + 32 + 128), 128)
    graph = as_graph(widened)
    assert [charged(function, *args) for function in (widened, graph, graph)] == [expected] * 3


def case_an_operand_that_must_be_copied_costs_the_copy():
    left, product = ones(2, 3, 4, 8), 4 * (192 + 120)
    assert charged(torch.matmul, left, ones(2, 3, 5, 8).mT)[0] == product + 4 * 240
    assert charged(torch.matmul, left, ones(3, 2, 8, 5).transpose(0, 1))[0] == product + 3 * 4 * 240
    assert charged(torch.matmul, left, ones(2, 1, 8, 5))[0] == product + 4 * 80 + 2 * 4 * 240


def case_fused_attention_keeps_its_scores_on_the_chip():
    q = ones(1, 2, 6, 8)
    assert charged(FusedSDPA.apply, q, q, q) == (4 * 384, 4 * 384, 4 * 12 * 6 * 8)
    assert charged(FusedSDPA.apply, q, q, q, None, 0.0, True)[2] == 2 * 12 * 6 * 8


def case_fused_experts_cost_the_chosen_weights_at_each_replay():
    weights = [ones(8, 8) for _ in range(4)]

    def mix(hidden, routing, shares):
        return torch.ops.hpu.mixture_of_experts(hidden, routing, shares, weights, weights, weights, True, "silu", 0, 3)

    graph, args = as_graph(mix), (ones(2, 8), ones(2, 1, dtype=torch.long), ones(2, 1))
    for routing, experts in (([1, 1], 1), ([0, 2], 2), ([3, 3], 1)):
        args[1].copy_(torch.tensor(routing)[:, None])
        moved = 64 + 16 + 8 + 64 + experts * 3 * 256
        assert charged(graph, *args) == (moved, moved, 2 * 2 * 3 * 64)


def case_a_fused_op_must_declare_its_cost():
    with raises(TypeError, match="cost"):
        dispatch.define_op("uncharged(Tensor x) -> Tensor", torch.clone, torch.empty_like)
    op = dispatch.define_op("charged(Tensor x) -> Tensor", torch.clone, torch.empty_like, cost=costs.heavy)
    assert charged(op, ones(8)) == (64, 64, 0)
