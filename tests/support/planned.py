"""Holds a server's memory on the stand-in to its plan. Only a child process can import this."""

import gc

import torch
from gaudi_standin import stats

from optimum_gen import Generator, SamplingParams
from optimum_gen.options import Options
from optimum_gen.planning.cards import CARDS
from optimum_gen.startup.local import open_run
from optimum_gen.startup.plan import plan_run


def check_server_memory(model, ranks=1, scoring=False, **options):
    """Warms up as `serve` does. Returns the bytes that graphs kept, and the plan's figure for them."""
    options = Options(**{"use_hpu_graphs": True, "dtype": "bfloat16", "batch_size": 2, "bucket_size": 128} | options)
    gc.collect()
    before, startup = torch.hpu.memory_allocated(), open_run(options, model)
    parts = (startup.source.config, startup.source.family, startup.source.architecture)
    run = {"card": CARDS["gaudi2"], "ranks": ranks, "server": True, "scoring": scoring, "assistant": startup.assistant}
    plan = plan_run(*parts, options, SamplingParams(max_new_tokens=1), prompt_tokens=1, **run)
    with stats.counting() as added:
        generator = Generator.from_startup(startup)
        generator.warm_up(scoring=scoring)
    gc.collect()
    own = plan.footprints[generator.group.rank]
    assert added["graphs"] == len(plan.graphs())
    assert added["graph_bytes"] <= own.graphs(plan.programs)
    assert torch.hpu.memory_allocated() - before <= plan.card.memory - plan.headroom(own)
    return added["graph_bytes"], own.graphs(plan.programs)
