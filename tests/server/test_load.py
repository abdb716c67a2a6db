"""Many clients at once, some of them careless."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from server.running import CHAT, COMPLETIONS, GENERATE, Server, read_events
from server.traffic import check_together, mixed_cases, params

MALFORMED = [
    (COMPLETIONS, b'{"prompt": '),
    (COMPLETIONS, {"prompt": [9999]}),
    (COMPLETIONS, {"prompt": "a" * 1000}),
    (CHAT, {"messages": "hello"}),
    (GENERATE, {"sentences": ["fine", 3]}),
]
ROUNDS, ROUND_SIZE = 4, 500
ALLOWED_GROWTH = 3 << 20  # bytes after the first round, or 2 KiB a request


@pytest.fixture(scope="module")
def server(folder):
    pool = ("--page_size", 8, "--cache_tokens", 16 * 256 // 4)  # a quarter of what 16 whole texts take
    with Server(folder, "--device", "cpu", "--batch_size", 16, *pool) as server:
        yield server.ready()


def test_64_clients_each_get_what_they_would_alone(server, alone):
    check_together(server, mixed_cases(alone, 64, longest_prompt=180, most_tokens=60))


def test_sequences_that_outgrow_the_pool_are_preempted_and_end_the_same(server, alone):
    prompts, before = [[token, 5] for token in range(40, 56)], server.metrics()["preemptions_total"]
    answer = server.answer(COMPLETIONS, {"prompt": prompts, "max_tokens": 90, "ignore_eos": True, "temperature": 0})
    expected = alone.generate(prompts, params(90, ignore_eos=True))
    assert [choice["text"] for choice in answer["choices"]] == [each.text for each in expected]
    assert server.metrics()["preemptions_total"] > before


def test_a_prefix_is_read_once_for_each_salt_and_reported(server):
    def cached(prompt, **fields):
        usage = server.answer(COMPLETIONS, {"prompt": prompt, "max_tokens": 1, **fields})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    system, before = list(range(100, 150)), server.metrics()["cached_prompt_tokens_total"]
    assert cached([*system, 5], cache_salt="ours", n=3) == 0
    assert server.metrics()["cached_prompt_tokens_total"] - before == 2 * 50
    assert cached([[*system, 6], [*system[:20], 7, 8]], cache_salt="ours") == 50 + 20
    assert cached([*system, 6], cache_salt="theirs") == 0
    status, answer = server.ask(COMPLETIONS, {"prompt": "a", "cache_salt": "s" * 2000})
    assert (status, answer["error"]["param"]) == (400, "cache_salt")


def abandon(server, number):
    """Leaves during the upload, while waiting for a whole answer, or in the middle of a stream."""
    if number % 3 == 0:
        connection = server.send(COMPLETIONS, b'{"prompt"', headers={"Content-Length": "100"})
    else:
        body = {"prompt": "a", "max_tokens": 250, "ignore_eos": True, "n": 2, "stream": number % 3 == 2}
        connection = server.send(COMPLETIONS, body)
        if body["stream"]:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
    connection.close()


def test_2000_requests_with_bad_and_abandoned_ones_lose_nothing_and_leak_nothing(server, alone):
    cases = mixed_cases(alone, 61, longest_prompt=16, most_tokens=4)

    def act(number):
        if number % 10 == 3:
            assert server.ask(*MALFORMED[number // 10 % len(MALFORMED)])[0] == 400
        elif number % 10 == 7:
            abandon(server, number)
        else:
            case = cases[number % len(cases)]
            assert case.run(server) == case.expected

    before, memory = server.metrics(), []
    with ThreadPoolExecutor(32) as clients:
        for start in range(0, ROUNDS * ROUND_SIZE, ROUND_SIZE):
            list(clients.map(act, range(start, start + ROUND_SIZE)))
            server.await_idle()
            memory.append(server.metrics()["process_resident_memory_bytes"])
    print("Resident MiB after each round:", [round(size / 2**20, 1) for size in memory])
    assert server.metrics()["abandoned_requests_total"] > before["abandoned_requests_total"]
    assert (server.metrics()["cache_pages"], server.metrics()["cache_pages_held"]) == (128, 0)
    assert memory[-1] - memory[0] < ALLOWED_GROWTH
    assert "Traceback" not in server.log


def test_a_client_that_does_not_read_stalls_nobody(server, alone):
    # About 9 MB of events, which is more than the sockets' buffers hold.
    wordy = {"n": 32, "max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "stream": True}
    unread = server.send(CHAT, {"messages": [{"role": "user", "content": "a"}], **wordy}, receive_buffer=4096)
    server.await_metrics(open_requests=1)
    check_together(server, mixed_cases(alone, 4, longest_prompt=16, most_tokens=8))
    server.await_metrics(open_requests=1, open_choices=0, batch_occupancy=0)

    *events, last = read_events(unread)
    assert last == "[DONE]"
    scored = [choice["logprobs"] for event in events for choice in event["choices"] if choice["logprobs"]]
    assert sum(len(each["content"]) for each in scored) == 32 * 200
