"""What HPU graphs keep, and when they are freed. Runs on the stand-in, in a child process."""

import gc
import logging
import os
import threading
import weakref
from unittest import mock

import pytest
import torch
from gaudi_standin import stats

from optimum_gen import SamplingParams
from optimum_gen.devices import open_device
from optimum_gen.options import Options
from support.checker import plain_greedy, tiny_model
from support.plain import Generator

DEVICE = open_device(Options(use_hpu_graphs=True))
PARAMS = SamplingParams(max_new_tokens=3, ignore_eos=True)


def ones():
    return torch.ones(2, device="hpu")


def captured(function=lambda x: x + 1):
    graph = DEVICE.capture(function)
    graph(ones())
    return graph


def case_what_graphs_keep_does_not_grow_with_the_layers():
    def kept(layers):
        with stats.counting() as added:
            Generator(tiny_model("llama", num_hidden_layers=layers), use_hpu_graphs=True).generate([[5] * 32], PARAMS)
        return added["graph_bytes"]

    assert kept(1) == kept(4) > 0


def case_the_collector_stays_out_of_a_capture():
    model, prompt = tiny_model("llama"), [5, 6, 7]
    generator, thresholds = Generator(model, use_hpu_graphs=True), gc.get_threshold()

    def leave_a_graph_to_the_collector(*_):
        cycle = [foreign.pop()] if foreign else []
        cycle.append(cycle)
        gc.set_threshold(1, 1, 1)

    foreign = [torch.hpu.HPUGraph()]
    generator.model.get_input_embeddings().register_forward_hook(leave_a_graph_to_the_collector)
    try:
        assert generator.generate([prompt], PARAMS)[0].token_ids == plain_greedy(model, prompt, 3)
    finally:
        gc.set_threshold(*thresholds)
    assert not foreign and gc.isenabled()


def case_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        captured()
        assert not gc.isenabled()
    finally:
        gc.enable()


def case_a_graph_dropped_during_a_capture_is_freed_after_it():
    def in_another_thread(action):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    def as_garbage(others):
        others.append(others.copy())
        others[-1].append(others[-1])
        others.clear()
        gc.collect()

    for drop in (list.clear, lambda others: in_another_thread(others.clear), as_garbage):
        others = [captured()]
        output = weakref.ref(others[0](ones()))
        graph = captured(lambda x, drop=drop, others=others: drop(others) or x * 3)
        assert (output(), graph(ones()).tolist()) == (None, [3, 3])


def case_a_kept_error_does_not_keep_the_graph_that_failed():
    with pytest.raises(RuntimeError, match="host sync") as failure:
        captured(lambda x: x.cpu())
    errors = [failure]
    del failure
    captured(lambda x: errors.clear() or (gc.collect(), x + 1)[1])


def notices(**options):
    with mock.patch.object(logging.Logger, "handle") as handle:
        open_device(Options(**options))
    return [call.args[0].getMessage() for call in handle.call_args_list]


def case_running_without_graphs_or_with_the_tensor_cache_gets_one_notice():
    assert notices() == notices(use_hpu_graphs=True) == notices(use_hpu_graphs=False) == []
    [notice] = notices(habana_defaults=True)
    assert "--use_hpu_graphs" in notice
    with mock.patch.dict(os.environ, PT_HPUGRAPH_DISABLE_TENSOR_CACHE="0"):
        [notice] = notices(use_hpu_graphs=True)
    assert "PT_HPUGRAPH_DISABLE_TENSOR_CACHE" in notice
