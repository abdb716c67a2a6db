"""Eager mode and hpu_backend."""

import habana_frameworks.torch.core as htcore
import torch
from gaudi_standin import stats
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingHelperV2
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from habana_frameworks.torch.utils import experimental
from habana_frameworks.torch.utils.internal import is_lazy
from pytest import raises
from torch.testing import assert_close


def randn(*shape):
    return torch.randn(shape, device="hpu")


def compiled(function, **settings):
    return torch.compile(function, **{"backend": "hpu_backend", "dynamic": False, "fullgraph": True, **settings})


def case_an_unset_mode_is_eager_with_real_int64():
    with stats.counting() as added:
        htcore.mark_step()
    assert (is_lazy(), added["mark_steps"]) == (False, 0)
    assert (torch.tensor([2**20], device="hpu") ** 2).item() == 2**40


def case_where_on_integers_is_refused_in_a_compiled_graph():
    choose = compiled(lambda values: torch.where(values > 0, values, -1))
    choose(randn(2))
    with raises(Exception, match="where on integers"):
        choose(randn(2).long())


def case_a_nan_constant_leaves_a_compiled_graph():
    def spoil(values):
        return torch.where(values > 0, torch.nan, values)

    with raises(Exception, match="eagerly for its NaN"):
        compiled(spoil, options={"use_eager_fallback": False})(randn(2))
    compiled(spoil)(randn(2))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(8, 8, device="hpu")
        self.gamma, self.table, self.cache = randn(8), randn(1, 1, 6, 8), torch.zeros(6, 8, device="hpu")
        self.experts = [randn(8, 8)]

    def forward(self, hidden, positions):
        hidden = self.projection(FusedRMSNorm.apply(hidden, self.gamma, 1e-6))
        query = RotaryPosEmbeddingHelperV2.apply(hidden[None], self.table, self.table, positions[None])
        self.cache.index_copy_(0, positions, query[0, 0])
        mask = torch.arange(6, device=hidden.device) <= positions[:, None]
        keys = self.cache[None, None]
        hidden = FusedSDPA.apply(query, keys, keys, mask[None, None], 0.0, False, None, "None", True)[0, 0]
        htcore.mark_step()
        hidden = torch.ops.hpu.mixture_of_experts(
            hidden_states=hidden,
            expert_routing_table=positions[:, None] * 0,
            router_weights=hidden[:, :1],
            w1=self.experts,
            w2=self.experts,
            w3=self.experts,
            permuted_weights=True,
            activation="silu",
            experts_min=0,
            experts_max=0,
        )
        data, _ = torch.ops.hpu.cast_to_fp8_v2(hidden, 0.5, False, False, torch.float8_e4m3fn)
        return hidden + torch.ops.hpu.fp8_gemm_v2(data, False, data, True, None, torch.float32, 2.0, 2.0).sum()


def case_a_layer_of_fused_kernels_is_one_graph_for_each_shape():
    for mode in (torch.no_grad, torch.inference_mode):
        torch._dynamo.reset()
        layer = Layer()
        fast = compiled(layer, options={"keep_input_mutations": True})
        for positions, compilations in (([0, 1], 1), ([2], 1), ([3], 0)):
            with mode():
                inputs = randn(1, len(positions), 8), torch.tensor(positions, device="hpu")
                with stats.counting() as added:
                    result = fast(*inputs)
                assert layer.cache[positions[-1]].any().item()
                assert_close(result.cpu(), layer(*inputs).cpu())
            assert (added["compilations"], added["syncs"], added["graph_view_writes"]) == (compilations, 0, 0)
        with mode(), raises(RuntimeError, match="out of range"):
            fast(randn(1, 1, 8), torch.tensor([6], device="hpu"))


def case_dynamo_never_compiles_the_stand_in_after_a_graph_break():
    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return (x.view(-1) + torch.ones(1).to("hpu")).clone().cpu().sum().item()

    result = compiled(lambda x: uncompiled(x * 2) + 1, fullgraph=False)(torch.ones(2, 2, device="hpu"))
    assert result == 13
    offered = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert __file__ in offered
    assert not [name for name in offered if "gaudi_standin" in name]


def case_other_backends_dynamic_shapes_and_unknown_options_are_refused():
    for message, settings in (
        ("not inductor", {"backend": "inductor"}),
        ("not eager", {"backend": "eager"}),
        ("dynamic=True", {"dynamic": True}),
        ("no option named static", {"options": {"static": True}}),
    ):
        with raises(RuntimeError, match=message):
            compiled(lambda x: x + 1, **settings)(randn(2))
    assert compiled(lambda x: x + 1, backend="eager")(torch.ones(())).item() == 2


def case_tensor_indexing_leaves_the_compiled_graph():
    table, rows = randn(29, 2), torch.tensor([1], device="hpu")
    with stats.counting() as added:
        compiled(lambda: table[rows] + 1)()
    assert added["compilations"] == 2
    with raises(AssertionError, match="use_eager_fallback"):
        compiled(lambda: table[rows] + 2, options={"use_eager_fallback": False})()


def case_a_write_that_a_card_would_not_do_in_place_is_refused():
    rows, new = torch.tensor([1], device="hpu"), randn(1, 4)

    def assign(cache):
        cache[rows] = new

    for message, write in (
        ("not a view", lambda cache: cache.view(-1, 4).index_copy_(0, rows, new).sum()),
        ("not a view", lambda cache: cache[:2].index_copy_(0, rows, new).sum()),
        ("only one index_copy_", lambda cache: cache.index_copy_(0, rows, new).index_copy_(0, rows + 1, new).sum()),
        ("only one index_copy_", assign),
        ("read before", lambda cache: cache.sum() + cache.index_copy_(0, rows, new).sum()),
        ("outside the device's graph", lambda cache: cache.index_copy_(0, rows, new).view(2, -1)[rows]),
    ):
        with raises(RuntimeError, match=message):
            compiled(write)(randn(6, 4))

    def write_and_read(cache):
        return cache.index_copy_(0, rows, new).view(-1, 4).index_select(0, rows)

    with raises(RuntimeError, match="keep_input_mutations is off"):
        compiled(write_and_read, options={"keep_input_mutations": False})(randn(6, 4))
    assert torch.equal(compiled(write_and_read)(randn(6, 4)), new)


def case_fp8_scales_are_compiled_in_until_they_are_patched():
    def compilations(*scales):
        with stats.counting() as added:
            for scale in scales:
                torch.ops.hpu.cast_to_fp8_v2(data, scale, False, False, torch.float8_e4m3fn)
        return added["compilations"]

    data = randn(3, 31)
    assert compilations(2.0, 4.0, 2.0) == 2
    assert compilations(torch.tensor(2.0), torch.tensor(4.0)) == 2
    experimental._set_scale_attributes(True, 3)
    assert compilations(torch.tensor(8.0), torch.tensor(16.0)) == 1
