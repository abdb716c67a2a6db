"""Each risk that the self-check claims to test is planted in the CPU device, and its path must fail."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen.cache.pool import Cache
from optimum_gen.devices import open_device
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics import self_check, trials
from optimum_gen.engine import sampler
from optimum_gen.engine.sampler import Sampler
from optimum_gen.layers.backends.page_list import PageListAttention
from optimum_gen.options import Options

aten = torch.ops.aten
FAMILIES = ["llama", "deepseek_v3", "gpt_oss", "granitemoehybrid"]
PATHS = {path.name: path for path in self_check.paths("use_hpu_graphs", FAMILIES)}


class WrongOps(TorchDispatchMode):
    def __init__(self, replacements):
        super().__init__()
        self.replacements = replacements

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.replacements.get(op, op)(*args, **kwargs or {})


@pytest.fixture
def fails(monkeypatch):
    """Whether a path fails on a device whose graphs run these ops wrongly. The reference has no graphs."""

    def run(name, replacements=None, capture=None):
        def with_wrong_ops(_device, function):
            def graph(*inputs):
                with WrongOps(replacements):
                    return function(*inputs)

            return graph

        def start(device, options):
            plain_start(device, Options(device="cpu", use_hpu_graphs=False))  # torch's own ops, and no tape
            device.options, device.captures = options, options.use_hpu_graphs

        plain_start = CpuDevice.__init__
        with monkeypatch.context() as patch:
            patch.setattr(CpuDevice, "__init__", start)
            patch.setattr(CpuDevice, "should_capture", lambda device, *_, **__: device.captures)
            patch.setattr(CpuDevice, "capture", capture or with_wrong_ops)
            patch.setattr(CpuDevice, "read_interval", 8)
            patch.setattr(sampler, "_alters_scores", lambda _: True)  # as on a card, a graph ranks all beams
            outcome = self_check.run_path(PATHS[name], "cpu")
        causes = ("Mismatch", "GenerationError", "BannedError", "the logits")
        assert outcome.error is None or outcome.error.startswith(causes), outcome
        return not outcome.passed

    return run


def test_logarithms_that_lose_their_smallest_inputs_show_only_with_a_large_vocabulary(fails):
    coarse = {
        aten.log.default: lambda x: torch.log(x.masked_fill(x < 2**-25, 0)),
        aten.log1p.default: lambda x: torch.log(1 + x),
    }
    assert fails("graphs, sampling a large vocabulary", coarse)
    assert not fails("graphs, sampling", coarse)
    assert not fails("graphs, sampling a large vocabulary", {})


def test_a_write_in_place_that_a_graph_loses(fails):
    def loses_cache_writes(target, dim, index, source):
        return target if target.dim() == 2 and target.is_floating_point() else target.index_copy_(dim, index, source)

    assert fails("graphs", {aten.index_copy_.default: loses_cache_writes})


@pytest.mark.parametrize(
    ("name", "op", "wrong"),
    [
        ("graphs, filters, bans, drafts, scores", aten.bitwise_xor.Tensor, torch.bitwise_or),
        ("graphs, filters, bans, drafts, scores", aten.bitwise_or.Tensor, torch.bitwise_and),
        ("graphs, beams", aten._log_softmax.default, lambda x, dim, _: x.log_softmax(dim).bfloat16().float()),
    ],
)
def test_an_op_that_is_wrong_for_its_dtype(fails, name, op, wrong):
    assert fails(name, {op: wrong})


def test_nan_that_spreads_to_another_row(fails):
    def spreads(left, right):
        product = torch.bmm(left, right)
        return product + 0 * product.sum()

    assert fails("graphs, NaN in one row", {aten.bmm.default: spreads})
    assert not fails("graphs", {aten.bmm.default: spreads})


def test_a_merge_of_pages_that_takes_the_wrong_totals_or_a_copy_that_is_lost(fails, monkeypatch):
    assert not fails("pages, graphs", {})
    assert fails("pages, graphs", {aten.logsumexp.default: lambda scores, axes: scores.amax(axes)})
    monkeypatch.setattr(Cache, "copy_host_page", lambda cache, _, target: cache.clear_host_page(target))
    assert fails("pages, graphs", {})


@pytest.mark.parametrize("kind", ["moved pages", "windowed layers", "latent", "sinks", "recurrent states"])
def test_a_swap_of_pages_that_is_lost(fails, monkeypatch, kind):
    name = f"pages, graphs, {kind}"
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    assert not fails(name, {})
    monkeypatch.setattr("optimum_gen.engine.page_pool.PagePool.swap", lambda *_: None)
    assert fails(name, {})


def test_a_wrong_gather_of_a_decode_steps_pages(fails, monkeypatch):
    def context(backend, buffer, step, rightly=PageListAttention.context):
        return rightly(backend, buffer, step).roll(1, dims=0)

    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    assert not fails("pages, graphs, gathered pages", {})
    monkeypatch.setattr(PageListAttention, "context", context)
    assert fails("pages, graphs, gathered pages", {})
    assert not fails("pages, graphs, beams", {})


def test_nan_that_a_kernel_hides(fails):
    assert fails("graphs, NaN in one row", {aten.embedding.default: lambda table, ids, *_: table[ids].nan_to_num()})


def test_inputs_that_come_late_when_the_host_does_not_wait(fails, monkeypatch):
    """After a few steps with no read, a graph sees its previous inputs again."""
    unread, read = [], torch.Tensor.cpu

    def capture(_device, function):
        previous = []

        def graph(*inputs):
            unread.append(1)
            if len(unread) < 6 or not previous:
                previous[:] = [each.clone() for each in inputs]
            return function(*previous)

        return graph

    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: unread.clear() or read(tensor))
    assert fails("graphs, unread steps", capture=capture)
    assert not fails("graphs", capture=capture)


def test_a_dying_graph_that_breaks_the_others(fails):
    class Graph:
        deaths = 0

        def __init__(self, _device, function):
            self.function, self.born, self.result = function, Graph.deaths, None

        def __call__(self, *inputs):
            if self.born == Graph.deaths or self.result is None:
                self.result = self.function(*inputs)
            return self.result

        def __del__(self):
            Graph.deaths += 1

    assert fails("graphs, dropped between captures", capture=lambda device, function: Graph(device, function))


@pytest.mark.parametrize("lost", [None, "broadcast", "all_reduce"])
def test_a_collective_that_does_nothing(lost):
    """Seen from the second of two ranks, whose values are the first's plus one."""
    group = SimpleNamespace(rank=1, size=2, broadcast=lambda x: x.sub_(2), all_reduce=lambda x: x.add_(x - 1))
    if lost:
        setattr(group, lost, lambda _: None)
    generator = SimpleNamespace(device=open_device(Options(device="cpu", use_hpu_graphs=False)), group=group)
    assert trials.collectives(SimpleNamespace(generator=lambda: generator)).any() == bool(lost)


def test_a_mask_that_loses_its_sign_bits(fails, monkeypatch):
    def unpack(sampler, words, rightly=Sampler._unpack):
        return rightly(sampler, words & 0x7FFFFFFF if sampler.device.captures else words)

    assert not fails("graphs, masks and penalties", {})
    monkeypatch.setattr(Sampler, "_unpack", unpack)
    assert fails("graphs, masks and penalties", {})
