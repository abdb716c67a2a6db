"""Start, a full queue, shutdown and faults: on one rank, on two, and on the Gaudi stand-in."""

import json
import signal
import time

import openai
import psutil
import pytest
from server.running import (
    CHAT,
    COMPLETIONS,
    CONTROLLED,
    GENERATE,
    MODEL,
    PATIENCE,
    Server,
    read_events,
    read_json,
    streamed_text,
)
from server.traffic import check_together, mixed_cases, params
from standin.child import stand_in_environment
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen.diagnostics.tiny import DIMENSIONS
from optimum_gen.server.lifecycle import HEARTBEAT_SECONDS
from support.checkpoints import ROOT, byte_tokenizer, save_tiny
from support.plain import Generator

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client says so of /v1/completions

SMALL = ("--device", "cpu", "--batch_size", 2, "--max_length", 64)
REQUEST = {"prompt": "Once upon", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
SPAWN = (ROOT / "scripts" / "gaudi_spawn.py", "--world_size", 2)


@pytest.fixture
def own_folder(tmp_path):
    save_tiny(tmp_path)
    return tmp_path


def check_sigterm_finishes_requests(server, alone):
    """One request streams, one waits for a whole answer, and one is still in the queue."""
    [expected] = alone.generate([REQUEST["prompt"]], params(8, ignore_eos=True))
    (server.folder / "hold").touch()
    stream, *whole = (server.send(COMPLETIONS, REQUEST | {"stream": streams}) for streams in (True, False, False))
    server.await_metrics(batch_occupancy=1, queue_length=1)
    server.process.send_signal(signal.SIGTERM)
    server.await_log("Received SIGTERM")
    assert server.ask("/health") == (503, {"status": "stopping"})
    assert server.ask(COMPLETIONS, REQUEST)[0] == 503
    (server.folder / "hold").unlink()
    assert streamed_text(read_events(stream)) == expected.text
    assert [read_json(each)[1]["choices"][0]["text"] for each in whole] == [expected.text] * 2


def test_from_warm_up_through_a_full_queue_to_sigterm(own_folder, alone):
    (own_folder / "hold").touch()
    with Server(own_folder, *SMALL, "--max_queue", 1, "--log_prompts", program=CONTROLLED) as server:
        assert server.ask("/health") == (503, {"status": "starting"})
        assert server.ask(COMPLETIONS, REQUEST)[0] == 503
        (own_folder / "hold").unlink()
        assert server.ready().ask("/health") == (200, {"status": "ready"})
        listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
        assert [tuple(each.laddr) for each in listening] == [("127.0.0.1", server.port)]

        (own_folder / "hold").touch()
        running = [server.send(COMPLETIONS, REQUEST | {"stream": streams}) for streams in (True, False)]
        server.await_metrics(batch_occupancy=1)
        queued = server.send(GENERATE, {"sentences": ["Waiting"], "tokens_to_generate": 8})
        server.await_metrics(queue_length=1)
        with server.client() as client, pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(model=MODEL, prompt="One too many")
        assert caught.value.response.headers["Retry-After"] == "1"

        queued.close()
        server.await_metrics(queue_length=0, batch_occupancy=1)
        running[0].close()
        server.await_metrics(batch_occupancy=0.5)
        running[1].close()
        server.await_metrics(batch_occupancy=0, open_requests=0, open_choices=0, abandoned_requests_total=3)

        check_sigterm_finishes_requests(server, alone)
        assert server.process.wait(PATIENCE) == 0
        assert "prompt: 'Once upon'" in server.log and "Traceback" not in server.log


def test_a_long_context_is_served_whole_and_a_failing_engine_fails_clients_and_process(own_folder):
    save_tiny(own_folder, max_position_embeddings=5000)
    (own_folder / "hold").touch()
    flags = ("--device", "cpu", "--batch_size", 2, "--skip_warm_up")
    with Server(own_folder, *flags, program=CONTROLLED) as server, server.ready().client() as client:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 5000"):
            client.completions.create(model=MODEL, prompt=[5] * 5001, echo=True, logprobs=0, max_tokens=0)
        stream = client.completions.create(model=MODEL, prompt="a", temperature=0, stream=True)
        waiting = [server.send(COMPLETIONS, REQUEST) for _ in range(2)]
        server.await_metrics(batch_occupancy=1, queue_length=1)
        (own_folder / "break").touch()
        with pytest.raises(openai.APIError, match="The engine has stopped"):
            list(stream)
        for status, answer in map(read_json, waiting):
            assert (status, answer["error"]["code"]) == (500, "engine_failed")
        assert server.process.wait(PATIENCE) == 1
        assert "the device fell over" in server.log


def test_a_model_without_a_family_is_served_and_a_second_ctrl_c_does_not_wait(tmp_path):
    tokenizer = byte_tokenizer()
    config = AutoConfig.for_model("olmo", **DIMENSIONS | {"vocab_size": len(tokenizer), "initializer_range": 0.3})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    alone = Generator.from_pretrained(tmp_path, device="cpu")
    with Server(tmp_path, "--device", "cpu") as server:
        check_together(server.ready(), mixed_cases(alone, 8, longest_prompt=20, most_tokens=6))
        answer = server.answer(GENERATE, {"sentences": ["ab"], "tokens_to_generate": 1, "all_probs": True})
        assert [len(row) for row in answer["full_logprob"][0]] == [len(tokenizer)] * 2

        waiting = server.send(COMPLETIONS, REQUEST | {"n": 128, "max_tokens": 240})
        server.await_metrics(batch_occupancy=1, batch_size=1)
        server.process.send_signal(signal.SIGINT)
        server.await_log("Received SIGINT")
        server.process.send_signal(signal.SIGINT)
        assert read_json(waiting)[0] == 500
        assert server.process.wait(PATIENCE) == 128 + signal.SIGINT


def rank_processes(server):
    """By rank. The launcher's processes for a rank are a keeper and, as its child, the server."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    own = [each for each in family if "optimum_gen.parallel.launch.rank" in each.cmdline()]
    parents = {each.ppid() for each in own}
    return {int(each.environ()["RANK"]): each for each in own if each.pid not in parents}


def check_forced_calls(server, alone):
    """Only rank 0 has the grammar. If another went on with a token of its own, the log-probabilities would show it."""
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "f"}], "tool_choice": {"name": "f"}}
    short = {"truncate_prompt_tokens": 2, "logit_bias": dict.fromkeys(alone.tokenizer.encode(" \n\t"), -20)}
    for temperature in (0, 1):
        answer = server.answer(
            CHAT, chat | short | {"temperature": temperature, "logprobs": True, "return_token_ids": True}
        )
        [choice] = answer["choices"]
        assert [call["function"] for call in choice["message"]["tool_calls"]] == [{"name": "f", "arguments": "{}"}]
        [score] = alone.score([(answer["prompt_token_ids"], choice["token_ids"])])
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(
            score.token_logprobs, abs=1e-4
        )


def test_two_ranks_answer_as_one_idle_quietly_and_finish_on_sigterm(own_folder, alone):
    with Server(own_folder, *SMALL, program=(*SPAWN, "--use_deepspeed", *CONTROLLED)) as server:
        cases = mixed_cases(alone, 12, longest_prompt=30, most_tokens=12)
        check_together(server.ready(), cases)
        check_forced_calls(server, alone)
        body = {"sentences": ["ab"], "tokens_to_generate": 2, "compute_logprob": True, "all_probs": True}
        answer = server.answer(GENERATE, body)  # unseeded, so the ranks must have agreed on a seed
        [tokens], [table] = answer["token_ids"], answer["full_logprob"]
        expected = pytest.approx(alone.score([(tokens[:1], tokens[1:])])[0].token_logprobs, abs=1e-4)
        assert answer["logprob"][0] == expected
        assert [row[token] for row, token in zip(table, tokens[1:], strict=True)] == expected

        (own_folder / "hold").touch()
        abandoned = server.send(COMPLETIONS, REQUEST)
        server.await_metrics(batch_occupancy=0.5)
        (own_folder / "refuse").touch()
        for stream in (False, True):  # the first prompt is accepted, and must be taken back on both ranks
            status, answer = server.ask(COMPLETIONS, {"prompt": [[5], [5, 6, 7]], "stream": stream})
            assert (status, answer["error"]["message"]) == (400, "It could never fit.")
        (own_folder / "refuse").unlink()
        server.await_metrics(batch_occupancy=0.5, open_choices=1)
        abandoned.close()
        server.await_idle()
        (own_folder / "hold").unlink()

        ranks = rank_processes(server).values()
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(2 * HEARTBEAT_SECONDS)
        used = [sum(rank.cpu_times()[:2]) - start for rank, start in zip(ranks, before, strict=True)]
        assert len(used) == 2 and max(used) < 0.25 * HEARTBEAT_SECONDS  # CPU time, which a slow machine only lowers
        check_together(server, cases[:4])

        check_sigterm_finishes_requests(server, alone)
        assert server.process.wait(PATIENCE) == 128 + signal.SIGTERM
        assert "Traceback" not in server.log


def test_a_config_with_tensor_parallel_size_serves_like_one_process(own_folder, alone):
    config = own_folder / "server.yaml"
    config.write_text(
        "tensor-parallel-size: 2\nparallel_strategy: tp\ndevice: cpu\nmax-model-len: 64\nlog_format: json"
    )
    with Server(own_folder, "--config", config, key="a-secret") as server:
        check_together(server.ready(), mixed_cases(alone, 3, longest_prompt=10, most_tokens=4))
        processes = psutil.Process(server.process.pid).children(recursive=True)
        waiting = server.send(COMPLETIONS, {"prompt": "a", "n": 16, "max_tokens": 40, "ignore_eos": True})
        server.await_metrics(batch_occupancy=1)
        server.process.send_signal(signal.SIGTERM)
        status, answer = read_json(waiting)
        assert (status, answer["usage"]["completion_tokens"]) == (200, 640)
        assert server.process.wait(PATIENCE) == 0
        assert not [process for process in processes if process.is_running() and process.status() != "zombie"]
        records = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
        assert "x 2 ranks" in server.log and "a-secret" not in server.log
        assert (records[-1]["generated_tokens"], records[-1]["outcome"]) == (640, "ok")


@pytest.mark.parametrize("launch", [{"program": (*SPAWN, "serve")}, {}], ids=["spawn", "tensor_parallel_size"])
def test_when_a_rank_dies_clients_are_told_and_the_launch_fails(own_folder, launch):
    with Server(own_folder, *SMALL, "--parallel_strategy", "tp", "--skip_warm_up", "-tp", 2, **launch) as server:
        waiting = server.ready().send(COMPLETIONS, REQUEST | {"n": 128, "max_tokens": 50})
        server.await_metrics(batch_occupancy=1)
        rank_processes(server)[1].kill()
        status, answer = read_json(waiting)
        assert (status, answer["error"]["code"]) == (500, "engine_failed")
        assert server.process.wait(PATIENCE) == 128 + signal.SIGKILL
        assert "rank 1 was killed" in server.log


def test_on_the_stand_in_graphs_are_the_default_and_traffic_adds_none(own_folder, alone):
    environment = stand_in_environment(GAUDI_STANDIN_TRACE="graphs,compilations")
    shapes = ("--batch_size", 2, "--max_length", 48, "--bucket_size", 16, "--prefill_chunk", 16, "--warm_up_scoring")
    with Server(own_folder, *shapes, environment=environment) as server:
        graphs = server.ready().metrics()["graphs_compiled_total"]
        check_together(server, mixed_cases(alone, 20, longest_prompt=30, most_tokens=14))
        prompts = ["a" * length for length in (1, 2, 9, 9, 17, 18, 33, 47, 48)]
        server.answer(COMPLETIONS, {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 0})
        server.answer(COMPLETIONS, {"prompt": prompts[:-1], "ignore_eos": True})
        warm_up, _, traffic = server.log.partition("Ready")
        assert server.metrics()["graphs_compiled_total"] == warm_up.count("[stand-in] graphs") == graphs > 0
        assert "[stand-in] compilations" in warm_up and "[stand-in]" not in traffic
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0


def test_on_the_stand_in_the_batch_is_what_the_pool_holds_and_its_graphs_are_warm(own_folder, alone):
    shapes = ("--max-model-len", 32, "--block-size", 16, "--max-num-batched-tokens", 16, "--cache_tokens", 512)
    with Server(own_folder, *shapes, "--warm_up_scoring", environment=stand_in_environment()) as server:
        graphs = server.ready().metrics()["graphs_compiled_total"]
        settled = (
            "dtype float32, path .*(graphs|hpu_backend), batch size 16, context 32 tokens, KV cache pool 512 tokens"
        )
        server.await_log(f"Ready: tiny on hpu .*{settled}")
        check_together(server, mixed_cases(alone, 6, longest_prompt=16, most_tokens=8))
        server.answer(
            COMPLETIONS, {"prompt": [[token] for token in range(5, 25)], "max_tokens": 24, "ignore_eos": True}
        )
        assert server.metrics()["graphs_compiled_total"] == graphs > 0
