"""The workloads of the serving section. Each one draws its prompts from its own seed, before it starts any thread."""

import contextlib
import json
import math
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import pairwise

from ._process import HOST, KEY, PATIENCE

LONE = "one user, tokens/s"
CHAT = "chat, tokens/s"
FIRST_TOKEN = "chat, median first token, s"
MIXED = "long and short, tokens/s"
STALL = "longest pause, s"


class Client:
    """Every length that it is given is multiplied by `scale`."""

    def __init__(self, port: int, seed: str, scale: float) -> None:
        self.port, self.scale, self._rng = port, scale, random.Random(seed)

    def scaled(self, tokens: int) -> int:
        return math.ceil(tokens * self.scale)

    def prompt(self, tokens: int) -> list[int]:
        return [self._rng.randrange(100, 40_000) for _ in range(self.scaled(tokens))]

    def stream(
        self, prompt: list[int], new: int, begun: threading.Event | None = None, **fields: object
    ) -> list[float]:
        """The seconds from sending the request to each event that has text, and to the last event."""
        body = {"prompt": prompt, "max_tokens": self.scaled(new), "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | fields
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        lines, started = [], time.perf_counter()
        with contextlib.closing(HTTPConnection(HOST, self.port, timeout=PATIENCE)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            for line in connection.getresponse():
                lines.append((time.perf_counter() - started, line))
                if begun:
                    begun.set()
        events = [(at, json.loads(line[5:])) for at, line in lines if line.startswith(b"data: {")]
        usage = (events and events[-1][1].get("usage")) or {}
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), self.scaled(new)):
            raise RuntimeError(f"A request was not answered in full: {[line for _, line in lines[-4:]]}")
        return [at for at, event in events if any(choice["text"] for choice in event["choices"])] + [events[-1][0]]


def lone(client: Client) -> dict[str, float]:
    return {LONE: client.scaled(128) / min(client.stream(client.prompt(128), 128)[-1] for _ in range(3))}


def chat(client: Client) -> dict[str, float]:
    system, question = client.prompt(1024), client.scaled(32)
    # Random tokens stand for the earlier answers too, which may differ between servers.
    histories = [system + [token for _ in range(9) for token in client.prompt(32)] for _ in range(4)]

    def take_turns(history: list[int]) -> list[float]:
        return [client.stream(history[: len(system) + (2 * turn + 1) * question], 32)[0] for turn in range(5)]

    started = time.perf_counter()
    with ThreadPoolExecutor(len(histories)) as pool:
        waits = [wait for turns in pool.map(take_turns, histories) for wait in turns]
    rate = len(waits) * client.scaled(32) / (time.perf_counter() - started)
    return {CHAT: rate, FIRST_TOKEN: statistics.median(waits)}


def mixed(client: Client) -> dict[str, float]:
    prompts = [client.prompt(length) for length in [3072] + [64] * 7]
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda prompt: client.stream(prompt, 256), prompts))
    return {MIXED: len(prompts) * client.scaled(256) / (time.perf_counter() - started)}


def stall(client: Client) -> dict[str, float]:
    short, long, begun = client.prompt(16), client.prompt(3072), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(client.stream, short, 256, begun)
        streaming.add_done_callback(lambda _: begun.set())  # it may fail before it begins
        begun.wait()
        time.sleep(0.3 * client.scale)
        client.stream(long, 1)
    return {STALL: max(later - earlier for earlier, later in pairwise(streaming.result()))}


WORKLOADS = {workload.__name__: workload for workload in (lone, chat, mixed, stall)}
