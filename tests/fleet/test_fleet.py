"""The driver and real replicas, whose mail one thread passes, so that each death comes at a chosen token."""

import dataclasses
import operator
import pickle
import random
import threading

import pytest

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.engine.session import Session
from optimum_gen.fair_queue import Ticket
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.model import registry
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.replicas import fleet as fleet_module
from optimum_gen.replicas import model_copy, state
from optimum_gen.replicas.fleet import Events, Fleet
from optimum_gen.replicas.messages import LastWords
from optimum_gen.replicas.replica import Replica
from optimum_gen.replicas.state import Event
from optimum_gen.startup.build import build
from optimum_gen.startup.local import open_run
from support.checker import tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator

TOKENIZER = byte_tokenizer()
OPTIONS = Options(device="cpu", use_hpu_graphs=False, batch_size=3, page_size=16, cache_tokens=512)
SAMPLED = SamplingParams(max_new_tokens=14, do_sample=True, top_k=0, seed=3)
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["Köln", "Zürich"]}}, "required": ["a"]}
SETTINGS = [
    {"logprobs": True, "top_logprobs": 2, "ignore_eos": True},
    {"json_schema": SCHEMA, "max_new_tokens": 20},
    {"regex": "[aé]{9}STOP[a-z]{9}", "end_strings": ["STOP"], "max_new_tokens": 30},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "no_repeat_ngram_size": 1, "min_new_tokens": 9},
]


class Link:
    def __init__(self, index, events, start, is_live):
        self.index, self.events, self.start, self.is_live, self.replica = index, events, start, is_live, None

    def begin(self, epoch):
        self.replica, self.copy, self.epoch = Replica(None, self.index, self.is_live), None, epoch
        self.events.put(Event(self.index, epoch, "begun", 1))

    def post(self, epoch, orders, mark):
        if self.replica:
            self.replica._orders.put(pickle.dumps(orders))
            self.events.put(Event(self.index, epoch, "posted", mark))

    def collect(self, epoch):
        pass

    def close(self):
        self.replica = None

    def die(self):
        self.events.put(Event(self.index, self.epoch, "died", "Killed."))
        self.replica = None

    def turn(self):
        if (replica := self.replica) and (replica._ids or replica._compiling or replica._orders.qsize()):
            try:
                replica._copy = self.copy = self.copy or model_copy.ModelCopy(self.start(), build)
                replica._obey_waiting()
                if replica._loop is not None:
                    replica._loop._obey_orders()
                    replica._loop._step()
            except (InputError, GenerationError) as error:
                self.events.put(Event(self.index, self.epoch, "news", [LastWords(error)]))
                return self.die()
            news, replica._news = replica._news, []
            self.events.put(Event(self.index, self.epoch, "news", pickle.loads(pickle.dumps(news))))


class Driver:
    def __init__(self, model, count=2, is_live=True, options=OPTIONS):
        self.model, self.options, events = model, options, Events()
        self.links = [Link(index, events, lambda: self.start(), is_live) for index in range(count)]
        self.fleet = fleet = Fleet(self.links, events, is_live)
        pump = fleet._pump
        fleet._pump = lambda wait: ([link.turn() for link in self.links], pump(wait))
        fleet.share_prefixes(OPTIONS.page_size)
        fleet.stage(operator.methodcaller("load"))
        self.processor = InputProcessor(self.start().source, None)
        self.session = Session(fleet, Group())

    def start(self):
        return open_run(self.options, self.model, TOKENIZER)

    def finish(self, *requests):
        """Each request's last output."""
        last = {index: output for outputs in self.session.run(requests) for index, output in outputs}
        return [last[index] for index in range(len(requests))]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(fleet_module, "WAIT_SECONDS", 0)
    monkeypatch.setattr(model_copy, "spare_what_is_loaded", lambda: None)


def small(model_type="llama", variant=None):
    depth = {} if model_type == "qwen3_next" else {"num_hidden_layers": 1}
    return tiny_model(model_type, variant, vocab_size=len(TOKENIZER), **depth)


@pytest.mark.parametrize("kind", ["llama", "longrope", "recurrent", "drafts", "no family"])
def test_streams_go_on_exactly_after_a_death(kind, monkeypatch):
    model = {"longrope": lambda: small("phi3", "longrope"), "recurrent": lambda: small("qwen3_next")}.get(kind, small)()
    options = dataclasses.replace(OPTIONS, assistant_model=model if kind == "drafts" else None)
    if kind == "no family":
        monkeypatch.setattr(registry, "model_types", list)
    each = [SAMPLED.updated(seed=seed, **own) for seed, own in enumerate(SETTINGS)]
    prompts = ["A text." * (1 + number % 2) for number in range(len(each))]
    wanted = Generator(model, TOKENIZER, device="cpu").generate(prompts, each)
    driver, rng = Driver(model, options=options), random.Random(kind)
    for prompt, params, whole in zip(prompts, each, wanted, strict=True):
        request, outputs = driver.processor.request(prompt, params, streams=True), []
        dies_at = rng.randrange(len(whole.token_ids) // 2, len(whole.token_ids) - 2)
        for news in driver.session.run([request]):
            outputs += [output for _, output in news]
            if dies_at and sum(len(output.token_ids) for output in outputs) >= dies_at:
                next(link for link in driver.links if link.replica._ids).die()
                dies_at = None
        [made], pieces = outputs[-1].result, [output.text for output in outputs]
        assert [token for output in outputs for token in output.token_ids] == made.token_ids
        assert dies_at is None and (made.token_ids, made.finish_reason) == (whole.token_ids, whole.finish_reason)
        assert "".join(pieces) == made.text == whole.text
        assert made.logprobs == (whole.logprobs and pytest.approx(whole.logprobs, abs=1e-4))
        assert [*map(list, made.top_logprobs or ())] == [*map(list, whole.top_logprobs or ())]
    assert sum(replica.epoch for replica in driver.fleet.replicas) == len(each)


@pytest.mark.parametrize("is_live", [False, True])
def test_beams_and_scores_come_back_whole(is_live):
    model, beams = small(), SamplingParams(max_new_tokens=5, num_beams=2, num_return_sequences=2)
    alone, driver = Generator(model, TOKENIZER, device="cpu"), Driver(model, is_live=is_live)
    pairs = [("Sky", " blue"), ("Sky", " is red")]
    search, [(scoring, _)] = driver.processor.request("Hi", beams), driver.processor.score_requests(pairs, 2)
    last = {}
    for step, outputs in enumerate(driver.session.run([search, scoring])):
        last.update(outputs)
        if step == 2:
            driver.links[0].die()
    assert driver.fleet.replicas[0].epoch == 1 and last[0].result == alone.generate(["Hi"], beams)
    for made, wanted in zip(last[1].result, alone.score(pairs, 2), strict=True):
        assert made.token_logprobs == pytest.approx(wanted.token_logprobs, abs=1e-4)
        assert (made.is_greedy, *map(list, made.top_logprobs)) == (wanted.is_greedy, *map(list, wanted.top_logprobs))
    assert driver.session.prompt_logits([5, 6]).allclose(alone.session.prompt_logits([5, 6]), atol=1e-4)


def test_a_jobs_texts_come_whole():
    model, params = small(), SAMPLED.updated(**SETTINGS[0], num_return_sequences=2)
    wanted, driver = Generator(model, TOKENIZER, device="cpu").generate(["Hi"], params), Driver(model, is_live=False)
    outputs = dict(pair for news in driver.session.run(driver.processor.requests(["Hi"], params)) for pair in news)
    for index, whole in enumerate(wanted):
        output = outputs[index]
        assert (output.text, output.token_ids, output.finish_reason) == (whole.text, whole.token_ids, "length")
        assert output.logprobs == pytest.approx(whole.logprobs, abs=1e-4) and len(output.top_logprobs) == 14
        assert output.result[0].text == whole.text


def test_requests_find_their_prefixes_from_the_first_on():
    driver = Driver(small())

    def cached(*letters):
        requests = [driver.processor.request(letter * 40, SamplingParams(max_new_tokens=1)) for letter in letters]
        return [output.cached_tokens for output in driver.finish(*requests)]

    assert [cached("a", "b"), cached("b"), cached("a"), cached("b", "a")] == [[0, 0], [39], [39], [39, 39]]
    assert [replica.requests for replica in driver.fleet.replicas] == [3, 3]


def test_a_cancellation_frees_the_replica_and_a_refusal_fails_alone():
    driver = Driver(small())
    long, fine = (driver.processor.request("Hi", SAMPLED.updated(ignore_eos=True)) for _ in range(2))
    huge = driver.processor.request("Hi", SamplingParams(max_new_tokens=100, num_beams=50))
    outputs = []
    long_id = driver.session.submit(long, outputs.append)
    while not outputs:
        driver.session.step()
    assert driver.session.stats()[:3] == (0, 1, 6)
    driver.session.cancel(long_id)
    refused, answered = driver.finish(huge, fine)
    assert refused.is_refusal and len(answered.result[0].token_ids) == 14 > len(outputs)
    assert driver.session.stats()[:2] == (0, 0) and not any(link.replica._ids for link in driver.links)


def test_totals_do_not_fall_when_a_replica_dies():
    driver = Driver(small())
    [output] = driver.finish(driver.processor.request("Hi", SAMPLED.updated(ignore_eos=True)))
    before = driver.session.stats()
    for replica in driver.fleet.replicas:
        replica.restart(RuntimeError("It was killed."))
    assert driver.session.stats().only_totals() == before.only_totals() and before.decode_steps > 0
    assert output.running_seconds > 0


def test_a_replica_goes_on_while_it_compiles_a_grammar(monkeypatch):
    driver, released, real = Driver(small(), count=1), threading.Event(), model_copy.ModelCopy.with_grammar
    monkeypatch.setattr(model_copy.ModelCopy, "with_grammar", lambda *given: released.wait(60) and real(*given))
    each = [SAMPLED.updated(regex="ab"), SAMPLED]
    ended = []
    for outputs in driver.session.run([driver.processor.request("A text.", params) for params in each]):
        ended += [index for index, output in outputs if output.is_last and output.unwrap()]
        if ended:
            released.set()
    assert ended == [1, 0]


def test_replicas_that_die_together_count_once_against_a_request():
    driver = Driver(small())
    outputs = []
    driver.session.submit(driver.processor.request("Hi", SAMPLED, streams=True), outputs.append)
    while not outputs:
        driver.session.step()
    driver.links[1].replica = None  # dead, but Ray has yet to say so
    driver.links[0].die()
    driver.session.step()
    driver.links[1].die()
    while not outputs[-1].is_last:
        driver.session.step()
    assert outputs[-1].error is None


def test_a_replica_that_cannot_start_again_is_given_up_and_the_last_ends_the_run():
    driver = Driver(small())
    driver.fleet.open()

    def refuse():
        raise InputError("The card is gone.")

    driver.start = refuse
    driver.links[0].die()
    [output] = driver.finish(driver.processor.request("Hi", SAMPLED.updated(ignore_eos=True)))
    assert len(output.result[0].token_ids) == 14 and [replica.state for replica in driver.fleet.replicas] == [
        "gone",
        "ready",
    ]
    driver.links[1].die()
    with pytest.raises(GenerationError, match=r"2 of 2 replicas cannot run.*The card is gone"):
        list(driver.session.run([driver.processor.request("Hi", SAMPLED)]))


def test_waiting_for_a_place_is_said_and_has_an_end(monkeypatch, caplog):
    monkeypatch.setattr(Link, "begin", lambda *_: None)
    monkeypatch.setattr(state, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(state, "PLACE_SECONDS", 0)
    with pytest.raises(GenerationError, match="Ray found no place"):
        Fleet([Link(0, None, None, True)], Events(), True).wait_for_places()
    assert "for Ray to place it" in caplog.text


def test_a_short_request_passes_a_large_call_on_full_replicas():
    driver, finished = Driver(small()), []
    long = driver.processor.request("A text.", SAMPLED.updated(ignore_eos=True))
    short = dataclasses.replace(
        driver.processor.request("Hi", SAMPLED.updated(max_new_tokens=1)), ticket=Ticket(call=-1)
    )
    for step, outputs in enumerate(driver.session.run([long] * 8)):
        finished.extend("long" for _, output in outputs if output.is_last)
        if step == 4:
            driver.session.submit(short, lambda output: finished.append("short"))
    assert finished == ["short"] + ["long"] * 8


def test_routing_finds_no_common_prefix_between_keys():
    driver = Driver(small())
    request = driver.processor.request("A long text. " * 5, SAMPLED)
    for number, key in enumerate(["ours", "ours", "theirs"]):
        driver.fleet.submit(number, dataclasses.replace(request, ticket=Ticket(key)))
    first, second, third = (set(flight.item.blocks) for flight in driver.fleet._flights.values())
    assert first and first == second and not first & third


def test_replicas_refuse_to_sleep_and_go_on_answering():
    driver = Driver(small())
    request = driver.processor.request("A text.", SAMPLED)
    [before] = driver.finish(request)
    with pytest.raises(InputError, match="Replicas cannot sleep"):
        driver.session.sleep()
    assert not driver.session.is_asleep
    driver.session.wake()
    [after] = driver.finish(request)
    assert after.unwrap()[0].token_ids == before.unwrap()[0].token_ids
