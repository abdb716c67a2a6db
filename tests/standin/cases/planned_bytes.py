"""`plan`'s figure for a decode step's bytes, beside the meter's. Runs on the weightless stand-in."""

import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

from pytest import approx
from standin.test_planned_bytes import STEPS

from optimum_gen import Generator, SamplingParams
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from optimum_gen.planning.cards import CARDS
from optimum_gen.startup.plan import plan_run

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "scripts"))
from benchmarks._byte_cases import step_bytes, total
from benchmarks._empty_checkpoint import write_checkpoint
from benchmarks._metered_runs import ROOM, Traffic
from benchmarks._real_sizes import FULL, MODELS, Model


def planned(traffic, **options):
    model, longest = traffic.model, traffic.context + ROOM
    sizes = {"batch_size": traffic.rows, "max_length": longest, "cache_tokens": traffic.rows * longest}
    strategy = "ep" if model.experts and model.ranks > 1 else "tp"
    options = Options(dtype="bfloat16", prefix_caching=True, parallel_strategy=strategy, **sizes, **options)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), model, sum((block * count for block, count in model.blocks.items()), ()), {})
        source = Source.from_pretrained(folder)
    card = CARDS["gaudi3"]._replace(memory=2**42)
    parts = source.config, source.family, source.architecture, options, SamplingParams(max_new_tokens=2)
    return plan_run(*parts, card=card, ranks=model.ranks, prompt_tokens=traffic.context).step_bytes()


def check(name):
    model, rows, context = STEPS[name]
    traffic = Traffic(MODELS[model], rows, context)
    plan, metered = planned(traffic), step_bytes(traffic).figures
    assert plan.least / 1e9 == approx(metered["least GB"], rel=0.02), (plan, metered)
    assert plan.ratio == approx(metered["bytes / least"], rel=0.04), (plan, metered)


def case_widened_weights():
    fields = MODELS["llama-3.1-8b"].fields | {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 4096}
    model = Model({(FULL,): 1}, fields)  # a small one, since the host has to round it
    traffic, rounding = Traffic(model, rows=1, context=200), {"quantize": "int4"}
    with mock.patch.object(Generator, "from_pretrained", functools.partial(Generator.from_pretrained, **rounding)):
        metered = total(step_bytes(traffic).amounts, "bytes_heavy")
    assert planned(traffic, **rounding).moved == approx(metered, rel=0.04), (planned(traffic, **rounding), metered)


globals().update({f"case_{name}": functools.partial(check, name) for name in STEPS})
