"""Two replicas beside one, each with one core.

job   96 prompts of 24 tokens with 48 out, in batches of 8. The figure is the job's own throughput line, the better of
      two in turns. With two replicas the driver and Ray share their cores; with one they have the other core.
chat  The serving section's workload, with 4 slots a replica so that it overloads one. The figure is the prompt tokens
      that were found in a cache.
"""

import contextlib
import io
import random
import re
import tempfile
from http.client import HTTPConnection
from pathlib import Path

from optimum_gen.cli.main import main
from optimum_gen.devices.cpu.build import load_library

from ._process import HOST, KEY, PATIENCE, our_command, running_server
from ._traffic import Client, chat

PROMPTS, PROMPT_WORDS, NEW_TOKENS, BATCH_SIZE = 96, 24, 48, 8
WORDS = ["river", "stone", "window", "garden", "letter", "morning", "bridge", "market"]


def measure(model: str, scale: float = 1) -> dict[str, float]:
    load_library()
    rounds = [[_job(model, count, scale) for count in (1, 2)] for _ in range(2)]
    one, two = map(max, zip(*rounds, strict=True))
    (hits_of_one, _), (hits_of_two, busier) = (_chat(model, count, scale) for count in (1, 2))
    return {
        "job, tokens/s: 1 replica": one,
        "job, tokens/s: 2 replicas": two,
        "job: 2 replicas over 1": two / one,
        "chat, cached prompt tokens: 1 replica": hits_of_one,
        "chat, cached prompt tokens: 2 replicas": hits_of_two,
        "chat: 2 replicas over 1": hits_of_two / hits_of_one,
        "chat: the busier replica's share of requests": busier,
    }


def _job(model: str, replicas: int, scale: float) -> float:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as report:
        prompts = Path(folder) / "prompts.txt"
        prompts.write_text("".join(" ".join(rng.choices(WORDS, k=PROMPT_WORDS)) + "\n" for _ in range(PROMPTS)))
        flags = ["--device=cpu", "--bf16", "--use_hpu_graphs", "--ignore_eos", f"--batch_size={BATCH_SIZE}"]
        flags += [
            f"--max_new_tokens={max(int(NEW_TOKENS * scale), 1)}",
            f"--replicas={replicas}",
            "--cores_per_replica=1",
        ]
        main(["generate", model, f"--prompt_file={prompts}", f"--output_file={folder}/results.jsonl", *flags])
    if not (found := re.search(r"= (\S+) tokens/second", report.getvalue())):
        raise RuntimeError("The job failed.")
    return float(found[1])


def _chat(model: str, replicas: int, scale: float) -> tuple[float, float]:
    command = our_command(model, batch_size=4, max_length=2048, replicas=replicas, cores_per_replica=1)
    with running_server([*command, "--skip_warm_up", "--report_cached_tokens"]) as (port, _):
        chat(Client(port, "chat", scale))
        with contextlib.closing(HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {KEY}"})
            metrics = connection.getresponse().read().decode()
    [hits] = re.findall(r"(?m)^optimum_gen_cached_prompt_tokens_total (\S+)", metrics)
    requests = list(map(float, re.findall(r"(?m)^optimum_gen_replica_requests\S+ (\S+)", metrics)))
    return float(hits), max(requests) / sum(requests)
