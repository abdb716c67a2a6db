"""When CUDA graphs are captured, replayed and freed, with torch.cuda mocked."""

import contextlib
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch

from optimum_gen.devices.cuda import device as cuda
from optimum_gen.options import Options
from optimum_gen.parallel import join


class FakeCuda:
    """Keeps a log of captures, and knows which of torch's graphs are alive."""

    def __init__(self):
        self.alive, self.captures = weakref.WeakSet(), []

    def new_graph(self):
        graph = FakeGraph()
        self.alive.add(graph)
        return graph

    @contextlib.contextmanager
    def capturing(self, graph, pool, stream, capture_error_mode):
        graph.memory = pool or object()
        self.captures.append({"stream": stream, "pool": graph.memory, "collects": gc.isenabled()})
        yield


class FakeGraph:
    replays = 0

    def pool(self):
        return self.memory

    def replay(self):
        self.replays += 1


@pytest.fixture
def fake(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", fake.new_graph)
    monkeypatch.setattr(torch.cuda, "graph", fake.capturing)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return fake


def new_device(**options):
    return cuda.CudaDevice(Options(use_hpu_graphs=True, **options))


def captured(device, function=lambda: None):
    graph = device.capture(function)
    graph()
    return graph


def test_the_first_call_runs_the_step_and_later_ones_replay_it(fake):
    step = mock.Mock(side_effect=["ran", "captured"])
    graph = new_device().capture(step)
    assert [graph(), graph(), graph()] == ["ran", "captured", "captured"]
    assert [each.replays for each in fake.alive] == [2]


def test_the_collector_is_off_during_a_capture_and_on_after_a_failed_one(fake):
    graph = new_device().capture(mock.Mock(side_effect=[None, RuntimeError("in the capture")]))
    with pytest.raises(RuntimeError, match="in the capture"):
        graph()
    assert [each["collects"] for each in fake.captures] == [False]
    assert gc.isenabled()


def test_a_graph_that_another_thread_drops_during_a_capture_is_freed_after_it(fake):
    doomed, counts = [captured(new_device())], []

    def step():
        if len(fake.captures) == 2:
            thread = threading.Thread(target=doomed.clear)
            thread.start()
            thread.join()
            counts.append(len(fake.alive))

    survivor = captured(new_device(), step)
    assert (counts, len(fake.alive)) == ([2], 1)
    del survivor
    assert not fake.alive


def test_each_device_has_its_own_stream_and_memory(fake):
    first, second = new_device(), new_device()
    graphs = [captured(device) for device in (first, second, first)]
    for name in ("stream", "pool"):
        one, other, again = (each[name] for each in fake.captures)
        assert one is again and one is not other
    assert len(fake.alive) == len(graphs)


def test_no_graph_is_alive_when_the_process_group_ends(fake, monkeypatch):
    monkeypatch.setattr(join, "dist", mock.Mock())
    monkeypatch.setattr(join, "THREAD_GRACE_SECONDS", 0)
    graph, cleanup, counts = captured(new_device()), contextlib.ExitStack(), []
    cleanup.callback(lambda: counts.append(len(fake.alive)))
    join.DistributedGroup(mock.Mock(), cleanup, "nccl", objects=mock.Mock()).close()
    assert counts == [0]
    graph()
    assert len(fake.captures) == 2


def test_prompts_over_walked_pages_get_a_bounded_number_of_graphs(fake, monkeypatch):
    monkeypatch.setattr(cuda, "can_walk", lambda page_size: True)
    monkeypatch.setattr(cuda, "MOST_GRAPHS", 1)
    device = new_device(page_size=128)
    assert device.should_capture(is_decode=False, tokens=128)
    assert not device.should_capture(is_decode=False, tokens=2048)
    graph = captured(device)
    assert not device.should_capture(is_decode=False, tokens=128)
    assert device.should_capture(is_decode=True)
    del graph
    assert device.should_capture(is_decode=False, tokens=128)
