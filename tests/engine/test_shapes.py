"""Seeded properties of the shape ladder and of scheduling, on the real engine."""

from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gen import SamplingParams
from optimum_gen.engine.shapes import Shape, SlotShapes, ladder
from optimum_gen.engine.warm_up import Workload
from support.checker import random_prompts
from support.plain import Generator
from support.scripted import scripted_model

seeded = settings(derandomize=True, deadline=None, max_examples=60)
cache_modes = st.sampled_from([{}, {"bucket_internal": True}, {"reuse_cache": True}, {"bucket_size": -1}])
shapes = st.builds(
    lambda sizes, mode: sizes | mode,
    st.fixed_dictionaries(
        {"batch_size": st.integers(1, 5), "bucket_size": st.integers(1, 17), "prefill_chunk": st.integers(1, 40)}
    ),
    cache_modes,
)
requests = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 12)), min_size=1, max_size=7)
EOS = 2
STOPPING_MODEL = scripted_model({length: [EOS] for length in (6, 19, 33)}, vocab_size=10, eos_token_id=EOS)


@settings(seeded, max_examples=500)
@given(st.integers(1, 200_000), st.integers(1, 512))
def test_a_rung_fits_and_wastes_at_most_a_bucket_or_a_third(length, unit):
    rung = ladder(length, unit)
    assert rung % unit == 0
    assert length <= rung < max(length + unit, length * 1.5 + unit)
    assert ladder(rung, unit) == rung <= ladder(length + 1, unit)


def test_a_long_generation_needs_few_graphs():
    shapes = SlotShapes(max_rows=1, bucket_size=128, prefill_chunk=2048)
    assert len(shapes.job_shapes([(100, 32_000)], shapes.capacity(32_100))) == 19


def test_the_shapes_of_a_known_job():
    shapes = SlotShapes(max_rows=1, bucket_size=32, prefill_chunk=2048)
    assert [(shape.kind, shape.query_len, shape.context_len) for shape in shapes.job_shapes([(20, 128)], 160)] == [
        ("prefill", 32, 32),
        *[("decode", 1, prefix) for prefix in (160, 128, 96, 64, 32)],
    ]


def shapes_run(generator):
    return {key for key in generator.engine.runner.programs.built if isinstance(key, Shape)}


@seeded
@given(shapes, requests, st.booleans())
def test_listed_shapes_cover_what_runs_and_are_exact_for_one_full_length_batch(options, lengths, ignore_eos):
    generator = Generator(STOPPING_MODEL, **options)
    listed = set(generator.engine.programs(Workload(lengths, stops_early=not ignore_eos)).steps)
    prompts = random_prompts([length for length, _ in lengths], vocab_size=10)
    generator.generate(prompts, [SamplingParams(max_new_tokens=new, ignore_eos=ignore_eos) for _, new in lengths])
    assert shapes_run(generator) <= listed
    if ignore_eos and len(lengths) <= options["batch_size"]:
        assert shapes_run(generator) == listed
    assert all(shape.rows * shape.query_len <= options["prefill_chunk"] for shape in listed if shape.kind == "prefill")


@settings(seeded, max_examples=15)
@given(shapes.filter(lambda options: options.get("reuse_cache")), requests)
def test_a_general_warm_up_covers_any_generation_and_scoring(options, lengths):
    generator = Generator(STOPPING_MODEL, max_length=52, **options | {"bucket_size": 16})
    generator.warm_up(scoring=True)
    warmed = set(generator.engine.runner.programs.built)
    prompts = random_prompts([length for length, _ in lengths], vocab_size=10)
    generator.generate(prompts, [SamplingParams(max_new_tokens=new, do_sample=True) for _, new in lengths])
    generator.score([(prompt, [1] * new) for prompt, (_, new) in zip(prompts, lengths, strict=True)])
    assert set(generator.engine.runner.programs.built) == warmed


@seeded
@given(shapes, requests)
def test_slots_are_never_shared_and_never_idle_while_prompts_wait(options, lengths):
    generator = Generator(STOPPING_MODEL, **options)
    prompts = random_prompts([length for length, _ in lengths], vocab_size=10)
    requests = generator.processor.requests(prompts, [SamplingParams(max_new_tokens=new) for _, new in lengths])
    scheduler, started, last = generator.engine.scheduler, set(), {}
    for outputs in generator.steps(requests):
        slots = [slot for request in scheduler.running for slot in request.table.pages]
        assert len(set(slots)) == len(slots)
        if scheduler.waiting:
            assert len(slots) + sum(output.is_last for _, output in outputs) == options["batch_size"]
        last.update(outputs)
        started |= {each.id for each in (*scheduler.running, *last.values())}
        assert started == set(range(len(started))), "first come, first served"
    assert scheduler.idle
    for index, (length, new) in enumerate(lengths):
        to_eos = min((stop - length + 1 for stop in (6, 19, 33) if stop >= length), default=new)
        assert len(last[index].result[0].token_ids) == min(new, to_eos)
