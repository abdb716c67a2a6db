"""What one request, or one API key, can take from the others."""

import contextlib
import random
import threading
import time
from unittest import mock

import pytest
from server.chatting import TEMPLATE
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, GENERATE, PATIENCE, Client, read_json, wait_until

from optimum_gen.model import registry
from optimum_gen.sampling import trials
from optimum_gen.server import parser_pool
from optimum_gen.server.admission import Admission
from optimum_gen.server.errors import ApiError
from optimum_gen.server.fair_threads import FairThreads
from support.checkpoints import save_tiny
from support.plain import Generator

KEYS = {"ours": "o" * 16, "theirs": "t" * 16}
LISTED = ",".join(f"{name}={key}" for name, key in KEYS.items())
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
RESPONSES = "/v1/responses"


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_tiny(folder, num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def paged(chat_folder):
    return Generator.from_pretrained(chat_folder, device="cpu", batch_size=4, page_size=4)


@pytest.fixture(scope="module")
def teams(paged):
    with serving(paged, api_keys=LISTED, metrics_key="scraper", report_cached_tokens=True) as server:
        yield [Client(server.port, key) for key in (*KEYS.values(), "scraper")]


@pytest.mark.parametrize(("engine", "most_finished"), [("pages", 0), ("slots", 1), ("no family", 1)])
@pytest.mark.parametrize("large", [{"prompt": ["a"] * 128}, {"prompt": "a", "n": 128}], ids=["prompts", "n"])
def test_behind_128_prompts_a_chat_waits_for_at_most_one(chat_folder, large, engine, most_finished, monkeypatch):
    if engine == "no family":
        monkeypatch.setattr(registry, "model_types", list)
    options = {"batch_size": 4, "page_size": 4} if engine == "pages" else {"batch_size": 1}
    generator = Generator.from_pretrained(chat_folder, device="cpu", **options)
    step, steps = generator.engine.step, []

    def held_step():
        """The large request gets three steps, and then stands still until the chat has come."""
        stats = generator.engine.stats()
        if len(steps) == 3 and stats.waiting + stats.running == 128:
            time.sleep(0.01)
            return []
        steps.append(step())
        return steps[-1]

    generator.engine.step = held_step
    body = large | {"max_tokens": 12, "ignore_eos": True}
    with serving(generator, room=1024) as server, contextlib.closing(server.send(COMPLETIONS, body)):
        wait_until(lambda: len(steps) == 3, "the large request to run")
        server.answer(CHAT, HELLO)
    outputs = [output for own in steps for output in own]
    chat_at = next(index for index, output in enumerate(outputs) if output.id == 128)
    assert outputs[chat_at].token_ids
    assert sum(output.is_last for output in outputs[:chat_at]) == most_finished


def tickets_of(generator, client, path, body, **headers):
    headers = {"Authorization": f"Bearer {client.key}"} | headers
    with mock.patch.object(generator.engine, "submit", wraps=generator.engine.submit) as submit:
        status, answer = client.ask(path, body, headers=headers)
    assert status == 200, answer
    return [call.args[1].ticket for call in submit.call_args_list]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["ab", "cd"], "max_tokens": 1, "echo": True, "logprobs": 0}),
        (CHAT, HELLO | {"n": 2}),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 1}),
        ("/v1/messages", HELLO),
        (GENERATE, {"sentences": ["a", "b"], "tokens_to_generate": 1}),
    ],
)
def test_every_protocol_passes_on_its_key_and_its_priority(paged, teams, path, body):
    ours, theirs, _ = teams
    [first] = set(tickets_of(paged, ours, path, body | {"priority": -3}))
    [second] = set(tickets_of(paged, theirs, path, body | {"priority": -3}, **{"X-Vllm-Priority": "7"}))
    assert first[:2] == ("ours", 0 if path == GENERATE else -3) and second[:2] == ("theirs", 7)
    assert first.call != second.call


@pytest.mark.parametrize("priority", ["high", 1.5, True, 2**63, pytest.param("9" * 5000, id="long")])
def test_a_bad_priority_is_named(teams, priority):
    ours = teams[0]
    status, answer = ours.ask(CHAT, HELLO | {"priority": priority})
    assert (status, answer["error"]["param"]) == (400, "priority")
    headers = {"Authorization": f"Bearer {ours.key}", "X-Vllm-Priority": str(priority)}
    status, answer = ours.ask(CHAT, HELLO, headers=headers)
    assert (status, answer["error"]["param"]) == (400, "X-Vllm-Priority")


def test_each_key_opens_only_its_own_routes(teams):
    def status(client, path):
        with contextlib.closing(client.send(path)) as connection:
            return connection.getresponse().status

    strangers = [Client(teams[0].port, key) for key in (None, "ours", KEYS["ours"][:-1], LISTED)]
    assert [status(client, "/v1/models") for client in (*teams, *strangers)] == [200, 200] + [401] * 5
    assert [status(client, "/metrics") for client in (*teams, *strangers)] == [401, 401, 200] + [401] * 4


@pytest.mark.parametrize("salt", [None, "the same"])
def test_no_prefix_is_shared_between_keys(teams, salt):
    ours, theirs, _ = teams
    body = {"prompt": "A secret text", "max_tokens": 1, "cache_salt": salt}
    usages = [client.answer(COMPLETIONS, body)["usage"] for client in (ours, theirs, ours)]
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached == [0, 0, usages[0]["prompt_tokens"] - 1]


def test_a_key_neither_finds_nor_pushes_out_anothers_responses(chat_folder, monkeypatch):
    monkeypatch.setattr(parser_pool, "MAX_STORED_BYTES", 4000)
    body = {"input": "Hello", "max_output_tokens": 1}
    with serving(Generator.from_pretrained(chat_folder, device="cpu"), api_keys=LISTED) as server:
        ours, theirs = (Client(server.port, key) for key in KEYS.values())
        kept = ours.answer(RESPONSES, body)
        by_id = body | {"previous_response_id": kept["id"]}
        by_item = body | {"input": [{"type": "item_reference", "id": kept["output"][0]["id"]}]}
        assert all(theirs.ask(RESPONSES, each)[0] in (400, 404) for each in (by_id, by_item))
        oldest, *_ = (theirs.answer(RESPONSES, body) for _ in range(8))
        assert theirs.ask(RESPONSES, body | {"previous_response_id": oldest["id"]})[0] in (400, 404)
        assert [ours.ask(RESPONSES, each | {"store": False})[0] for each in (by_id, by_item)] == [200, 200]


def test_a_key_that_fills_the_queue_leaves_the_others_their_share(chat_folder):
    with serving(Generator.from_pretrained(chat_folder, device="cpu"), room=4, api_keys=LISTED) as server:
        ours, theirs = (Client(server.port, key) for key in KEYS.values())
        unfinished = {"Authorization": f"Bearer {theirs.key}", "Content-Length": 2}
        uploads = [theirs.send(COMPLETIONS, b"{", headers=unfinished) for _ in range(3)]
        ours.await_metrics(open_requests=3)
        assert (theirs.ask(CHAT, HELLO)[0], ours.ask(CHAT, HELLO)[0]) == (429, 200)
        for upload in uploads:
            upload.sock.sendall(b"}")
            read_json(upload)


def open_admission(*sizes):
    admission = Admission(*sizes)
    admission.open()
    return admission


def test_one_huge_request_keeps_out_large_ones_but_no_chat():
    admission = open_admission(1032, 1 << 20)
    with admission.admit("") as huge, contextlib.ExitStack() as chats:
        admission.resize(huge, 2048)
        with pytest.raises(ApiError, match="queue is full"), admission.admit("") as large:
            admission.resize(large, 2)
        for _ in range(257):
            admission.resize(chats.enter_context(admission.admit("")), 1, body_size=100)
        with pytest.raises(ApiError, match="queue is full"):
            chats.enter_context(admission.admit(""))


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_others_hold_a_key_gets_its_share_and_the_total_is_bounded(seed):
    chance, held, megabyte = random.Random(seed), [], 1 << 20
    admission = open_admission(60, 60 * megabyte, 3)
    for _ in range(300):
        if held and chance.random() < 0.3:
            held.pop(chance.randrange(len(held)))[0].close()
        with contextlib.suppress(ApiError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(admission.admit(chance.choice("ab")))
            admission.resize(claim, chance.choice([1, 1, 1, 40]), chance.randrange(4 * megabyte))
            held.append((stack.pop_all(), claim))
        with contextlib.ExitStack() as quiet:
            for _ in range(10):
                admission.resize(quiet.enter_context(admission.admit("quiet")), 1, megabyte)
        assert len(held) <= 50 and sum(claim.body_size for _, claim in held) <= 51 * megabyte


def test_keys_take_turns_at_a_thread():
    gate, done = threading.Event(), []
    with contextlib.closing(FairThreads(1, "test")) as threads:
        jobs = [threads.submit("busy", lambda: gate.wait(PATIENCE))]
        jobs += [threads.executor_for(key).submit(done.append, key) for key in ["busy"] * 5 + ["quiet"]]
        failing, cancelled = threads.submit("busy", lambda: 1 / 0), threads.submit("busy", done.clear)
        last = threads.submit("busy", lambda: None)
        assert cancelled.cancel()
        gate.set()
        last.result(PATIENCE)
    assert done == ["quiet"] + ["busy"] * 5 and isinstance(failing.exception(), ZeroDivisionError)


def test_keys_take_turns_at_compiling_grammars():
    lane, done, threads = trials.Lane(1), [], []

    def compile_for(key):
        trials.TENANT.set(key)
        with lane.turn():
            done.append(key)

    with lane.turn():
        for key in ("", "", "quiet"):
            threads.append(threading.Thread(target=compile_for, args=[key]))
            threads[-1].start()
            wait_until(lambda: len(lane._turns.waiting) == len(threads), "the grammar to wait")
    for thread in threads:
        thread.join()
    assert done == ["quiet", "", ""]
