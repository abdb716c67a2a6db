"""Compiling a grammar and computing its masks are bounded, and the limits lie above real schemas."""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from optimum_gen import GenerationError, Generator, InputError, SamplingParams
from optimum_gen.sampling import constraint, trials
from optimum_gen.sampling.grammars import Grammars
from optimum_gen.text.call_grammar import call_grammar
from optimum_gen.text.formats import FORMATS
from optimum_gen.text.tools import read_tools
from support.constrained import PROMPT, closed, model_and_tokenizer, slow_schema
from support.tokenizers import byte_token, make_tokenizer

EOS = 2


@pytest.fixture
def grammars():
    tokenizer = make_tokenizer("byte_level")
    return Grammars(tokenizer, len(tokenizer), [EOS])


@pytest.fixture
def lower(monkeypatch):
    """Sets a limit for new workers and lanes."""

    def restart():
        trials.TRIALS.close()
        trials.TRIALS.reset()

    def set_limit(name, value):
        monkeypatch.setattr(trials, name, value)
        restart()

    yield set_limit
    monkeypatch.undo()
    restart()


def writes(grammar, text):
    follower, tokens = constraint.Constraint(grammar, [EOS], []), [*map(byte_token, text.encode()), EOS]
    mask = memoryview(bytearray(32 + 4))
    for count, token in enumerate(tokens):
        follower.fill(mask, tokens[:count])
        if not mask[token // 8] >> token % 8 & 1:
            return False
    return True


def test_a_slow_schema_is_refused_once_and_the_next_is_served(grammars, lower, monkeypatch):
    lower("MAX_SECONDS", 0.3)
    slow = SamplingParams(json_schema=slow_schema(0))
    with pytest.raises(InputError, match=r"json_schema .* more than 0.3 s of CPU time"):
        grammars.compile(slow)
    assert writes(grammars.compile(SamplingParams(regex="ok")), "ok")
    monkeypatch.setattr(trials.Worker, "compile", None)
    with pytest.raises(InputError, match="CPU time"):
        grammars.compile(slow)


def test_a_schema_that_doubles_at_each_level_runs_out_of_its_own_memory(grammars, lower):
    lower("MEMORY_BYTES", 2**28)
    levels = {"0": {"type": "string"}}
    for level in range(1, 40):
        below = {"$ref": f"#/$defs/{level - 1}", "minLength": 1}
        levels[str(level)] = closed(a=below, b=below)
    with pytest.raises(InputError, match="more than 256 MiB of memory"):
        grammars.compile(SamplingParams(json_schema={"$defs": levels, "$ref": "#/$defs/39"}))


def test_slow_schemas_hold_up_no_quick_one_and_stop_when_their_callers_leave(grammars, lower, monkeypatch):
    lower("QUICK_SECONDS", 0.05)
    lower("MAX_SECONDS", 600)
    slow_workers, endings, lane_is_full, real = [], [], threading.Event(), trials.Worker.compile

    def watched(worker, request):
        if request["seconds"] == 600:
            slow_workers.append(worker)
            if len(slow_workers) == trials.SLOW_AT_ONCE:
                lane_is_full.set()
        return real(worker, request)

    def compile_slow(seed):
        try:
            grammars.compile(SamplingParams(json_schema=slow_schema(seed)))
        except CancelledError:
            endings.append(seed)

    async def scene(pool):
        tasks = [asyncio.create_task(trials.run_abandonable(pool, compile_slow, seed)) for seed in (0, 0, 1, 2)]
        assert await asyncio.to_thread(lane_is_full.wait, 60)
        assert writes(grammars.compile(SamplingParams(choices=["yes", "no"])), "no")
        assert not any(task.done() for task in tasks)

    monkeypatch.setattr(trials.Worker, "compile", watched)
    with ThreadPoolExecutor(4) as pool:
        asyncio.run(scene(pool))  # it cancels the tasks as it ends
    assert sorted(endings) == [0, 0, 1, 2]
    assert all(worker._process.returncode is not None for worker in slow_workers)


def test_a_grammar_that_was_accepted_is_not_timed_again_after_it_was_evicted(grammars, monkeypatch):
    monkeypatch.setattr("optimum_gen.sampling.grammars.KEPT", 1)
    first = grammars.compile(SamplingParams(regex="first"))
    grammars.compile(SamplingParams(regex="second"))
    monkeypatch.setattr(trials.Worker, "compile", lambda *_: False)
    again = grammars.compile(SamplingParams(regex="first"))
    assert again is not first and writes(again, "first")
    with pytest.raises(InputError, match="CPU time"):
        grammars.compile(SamplingParams(regex="never tried"))


def test_a_replica_allows_more_time_than_its_driver(monkeypatch):
    monkeypatch.setattr(trials.Worker, "compile", lambda _, request: request["seconds"] > 1.5 * trials.MAX_SECONDS)
    with contextlib.closing(trials.Trials()) as own:
        with pytest.raises(InputError, match="more than 5 s"):
            own.run({}, lambda: "built")
        own.relax()
        assert own.run({}, lambda: "built") == "built"


def test_a_worker_that_was_killed_while_idle_is_replaced(grammars, lower):
    lower("MAX_REMEMBERED", 0)
    grammars.compile(SamplingParams(regex="a"))
    for worker in trials.TRIALS._idle:
        worker._process.kill()
        worker._process.wait()
    assert writes(grammars.compile(SamplingParams(regex="b")), "b")


def test_the_widest_object_can_be_written(grammars):
    schema = {"type": "object", "properties": {f"field{number}": {"type": "boolean"} for number in range(1000)}}
    assert writes(grammars.compile(SamplingParams(json_schema=schema)), '{"field0": true, "field999": false, "x": 1}')


def large_model(name):
    """As pydantic describes a model of 40 fields."""
    kinds = [
        {"anyOf": [{"type": "string", "maxLength": 200}, {"type": "null"}], "default": None},
        {"type": "string", "format": "date-time"},
        {"type": "string", "pattern": r'^[^"\\]{1,40}$'},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 100},
        {"type": "array", "items": {"enum": ["red", "green", name]}},
    ]
    return {"type": "object", "properties": {f"{name}_{at}": kinds[at % len(kinds)] for at in range(40)}}


def test_a_large_model_and_as_many_tools_as_are_allowed_compile(grammars):
    models = {f"m{at}": large_model(f"m{at}") for at in range(30)}
    schema = {"$defs": models, "properties": {name: {"$ref": f"#/$defs/{name}"} for name in models}}
    assert writes(grammars.compile(SamplingParams(json_schema=schema)), '{"m7": {"m7_3": 1.5}}')
    tools = read_tools([{"name": f"f{at}", "parameters": large_model("p")} for at in range(128)], "required", None)
    grammar = grammars.compile(SamplingParams(grammar=call_grammar(FORMATS["hermes"], tools, None, {})))
    assert writes(grammar, FORMATS["hermes"].write([("f127", {"p_4": ["red"]})]))


@pytest.mark.parametrize(("costs", "fails"), [([0.05] * 40, True), ([0.009] * 40, False), ([0, 9.0, *[0] * 38], False)])
def test_masks_that_stay_slow_fail_their_own_text_only(monkeypatch, costs, fails):
    generator = Generator(*model_and_tokenizer(), batch_size=2)
    readings = itertools.chain.from_iterable((0, cost) for cost in costs)
    monkeypatch.setattr(constraint, "time", type("Clock", (), {"thread_time": lambda: next(readings, 0)}))
    each = [SamplingParams(regex="a{30}"), SamplingParams(max_new_tokens=30, min_new_tokens=30)]
    if fails:
        with pytest.raises(GenerationError, match=r"regex: its masks take more than 10 ms") as raised:
            generator.generate([PROMPT] * 2, each)
        assert [done and len(done.token_ids) for done in raised.value.completions] == [None, 30]
    else:
        assert generator.generate([PROMPT] * 2, each)[0].text == "a" * 30
