"""Commands that start a Ray of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from replicas.faults import POISON
from replicas.jobs import FAULTY, await_end, family_of
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, GENERATE, MODEL, PATIENCE, Server, read_events, wait_until
from standin.child import STAND_IN, WITHOUT_STAND_IN, stand_in_environment

from optimum_gen.cli.main import main
from support.chats import TEMPLATES, tools
from support.checkpoints import save_tiny
from support.plain import Generator

ON_THE_CPU = stand_in_environment(**WITHOUT_STAND_IN)


@contextlib.contextmanager
def held(job, environment, *flags):
    """Yields the driver of a job that stands still. Afterwards nothing of its Ray may be left."""
    (job.folder / "hold").touch()
    (job.folder / "held").unlink(missing_ok=True)
    command = [sys.executable, *FAULTY, *job.command(*flags)]
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's path
        driver = subprocess.Popen(command, env=environment | {"TMPDIR": folder}, start_new_session=True)
        try:
            wait_until(lambda: (job.folder / "held").exists() or driver.poll() is not None, "the job to be held")
            processes = family_of(driver.pid)
            [private] = Path(folder).glob("*-ray-*")
            assert private.stat().st_mode & 0o777 == 0o700
            yield driver
            await_end(processes)
            assert not any("-ray-" in name for name in os.listdir(folder))
        finally:
            driver.kill()
            driver.wait()


def test_a_killed_driver_and_ctrl_c_leave_no_process_and_the_job_resumes_with_any_count(job, original, capfd):
    with held(job, ON_THE_CPU, "--device", "cpu", "--replicas", 2) as driver:
        wait_until(lambda: len(job.seen()) == 2 and job.output.stat().st_size and job.finished() >= 6, "results")
        first, second = (set(each["cores"]) for each in job.seen())
        assert not first & second and first | second == os.sched_getaffinity(0)
        before = job.finished()
        driver.kill()
    container = stand_in_environment(GAUDI_STANDIN_MODULES=6, PATH=f"{STAND_IN / 'bin'}:{os.environ['PATH']}")
    with held(job, container, "--replicas", 1, "--resume") as driver:
        wait_until(lambda: job.finished() >= before + 3, "more results")
        assert ("hpu", "6") in [(each["device"], each["cards"]) for each in job.seen()]
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(PATIENCE) == 130
    log = capfd.readouterr().err
    assert "Resuming" in log and "Interrupted." in log and "Traceback" not in log
    assert before + 3 <= job.finished() < 24
    assert main(job.command("--device", "cpu", "--resume")) == job.STATUS
    assert job.results() == original.results()


SAMPLED = {"model": MODEL, "temperature": 1, "max_tokens": 60, "stream": True}
STREAMS = [
    (COMPLETIONS, {"prompt": "Once", "ignore_eos": True, "presence_penalty": 1}),
    (COMPLETIONS, {"prompt": "Twice", "guided_regex": "[aé]{20}STOP[a-z]{20}", "stop": ["STOP"]}),
    (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "tools": tools(), "tool_choice": "required"}),
    (COMPLETIONS, {"prompt": "Never", "ignore_eos": True, "n": 2}),
]


def streamed(client):
    """For each stream and choice, its text, calls and finish reason."""

    def read(number):
        path, body = STREAMS[number]
        more = {"seed": number} | ({"max_tokens": 200, "parallel_tool_calls": False} if path == CHAT else {})
        *events, done = read_events(client.send(path, SAMPLED | body | more))
        assert done == "[DONE]"
        texts = {}
        for choice in (choice for event in events for choice in event["choices"]):
            calls = choice.get("delta", {}).get("tool_calls", ())
            written = "".join(text for call in calls for text in call["function"].values())
            piece = f"{choice.get('text', '')}{written}{choice['finish_reason'] or ''}"
            texts[choice["index"]] = texts.get(choice["index"], "") + piece
        return texts

    with ThreadPoolExecutor(len(STREAMS)) as pool:
        return list(pool.map(read, range(len(STREAMS))))


def labelled(server, name):
    with contextlib.closing(server.send("/metrics")) as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {next(iter(sample.labels.values())): sample.value for sample in samples}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("server"), num_hidden_layers=1, max_position_embeddings=1024)
    flags = ["--device", "cpu", "--replicas", 2, "--batch_size", 4, "--chat_template", TEMPLATES["hermes"]]
    with Server(folder, *flags, program=(*FAULTY, "serve"), environment=ON_THE_CPU) as running:
        yield running.ready()


@pytest.fixture(scope="module")
def wanted(server):
    generator = Generator.from_pretrained(server.folder, device="cpu", batch_size=4, chat_template=TEMPLATES["hermes"])
    with serving(generator) as client:
        texts = streamed(client)
    assert texts[1][0].endswith("stop") and texts[2][0].endswith("tool_calls")
    return texts


def await_replicas(server):
    wait_until(lambda: labelled(server, "optimum_gen_replica_ready") == {"0": 1, "1": 1}, "both replicas")


def test_a_request_goes_to_its_prefix(server):
    def cached(letter):
        body = {"model": MODEL, "prompt": letter * 100, "max_tokens": 1, "cache_salt": "ours"}
        usage = server.answer(COMPLETIONS, body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    # While one replica is busy, a new prefix goes to the other.
    with contextlib.closing(server.send(COMPLETIONS, SAMPLED | STREAMS[0][1] | {"max_tokens": 1000})) as busy:
        busy.getresponse().readline()
        assert cached("a") == 0
    assert [cached("b"), cached("a"), cached("b")] == [0, 99, 99]
    assert all(labelled(server, "optimum_gen_replica_requests_total").values())
    for name in ("request_queue_time_seconds_count", "request_prefill_time_seconds_sum", "generation_tokens_total"):
        assert labelled(server, f"vllm:{name}")[MODEL] > 0


def test_a_client_that_leaves_frees_its_replica(server):
    server.await_idle()
    (server.folder / "hold").touch()
    with contextlib.closing(server.send(COMPLETIONS, SAMPLED | STREAMS[3][1] | {"max_tokens": 1000, "n": 12})):
        wait_until(lambda: labelled(server, "vllm:num_requests_waiting")[MODEL] >= 4, "a queue")
    server.await_metrics(open_choices=0)
    (server.folder / "hold").unlink()
    server.await_idle()
    assert labelled(server, "vllm:num_requests_running") == labelled(server, "vllm:kv_cache_usage_perc") == {MODEL: 0}
    assert server.metrics()["generated_tokens_total"] < 4000


def test_a_table_of_all_probabilities_comes_from_a_replica(server):
    answer = server.answer(GENERATE, {"sentences": ["Hi"], "tokens_to_generate": 2, "all_probs": True, "greedy": True})
    assert [len(row) for row in answer["full_logprob"][0]] == [261] * 3


def test_streams_go_on_when_a_replica_is_killed_and_it_comes_back(server, wanted):
    (server.folder / "kill-0").touch()
    assert streamed(server) == wanted
    assert (server.folder / "resumed-0").exists()
    await_replicas(server)
    status, health = server.ask("/health")
    assert (status, health["status"]) == (200, "ready")
    assert sorted((each["deaths"], each["status"]) for each in health["replicas"]) == [(0, "ready"), (1, "ready")]


def test_a_request_that_kills_replicas_fails_alone(server, wanted):
    with ThreadPoolExecutor(1) as pool:
        poisoned = pool.submit(server.ask, COMPLETIONS, {"model": MODEL, "prompt": POISON})
        assert streamed(server) == wanted
    status, answer = poisoned.result()
    assert status == 500 and "replicas died while they ran this request" in answer["error"]["message"]
    assert streamed(server) == wanted


def test_ctrl_c_finishes_the_requests_and_leaves_no_process(server):
    processes = family_of(server.process.pid)
    connection = server.send(COMPLETIONS, SAMPLED | STREAMS[0][1] | {"max_tokens": 300})
    server.await_metrics(open_choices=1)
    server.process.send_signal(signal.SIGINT)
    assert read_events(connection)[-2]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log
    await_end(processes)
