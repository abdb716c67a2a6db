"""`Request` and `Output`, and the two loops that carry them."""

import asyncio
import pickle
import sys
import threading

import pytest

from optimum_gen import SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.errors import DroppedError
from support.checkpoints import byte_tokenizer
from support.plain import Generator

LONG = SamplingParams(max_new_tokens=30, ignore_eos=True)


@pytest.fixture
def generator():
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    return Generator(model, tokenizer, batch_size=2, page_size=4, cache_tokens=80)


def test_a_request_pickles_without_its_grammar(generator):
    request = generator.processor.request("Hi", SamplingParams(regex="[ab]+", max_new_tokens=3, cache_salt="s"))
    copy = pickle.loads(pickle.dumps(request))
    assert request.task.grammar is not None and copy.task.grammar is None
    assert (copy.prompt, copy.params.regex, copy.cache_salt) == (request.prompt, "[ab]+", "s")


def test_one_request_can_run_twice_and_draws_a_new_seed_each_time(generator):
    request = generator.processor.request("Hi", LONG.updated(do_sample=True, top_k=0))
    first, second = generator.complete([request, request])
    assert first.token_ids != second.token_ids and request.params.seed is None


def test_the_last_output_names_its_end_string(generator):
    request = generator.processor.request("Hi", SamplingParams(regex="abcde", end_strings=["zz", "cd"]))
    [(_, [last])] = generator.as_finished([("key", [request])])
    assert (last.finish_reason, last.stop_string, last.whole().text) == ("end_string", "cd", "ab")


def test_a_refusal_is_an_output_and_the_others_run(generator):
    huge, fine = generator.processor.requests(["Hi"] * 2, [LONG.updated(num_beams=9), LONG])
    [(_, [refused, answered])] = generator.as_finished([("both", [huge, fine])])
    assert refused.is_refusal and "the pool holds 80" in str(refused.error)
    assert len(answered.result[0].token_ids) == 30


def test_a_failed_step_raises_for_its_caller_and_reports_the_other_requests_as_dropped(generator):
    stream = generator.stream("Hi", LONG)
    next(stream)
    hook = generator.engine.decoder.layers[0].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generator.generate(["other"], LONG)
    hook.remove()
    with pytest.raises(DroppedError) as raised:
        list(stream)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert generator.session.stats()[:2] == (0, 0) and not generator.engine._states


def test_a_sink_may_cancel_in_the_middle_of_a_step(generator):
    session, outputs = generator.session, []
    first, second = generator.processor.requests(["a", "b"], LONG)
    ids = [session.submit(first, lambda _: session.cancel(*ids)), session.submit(second, outputs.append)]
    session.step()
    assert len(outputs) == 1 and session.stats()[:2] == (0, 0) and session.stats().pages_held == 0


def test_a_loop_serves_other_threads_and_finishes_its_requests_before_it_stops(generator):
    expected = generator.generate(["a"], LONG)
    loop, kept, cancelled = EngineLoop(generator.session), [], []
    first, second = generator.processor.requests(["a", "b"], LONG)
    loop.cancel(*loop.submit([second], lambda _, output: cancelled.append(output)))
    (thread := threading.Thread(target=loop.run, daemon=True)).start()
    loop.submit([first], lambda _, output: kept.append(output))
    loop.stop()
    thread.join(60)
    assert not thread.is_alive() and kept[-1].result == expected and cancelled == []


def test_asyncio_callers_cost_in_proportion_to_their_number(generator):
    def python_calls(callers):
        async def gather():
            params = SamplingParams(max_new_tokens=2, ignore_eos=True)
            await asyncio.gather(*(generator.aio.generate([[5]], params) for _ in range(callers)))

        def count(frame, event, _):
            calls[0] += event == "call" and "optimum_gen" in frame.f_code.co_filename

        calls = [0]
        generator.aio._thread.submit(sys.setprofile, count).result()
        asyncio.run(gather())
        generator.aio._thread.submit(sys.setprofile, None).result()
        return calls[0] / callers

    assert python_calls(400) < 1.2 * python_calls(40)
