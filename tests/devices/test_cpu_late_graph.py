"""The CPU's graphs for prefill steps, which are recorded once a shape has come back."""

import pytest
import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.devices.cpu import build, late_graph
from optimum_gen.devices.cpu.late_graph import RECORDED_RUN, LateGraph, LateMemory
from optimum_gen.devices.cpu.native import NativeKernels
from optimum_gen.options import Options
from support.checker import random_prompts, tiny_model


@pytest.fixture(scope="module")
def kernels():
    return NativeKernels(Options(dtype="float32"), build.load_library())


def counted_step(kernels, finish=lambda hidden: hidden):
    """A step with a side effect, the state that it changes, and a list that grows whenever it runs as Python."""
    linear, state, calls = kernels.linear(torch.randn(64, 64) / 8, None), torch.zeros(1), []

    def step(hidden):
        calls.append(1)
        state.add_(1)
        return linear(finish(linear(hidden) + linear(hidden + hidden)))

    return step, state, calls


def test_graphs_that_share_memory_keep_their_own_results(kernels):
    memory, (step, _, calls) = LateMemory(), counted_step(kernels)
    graphs = [(LateGraph(step, kernels.launcher, memory), torch.empty(rows, 64)) for rows in (40, 7)]
    for _ in range(RECORDED_RUN):
        for graph, hidden in graphs:
            graph(hidden.normal_())
    calls.clear()
    results = [graph(hidden.normal_()) for graph, hidden in graphs]
    assert not calls
    assert all(torch.equal(result, step(hidden)) for result, (_, hidden) in zip(results, graphs, strict=True))


@pytest.mark.parametrize("cause", ["shared memory", "own memory", "host read"])
def test_a_step_that_cannot_be_kept_still_runs_once_a_call(kernels, monkeypatch, cause):
    monkeypatch.setattr(late_graph, "SHARED_BYTES", 4 << 20)
    monkeypatch.setattr(late_graph, "OWN_BYTES", 10_000)
    finishes = {"own memory": lambda each: each.sin().cos(), "host read": lambda each: each * each[0, 0].item()}
    step, state, _ = counted_step(kernels, finishes.get(cause, lambda each: each))
    graph = LateGraph(step, kernels.launcher, LateMemory())
    hidden = torch.empty({"shared memory": 6000, "own memory": 50}.get(cause, 5), 64)
    for _ in range(RECORDED_RUN + 1):
        assert torch.equal(graph(hidden.normal_()), step(hidden))
    assert graph.graph is None
    assert state.item() == 2 * (RECORDED_RUN + 1)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", "deepseek_v3", "granitemoehybrid", "bloom"])
@pytest.mark.parametrize("page_size", [None, 4])
def test_replayed_prompts_give_the_bits_of_plain_ones(family, page_size):
    params = SamplingParams(max_new_tokens=2, ignore_eos=True, logprobs=True)
    # The last is longer than the cache, so the graphs must be let go.
    prompts = random_prompts([30, 28, 29, 27, 13, 32, 100])
    options = {"device": "cpu", "page_size": page_size, "prefill_chunk": 16, "batch_size": 2}
    replaying = Generator(tiny_model(family), **options)
    plain = Generator(tiny_model(family), limit_hpu_graphs=True, **options)
    for prompt in prompts:
        assert replaying.generate([prompt], params)[0].logprobs == plain.generate([prompt], params)[0].logprobs
    assert not plain.device._late_memory.recordings
    assert replaying.device._late_memory.recordings or family != "llama"
