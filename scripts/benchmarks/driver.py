"""How much one driver can feed, with real Ray and replicas that only sleep.

A job has prompts of about 128 tokens and answers of 64 to 192. The driver checks and routes them and writes the file.
The prompts were tokenized before, as they are while no weights are loaded.
First each of 64 replicas makes 1,024 tokens a second, and then they do not sleep at all. Rates are those of the middle
80% of a job. The replicas share the machine with the driver, so its limit is also worked out from its CPU time.

A server streams 32 answers from 4 replicas, a token every 20 ms each. Its limit is from its CPU time.
"""

import contextlib
import functools
import json
import operator
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from optimum_gen.generator import Generator
from optimum_gen.jobs.job import Outline, Planner
from optimum_gen.jobs.output import OutputFile
from optimum_gen.jobs.records import read_records
from optimum_gen.options import Options
from optimum_gen.params import SamplingParams
from optimum_gen.replicas.settings import ReplicaOptions
from optimum_gen.startup.local import open_run
from optimum_gen.startup.replicated import open_replicated
from optimum_gen.startup.state import Startup

from . import _sleepers
from ._process import running_server
from ._traffic import Client

REPLICAS, ROWS = 64, 8
STEP_SECONDS, STEP_TOKENS = 0.125, 16
PROMPTS = 4000
STREAMS, STREAM_TOKENS = 32, 150
WORDS = ["river", "stone", "window", "garden", "letter", "morning", "bridge", "market"]


def measure(model: str, replicas: int = REPLICAS, prompts: int = PROMPTS) -> dict[str, float]:
    _sleepers.take_the_models_place()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # replicas import this folder too
    options = Options(device="cpu", use_hpu_graphs=False, batch_size=ROWS)
    start = functools.partial(open_run, model=model)
    startup = open_replicated(ReplicaOptions(replicas=replicas), start, options, model, None, is_live=False)
    with closing(startup):
        generator = Generator.from_startup(startup)
        paced, _, _ = _job(startup, generator, STEP_SECONDS, prompts)
        _, flat_out, cpu_seconds = _job(startup, generator, 0, prompts)
    return {
        f"share of the rate of {replicas} sleeping replicas": paced / (replicas * ROWS * STEP_TOKENS / STEP_SECONDS),
        "job, replicas that do not sleep, requests/s": flat_out,
        "job, driver's CPU time for a request, ms": 1000 * cpu_seconds,
        "job, limit on a core of its own, requests/s": 1 / cpu_seconds,
        "server, limit on a core of its own, streamed tokens/s": _streams(model),
    }


def _job(startup: Startup, generator: Generator, step_seconds: float, count: int) -> tuple[float, float, float]:
    """Tokens and requests a second, and the driver's CPU seconds for a request."""
    rng, processor = random.Random(step_seconds), startup.processor
    assert startup.deployment is not None
    startup.deployment.fleet.stage(operator.methodcaller("pace", step_seconds, STEP_TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "prompts.jsonl").open("w") as file:
            for _ in range(count):
                prompt, budget = " ".join(rng.choices(WORDS, k=130)), STEP_TOKENS * rng.randint(4, 12)
                print(json.dumps({"prompt": prompt, "max_new_tokens": budget}), file=file)
        records = list(read_records(str(path)))
        planner = Planner(
            processor,
            SamplingParams(),
            lambda text, label: (processor.encode(text, label), False),
            0,
            Outline(ROWS),
            "",
        )
        with contextlib.closing(OutputFile(path.with_name("results.jsonl"), records, {}, resume=False)) as output:
            planned, marks, tokens = list(planner.plan(records, output)), [], 0
            started_at = time.process_time()
            for started, outputs in generator.as_finished(
                (each, each.requests) for each in map(planner.start, planned)
            ):
                output.add(started.position, result := started.finish(outputs))
                tokens += result["completion_tokens"]
                marks.append((time.perf_counter(), tokens))
            cpu_seconds = time.process_time() - started_at
    first, last = count // 10, count - count // 10
    seconds, made = map(operator.sub, marks[last], marks[first])
    return made / seconds, (last - first) / seconds, cpu_seconds / count


def _streams(model: str) -> float:
    command = [sys.executable, "-m", _sleepers.__name__, "serve", model, "--device=cpu", "--skip_warm_up"]
    with running_server([*command, f"--replicas={STREAMS // ROWS}", f"--batch_size={ROWS}"]) as (port, pid):
        client, server = Client(port, "streams", scale=1), psutil.Process(pid)
        prompts, before = [client.prompt(128) for _ in range(STREAMS)], sum(server.cpu_times()[:2])
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(lambda prompt: client.stream(prompt, STREAM_TOKENS), prompts))
        return STREAMS * STREAM_TOKENS / (sum(server.cpu_times()[:2]) - before)
