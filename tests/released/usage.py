"""What users do. The release did each of these once, for data/, and the tests do them again, in a new folder."""

import contextlib
import dataclasses
import io
import json
import re
import shutil
from pathlib import Path

from released.compare import DATA

from optimum_gen import Generator, SamplingParams
from optimum_gen.cli.main import main

MODEL = DATA / "model"
MODEL_IN_JOURNAL = "MODEL_FOLDER"  # a journal holds the model's absolute path, which differs from machine to machine
PROMPTS = ["the quick brown fox", "jumps"]
JOB = ["generate", str(MODEL), "--device", "cpu", "--batch_size", "2", "--ignore_eos"]
JOB += ["--prompt_file", str(DATA / "prompts.jsonl"), "--output_file", "job.jsonl"]
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 3, "temperature": 0}
TEXT = {"prompt": PROMPTS[1], "max_tokens": 3, "temperature": 0}
NEMO = {"sentences": PROMPTS[1:], "tokens_to_generate": 3, "greedy": True, "compute_logprob": True}
REQUESTS = {
    "GET /health": None,
    "GET /v1/models": None,
    "GET /v1/models/tiny": None,
    "PUT /generate": NEMO,
    "POST /v1/completions": TEXT | {"logprobs": 1},
    "POST /v1/chat/completions": CHAT | {"logprobs": True, "top_logprobs": 1},
    "POST /v1/completions refused": TEXT | {"max_tokens": -1},
}


def timed_run():
    """Writes results.json, and returns the labels that the run printed."""
    flags = "--device cpu --max_new_tokens 4 --batch_size 2 --warmup 1 --n_iterations 1 --output_dir ."
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["generate", str(MODEL), *flags.split(), "--show_graphs_count", "--prompt", *PROMPTS]) == 0
    return dict.fromkeys(re.findall(r"^(\w[\w ().]*?)(?: +=|:)", printed.getvalue(), re.MULTILINE), True)


def self_check():
    assert main(["check", "--device", "cpu", "--families", "llama", "--json", "check.json"]) == 0


def measure():
    generator = Generator.from_pretrained(MODEL, device="cpu", quant_config="maxabs_measure")
    generator.generate(PROMPTS, SamplingParams(max_new_tokens=3))
    generator.save_measurements()


def quantized_logits():
    generator = Generator.from_pretrained(MODEL, device="cpu", quant_config="maxabs_quant")
    return generator.model([[5, 6, 7]]).logits[0, -1].tolist()


def python_answers():
    generator = Generator.from_pretrained(MODEL, device="cpu", batch_size=2)
    kinds = {
        "greedy": {"logprobs": True, "top_logprobs": 2},
        "seeded": {"do_sample": True, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2},
        "beams": {"num_beams": 2, "num_return_sequences": 2},
    }
    results = {
        kind: generator.generate(PROMPTS, SamplingParams(max_new_tokens=5, **settings))
        for kind, settings in kinds.items()
    }
    results["scores"] = generator.score([("the quick", " brown")], 1)
    answers = {kind: list(map(dataclasses.asdict, each)) for kind, each in results.items()}
    answers["stream"] = "".join(generator.stream(PROMPTS[0], SamplingParams(max_new_tokens=5)))
    return json.loads(json.dumps(answers))


def server_answers():
    from server.running import Server, read_events

    with Server(Path(shutil.copytree(MODEL, "served")).resolve(), "--device", "cpu", "--skip_warm_up") as server:
        server.ready()
        answers = {}
        for name, body in REQUESTS.items():
            method, path, *_ = name.split()
            answers[name] = list(server.ask(path, body, method=method))
        for path, body in (("/v1/completions", TEXT), ("/v1/chat/completions", CHAT)):
            events = read_events(server.send(path, body | {"stream": True, "stream_options": {"include_usage": True}}))
            answers[f"POST {path} streamed"] = {"usage": events[-2], "last": events[-1]}
        with contextlib.closing(server.send("/health", method="HEAD")) as connection:
            answers["HEAD /health"] = connection.getresponse().status
        with contextlib.closing(server.send("/metrics")) as connection:
            metrics = connection.getresponse().read().decode()
        answers["GET /metrics"] = dict(re.findall(r"# TYPE (optimum_gen_\S+) (\w+)", metrics))
    return answers
