"""Joined projections. Runs on the stand-in, in a child process, in lazy mode and in eager mode."""

import gc
import tempfile
from pathlib import Path
from unittest import mock

import torch
from gaudi_standin import stats
from habana_frameworks.torch import hpu

from optimum_gen.diagnostics.quantized import WIDTHS, write_random
from optimum_gen.diagnostics.tiny import tiny_config
from support.checker import tiny_model
from support.plain import Generator


def measured(load):
    """The bytes that a model holds, and the ops and logits of one call."""
    gc.collect()
    before = hpu.memory_allocated()
    generator = load()
    held = hpu.memory_allocated() - before
    with stats.counting() as added:
        logits = generator.model([[5, 6, 7]]).logits
    assert not added["cpu_fallbacks"] and not generator.device.failed_operators()
    return held, added["ops"], logits.cpu()


def saved_ops(load):
    held, ops, logits = measured(load)
    with mock.patch("optimum_gen.devices.hpu.device.join_projections", return_value=False):
        held_apart, ops_apart, logits_apart = measured(load)
    assert held == held_apart
    torch.testing.assert_close(logits, logits_apart, atol=1e-5, rtol=0)
    return ops_apart - ops


def case_joining_saves_ops_and_changes_neither_memory_nor_logits():
    for variant in ("default", "biased"):
        model = tiny_model("llama", variant, num_hidden_layers=1)
        # Three products fewer. The values are no longer one block, so the cache write needs a copy.
        assert saved_ops(lambda model=model: Generator(model, device="hpu")) == 2


def case_quantized_layers_are_joined_unless_they_reorder_their_inputs():
    config = tiny_config("llama", **WIDTHS, head_dim=64, num_hidden_layers=1, tie_word_embeddings=False)
    for layout in ("FP8", "FP8 blocks", "GPTQ", "NF4", "GPTQ, reordered"):
        with tempfile.TemporaryDirectory() as folder:
            write_random(Path(folder), layout, config)
            dtype = "bfloat16" if "FP8" in layout else "float32"
            saved = saved_ops(lambda dtype=dtype: Generator.from_pretrained(folder, device="hpu", dtype=dtype))
        assert (saved > 2) == ("reordered" not in layout), (layout, saved)
