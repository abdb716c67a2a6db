"""This product's server and llama-server under traffic, one after the other, each with 16 slots of 4,096 tokens.

Both have the same bfloat16 weights and get the same seeded token ids. Answers are greedy, streamed and of a fixed
length, which is checked. No workload shares a prefix with another. Neither server drafts tokens.

lone   One request on the idle server, 128 tokens in and 128 out, best of three.
chat   4 users take 5 turns each behind one system prompt of 1,024 tokens, with 32 in and 32 out a turn.
mixed  8 requests at once, one of 3,072 tokens and seven of 64, with 256 out each.
stall  A prompt of 3,072 tokens arrives while another answer streams. The figure is that stream's longest pause.

Ready is from the command's start until /health answers 200, with the model on disk and the kernels compiled.
Memory is the process's resident size after the workloads.

llama-server is built for this CPU. Its settings are chosen from its source, and `--flags` tries others:

--threads          Every core that this process may use. By default it counts those of the machine.
--flash-attn on    It reads prompts in tiles, and skips the masked positions of a short text beside a long one.
--no-kv-unified    A unified cache shares no prefix between requests, and loses the split of a lone text among threads.
--batch-size 512   It computes 512 tokens at a time anyway, and the default of 2,048 only lengthens a stream's pause.
--cache-ram 0      Each user's slot keeps that user's prefix, so copies of idle slots would only cost time and memory.

Its cache stays in float16, for which its attention has the fast paths. Prompt caching is on, as by default.
--cache-reuse is off: it moves cached text past a deletion, and these prompts only grow.
"""

import importlib.util
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from optimum_gen.devices.cpu.build import load_library

from ._process import our_command, running_server
from ._traffic import WORKLOADS, Client

OURS, PEER = "optimum_gen", "llama-server"
SLOTS, LENGTH = 16, 4096
READY, MEMORY = "ready to serve, s", "resident memory, GB"


def measure(
    model: str, server: str | None = None, flags: str = "", workloads: Sequence[str] = (*WORKLOADS,), scale: float = 1
) -> dict[str, float]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        ours = our_command(model, batch_size=SLOTS, max_length=LENGTH, prompt_lookup_num_tokens=0)
        commands = {OURS: ours} if server != PEER else {}
        if server != OURS and (peer := _peer_command(model, Path(folder) / "model.gguf")):
            commands[PEER] = peer
        load_library()
        for name, command in commands.items():
            results[name] = _serve([*command, *shlex.split(flags)], workloads, scale)
    figures: dict[str, float] = {}
    for label in next(iter(results.values()), {}):
        figures |= {f"{label}: {name}": each[label] for name, each in results.items()}
        if OURS in results and PEER in results:
            figures[f"{label}: over {PEER}"] = results[OURS][label] / results[PEER][label]
    return figures


def _serve(command: list[str], workloads: Sequence[str], scale: float) -> dict[str, float]:
    figures: dict[str, float] = {}
    started = time.perf_counter()
    with running_server(command) as (port, pid):
        ready = time.perf_counter() - started
        first = Client(port, "first request", scale=1)
        first.stream(first.prompt(16), 4)
        for name in dict.fromkeys(workloads):
            print(f"{name}, on process {pid}", file=sys.stderr)  # for a profiler to attach to
            figures |= WORKLOADS[name](Client(port, name, scale))
        return figures | {READY: ready, MEMORY: psutil.Process(pid).memory_info().rss / 1e9}


def _peer_command(model: str, weights: Path) -> list[str] | None:
    package = importlib.util.find_spec("llama_cpp")
    if not (package and package.origin and (program := Path(package.origin).parent / "lib" / PEER).exists()):
        print(f"{PEER} is left out: `make benchmark` builds it.", file=sys.stderr)
        return None
    from .runners.gguf_file import write_gguf

    write_gguf(model, weights)
    settings = f"--parallel {SLOTS} --ctx-size {SLOTS * LENGTH} --threads {len(os.sched_getaffinity(0))}"
    settings += " --flash-attn on --no-kv-unified --batch-size 512 --cache-ram 0 --no-ui --offline"
    return [str(program), "--model", str(weights), *settings.split()]
