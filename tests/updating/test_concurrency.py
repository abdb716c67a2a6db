"""An update or a sleep waits for unfinished requests, which end on the old weights."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.diagnostics.tiny import ascii_tokenizer
from support.updating import old_and_new

OLD, NEW = old_and_new("llama")
LONG = SamplingParams(max_new_tokens=30, ignore_eos=True, allowed_token_ids=range(97, 123))
PROMPT = "Once upon a time"
PATIENCE = 60  # seconds


def generator_of(model):
    return Generator(model, ascii_tokenizer(), device="cpu", page_size=4, batch_size=2)


@pytest.fixture(scope="module")
def texts():
    """What the old and the new weights write."""
    old, new = (generator_of(model).generate([PROMPT], LONG)[0].text for model in (OLD, NEW))
    assert old != new
    return old, new


def test_from_inside_one_s_own_stream(texts):
    generator, pieces = generator_of(OLD), []
    for piece in generator.stream(PROMPT, LONG):
        pieces.append(piece)
        if len(pieces) == 2:
            generator.update_weights(NEW.state_dict())
            [completion] = generator.generate([PROMPT], LONG)
    assert ("".join(pieces), completion.text) == texts
    assert completion.cached_tokens == 0


def test_a_stream_outlives_a_sleep(texts):
    generator = generator_of(OLD)
    stream = generator.stream(PROMPT, LONG)
    first = next(stream)
    generator.sleep()
    assert first + "".join(stream) == texts[0]


def test_a_refused_update_leaves_a_stream_open():
    generator = generator_of(OLD)
    stream = generator.stream(PROMPT, LONG)
    next(stream)
    with pytest.raises(InputError, match="no weight named"):
        generator.update_weights({"nothing": NEW.lm_head.weight})
    assert generator.session.stats().running == 1


def test_each_call_of_another_thread_meets_one_set_of_weights(texts):
    generator, has_started, is_over = generator_of(OLD), threading.Event(), threading.Event()

    def keep_busy():
        calls = []
        while not is_over.is_set():
            calls.append({each.text for each in generator.generate([PROMPT] * 3, LONG)})
            has_started.set()
        return calls

    with ThreadPoolExecutor(2) as threads:
        workers = [threads.submit(keep_busy) for _ in range(2)]
        try:
            assert has_started.wait(PATIENCE)
            for model, text in [(NEW, texts[1]), (OLD, texts[0])] * 2:
                generator.update_weights(model.state_dict())
                assert generator.generate([PROMPT], LONG)[0].text == text
        finally:
            is_over.set()
        calls = [call for worker in workers for call in worker.result(PATIENCE)]
    assert all(call in ({texts[0]}, {texts[1]}) for call in calls)


@pytest.mark.parametrize("blocks_the_loop", [False, True])
def test_asyncio_requests_end_first(texts, blocks_the_loop):
    generator = generator_of(OLD)

    async def main():
        stream = generator.aio.stream(PROMPT, LONG)
        pieces = [await anext(stream)]
        if blocks_the_loop:
            generator.update_weights(NEW.state_dict())
        else:
            await asyncio.to_thread(generator.update_weights, NEW.state_dict())
        [completion] = await generator.aio.generate([PROMPT], LONG)
        return "".join(pieces + [piece async for piece in stream]), completion.text

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == texts


def test_no_update_comes_between_the_prompts_of_one_asyncio_call(texts, monkeypatch):
    generator = generator_of(OLD)
    submit, updates = generator.session.submit, []

    def submit_and_let_an_update_try(*arguments, **keywords):
        request_id = submit(*arguments, **keywords)
        if not updates:
            updates.append(threading.Thread(target=generator.update_weights, args=[NEW.state_dict()]))
            updates[0].start()
            updates[0].join(0.3)
        return request_id

    monkeypatch.setattr(generator.session, "submit", submit_and_let_an_update_try)
    completions = asyncio.run(generator.aio.generate([PROMPT] * 2, LONG))
    updates[0].join(PATIENCE)
    assert [each.text for each in completions] == [texts[0]] * 2


def test_from_within_a_step_it_is_refused():
    generator = generator_of(OLD)
    [request] = generator.processor.requests([PROMPT], LONG)
    generator.session.submit(request, lambda output: generator.update_weights(NEW.state_dict()))
    with pytest.raises(InputError, match="from within a step"):
        generator.session.step()
