"""Every family on the stand-in, in eager mode with hpu_backend. Compiling is slow, so the calls share two shapes."""

from functools import partial

import torch
from gaudi_standin import stats
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters

from optimum_gen.model import decoder, registry
from support.checker import check_drafts_and_beams, check_family

CALLS = (((7,), 4), ((3,), 6), ((8,), 2))
SHAPES = 2  # one prefill and one decode
# Unset, prompts are fused and decoding is not. The other two pairings differ only by the kind of attention.
KINDS_OF_ATTENTION = ("llama", "bloom", "gemma2", "gpt_oss", "deepseek_v3")


def matches_transformers(model_type):
    torch._dynamo.reset()
    counters.clear()
    for flash in (False, True) if model_type in KINDS_OF_ATTENTION else (None,):
        before = layer_graphs()
        with stats.counting() as added:
            options = {"torch_compile": True, "use_flash_attention": flash, "max_length": 15, "bucket_size": 16}
            architecture = check_family(model_type, None, CALLS, device="hpu", **options).engine.decoder.architecture
        assert added["cpu_fallbacks"] == added["graph_view_writes"] == 0, added
        assert not counters["graph_break"], counters["graph_break"]

        sparse = architecture.mixture.layers if architecture.mixture else ()
        unlike_layers = {
            (kind.scale, kind.state, kind.rope is None, index in sparse, architecture.cache_owners.count(index) > 1)
            for index, kind in enumerate(architecture.layers)
        }
        assert layer_graphs() - before <= SHAPES * len(unlike_layers)
        assert layer_graphs() >= SHAPES


def pages_match_transformers(model_type):
    torch._dynamo.reset()
    counters.clear()
    with stats.counting() as added:
        check_drafts_and_beams(model_type, device="hpu", torch_compile=True)
    assert added["cpu_fallbacks"] == added["graph_view_writes"] == 0, added
    assert not counters["graph_break"], counters["graph_break"]


def layer_graphs():
    return len(_debug_get_cache_entry_list(decoder._run_layer.__code__))


for name in registry.model_types():
    globals()[f"case_{name}"] = partial(matches_transformers, name)
    globals()[f"case_pages-{name}"] = partial(pages_match_transformers, name)
