"""Served throughput over the offline engine's, and the server's first-token latency.

Both sides run the model in bfloat16 on the tuned CPU path, with the same batch size, buckets and length limit, and
both are warmed up. They get the same prompts, of mixed lengths, with mixed budgets that EOS does not cut short.

Offline, one `generate` call takes them all. Served, a real `optimum-gen serve` process on loopback gets them from as
many clients as the batch has slots, each sending its next request when its last is answered. That is done with whole
answers and with streams. The three take turns for several rounds, and each figure is from the side's best round.
First-token latency runs from sending a streamed request to its first event, over the requests of every round.
The clients share the machine with the server, so they are a few lines of asyncio.
"""

import asyncio
import contextlib
import json
import random
import statistics
import time
from typing import Any

from optimum_gen import Generator, SamplingParams

from ._process import HOST, KEY, our_command, running_server

SHAPES: dict[str, Any] = {"batch_size": 8, "bucket_size": 128, "max_length": 128}
REQUESTS = 40
PROMPT_TOKENS = (16, 48)
NEW_TOKENS = (32, 80)
ROUNDS = 3

Work = list[tuple[list[int], int]]  # prompts and their budgets


def measure(model: str) -> dict[str, float]:
    generator = Generator.from_pretrained(model, device="cpu", dtype="bfloat16", use_hpu_graphs=True, **SHAPES)
    generator.warm_up()
    work = _work(generator.processor.vocab_size)
    seconds: dict[str, list[float]] = {"offline": [], "served": [], "streamed": []}
    latencies: list[float] = []
    with running_server(our_command(model, **SHAPES)) as (port, _):
        for _ in range(ROUNDS):
            seconds["offline"].append(_time_offline(generator, work))
            seconds["served"].append(asyncio.run(_time_served(port, work, None)))
            seconds["streamed"].append(asyncio.run(_time_served(port, work, latencies)))
    rates = {side: sum(budget for _, budget in work) / min(times) for side, times in seconds.items()}
    return {
        **{f"{side} tokens/s": rate for side, rate in rates.items()},
        "served over offline": rates["served"] / rates["offline"],
        "streamed over offline": rates["streamed"] / rates["offline"],
        "first token, median ms": 1000 * statistics.median(latencies),
        "first token, 99th percentile ms": 1000 * statistics.quantiles(latencies, n=100, method="inclusive")[-1],
    }


def _work(vocab_size: int) -> Work:
    rng = random.Random(0)
    return [
        (rng.choices(range(vocab_size), k=rng.randint(*PROMPT_TOKENS)), rng.randint(*NEW_TOKENS))
        for _ in range(REQUESTS)
    ]


def _time_offline(generator: Generator, work: Work) -> float:
    params = [SamplingParams(max_new_tokens=budget, repetition_penalty=1.0, ignore_eos=True) for _, budget in work]
    started = time.perf_counter()
    generator.generate([prompt for prompt, _ in work], params)
    return time.perf_counter() - started


async def _time_served(port: int, work: Work, latencies: list[float] | None) -> float:
    """Streams if there is a list for the first-token latencies."""
    pending = iter(work)

    async def client() -> None:
        for prompt, budget in pending:
            await _request(port, prompt, budget, latencies)

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(SHAPES["batch_size"])))
    return time.perf_counter() - started


async def _request(port: int, prompt: list[int], budget: int, latencies: list[float] | None) -> None:
    streaming = {} if latencies is None else {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"prompt": prompt, "max_tokens": budget, "temperature": 0, "ignore_eos": True, **streaming})
    headers = f"Host: {HOST}\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\nContent-Length: {len(body)}"
    started = time.perf_counter()
    reader, writer = await asyncio.open_connection(HOST, port)
    with contextlib.closing(writer):
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        if latencies is not None:
            await reader.readuntil(b"data: ")
            latencies.append(time.perf_counter() - started)
        response = await reader.read()
    if f'"completion_tokens":{budget},'.encode() not in response:
        raise RuntimeError(f"A request was not answered in full: {response[-500:]!r}")
