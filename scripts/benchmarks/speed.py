"""Tokens per second on the CPU, beside llama.cpp, OpenVINO GenAI and ONNX Runtime GenAI, at 16, 8 and 4 bits.

batch 1, batch 8   End to end: new tokens over the whole time, with 128 in and 128 out, or 8 rows of 128 and 64.
decode             The steps of batch 1, whose time is that of the whole less that of its prompt alone.
prompt 128, 2048   Prompt tokens over the time to the first new token.

Prompts are random token ids, fresh for each call, so no runner finds one in a cache. Answers are greedy and of a fixed
length, which is checked. We do not speculate. The runner `defaults` is this product with no option given, but random
prompts lead to answers that repeat themselves, which flatters speculation. Each runner has a process of its own and all
cores. They take turns, until a workload has had three rounds or ten seconds, and each one's best time counts. The
modules in `runners` give their settings. Each rounds the same bfloat16 weights by its own method.

The limit of decoding is the memory's bandwidth, measured between the turns, over the bytes of our packed weights and
KV cache. That of a prompt is the peak rate of products: int8 ones for integer weights, and otherwise, as for
attention, bfloat16 ones where the processor has them and float32 ones where it does not.

The 3B model has random weights, and is too slow and too large for all that. Its rows have 32 tokens in and 16 out. In
16 bits the runners do not fit in memory together, so they are loaded one after another, for one round. Its exports
take 41 GB of disk, and 15 GB more while they are made.
"""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ._costs import least_prompt_seconds
from ._limits import Limits
from ._models import MEDIUM, RANDOM_3B, SMALL, checkpoint
from ._programs import OURS, PROGRAMS, Program, Worker
from ._timing import random_prompts

MODELS = {"135M": SMALL, "360M": MEDIUM, "3B": RANDOM_3B}
SIZES = ("bf16", "int8", "int4")
PEERS = ("llama.cpp", "OpenVINO", "ONNX-Runtime")
DECODE, LIMIT, OVER_BEST = "decode", "share of the limit", "over the best peer"
MAX_ROUNDS, ROUND_SECONDS = 3, 10
PROMPT_WARM_UPS = 2  # we record a prompt's graph at its second run
REST_SECONDS = 0.05  # for the last runner's threads to stop spinning
CACHE_ITEM_BYTES = 2


@dataclass(frozen=True)
class Workload:
    rows: int
    prompt: int
    new: int = 1

    @property
    def tokens(self) -> int:
        """Those that count: the new ones, or the prompt's if it is only read."""
        return self.rows * (self.new if self.new > 1 else self.prompt)


WORKLOADS = {
    "batch1": Workload(1, 128, 128),
    "prompt128": Workload(1, 128),
    "prompt2048": Workload(1, 2048),
    "batch8": Workload(8, 128, 64),
}
LARGE_WORKLOADS = WORKLOADS | {"batch1": Workload(1, 32, 16), "batch8": Workload(8, 32, 16)}


def measure(
    model: str,
    models: Sequence[str] = (),
    weights: Sequence[str] = SIZES,
    runners: Sequence[str] = (OURS, *PEERS),
    only: Sequence[str] = (*WORKLOADS,),
    rounds: int = MAX_ROUNDS,
    baseline: Path | None = None,
    export_only: bool = False,
) -> dict[str, float]:
    programs = {name: _program(name) for name in runners}
    if baseline is not None:
        programs["baseline"] = replace(PROGRAMS[OURS], checkout=baseline)
    chosen = [MODELS.get(name, name) for name in models or [model]]
    able = {each: _export(each, weights, programs) for each in chosen}
    if export_only:
        return {}

    limits = Limits()
    peaks = limits.peaks()
    figures = {f"peak, {kind}: G operations/s": peak / 1e9 for kind, peak in peaks.items()}
    for each, size in itertools.product(chosen, weights):
        is_large = each == RANDOM_3B
        workloads = {name: work for name, work in (LARGE_WORKLOADS if is_large else WORKLOADS).items() if name in only}
        runs_alone = is_large and size == "bf16"
        contest = Contest(each, size, workloads, 1 if runs_alone else rounds, limits, peaks)
        present = able[each][size]
        started = time.monotonic()
        for group in [{name: program} for name, program in present.items()] if runs_alone else [present]:
            contest.run(group)
        latest = contest.figures()
        figures |= latest
        print(f"{table(latest)}\nThat took {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)
    return figures


def _program(name: str) -> Program:
    """`name` may have other settings behind it, as in OpenVINO={"KV_CACHE_PRECISION":"u8"}."""
    name, _, settings = name.partition("=")
    if name not in PROGRAMS:
        raise SystemExit(f"No runner is called {name}. There are: {' '.join(PROGRAMS)}")
    return replace(PROGRAMS[name], settings=PROGRAMS[name].settings | json.loads(settings or "{}"))


def _export(model: str, sizes: Sequence[str], programs: dict[str, Program]) -> dict[str, dict[str, Program]]:
    """Exports what is missing. Returns the programs that can run each size."""
    able: dict[str, dict[str, Program]] = {size: {} for size in sizes}
    for name, program in programs.items():
        for size in sizes:
            if obstacle := program.obstacle(model, size):
                print(f"{name} is left out of {model} in {size}: {obstacle}.", file=sys.stderr)
            else:
                program.exported(model, size)
                able[size][name] = program
        program.drop_intermediate(model)
    return able


class Contest:
    """The runners' times for one model at one weight size."""

    def __init__(
        self,
        model: str,
        size: str,
        workloads: dict[str, Workload],
        rounds: int,
        limits: Limits,
        peaks: dict[str, float],
    ) -> None:
        self._model, self._size, self._workloads, self._rounds = model, size, workloads, rounds
        self._limits, self._peaks = limits, peaks
        self._seeds = itertools.count()
        self._best: dict[Workload, dict[str, float]] = {}  # seconds, by runner
        self._bandwidth = self._weight_bytes = 0.0

    def run(self, programs: dict[str, Program]) -> None:
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(each.running(self._model, self._size)) for name, each in programs.items()
            }
            for rows in dict.fromkeys(work.rows for work in self._workloads.values()):
                batch = [work for work in self._workloads.values() if work.rows == rows]
                self._prepare(workers.values(), rows, max(work.prompt + work.new for work in batch))
                if OURS in workers:
                    self._weight_bytes, _ = workers[OURS].call("weight_bytes")
                for work in batch:
                    self._take_turns(workers, work)

    def _prepare(self, workers: Iterable[Worker], rows: int, length: int) -> None:
        """All load at once. A short answer then has each touch its weights and build its decode step."""
        for worker in workers:
            worker.send("prepare", rows, length)
        for worker in workers:
            worker.receive()
        for worker in workers:
            self._time(worker, Workload(rows, 8, 3))

    def _take_turns(self, workers: dict[str, Worker], work: Workload) -> None:
        times_decode = work.rows == 1 and work.new > 1
        prompt_alone = replace(work, new=1)
        if times_decode:
            # The prompt's time is taken off the whole, so neither may hold a cost that only early calls have.
            for worker, _ in itertools.product(workers.values(), range(PROMPT_WARM_UPS)):
                self._time(worker, prompt_alone)
        deadline = time.monotonic() + ROUND_SECONDS
        for _ in range(self._rounds):
            if times_decode and OURS in workers:
                self._bandwidth = max(self._bandwidth, self._limits.bandwidth())
            for name, worker in workers.items():
                for part in [prompt_alone, work] if times_decode else [work]:
                    best = self._best.setdefault(part, {})
                    best[name] = min(self._time(worker, part), best.get(name, float("inf")))
            if time.monotonic() > deadline:
                break

    def _time(self, worker: Worker, work: Workload) -> float:
        time.sleep(REST_SECONDS)
        answers, seconds = worker.call("generate", random_prompts(work.rows, work.prompt, next(self._seeds)), work.new)
        if list(map(len, answers)) != [work.new] * work.rows:
            raise RuntimeError(f"The answers to {work} have {list(map(len, answers))} tokens.")
        return seconds

    def figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, work in self._workloads.items():
            rates = {runner: work.tokens / seconds for runner, seconds in self._best.get(work, {}).items()}
            figures |= self._row(name, rates, self._prompt_limit(work.prompt) if work.new == 1 else None)
            if work.rows == 1 and work.new > 1:
                figures |= self._decode_row(work)
        return figures

    def _prompt_limit(self, tokens: int) -> float:
        return tokens / least_prompt_seconds(checkpoint(self._model), tokens, self._peaks, self._size != "bf16")

    def _decode_row(self, work: Workload) -> dict[str, float]:
        prompt = self._best.get(replace(work, new=1), {})
        rates = {runner: (work.new - 1) / (self._best[work][runner] - seconds) for runner, seconds in prompt.items()}
        config = json.loads((checkpoint(self._model) / "config.json").read_text())
        key_width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
        position_bytes = 2 * config["num_hidden_layers"] * key_width * CACHE_ITEM_BYTES
        step_bytes = self._weight_bytes + position_bytes * (work.prompt + work.new / 2)
        figures = self._row(DECODE, rates, self._bandwidth / step_bytes)
        if OURS in rates:
            figures[f"{self._label(DECODE)}: bandwidth, GB/s"] = self._bandwidth / 1e9
            figures[f"{self._label(DECODE)}: read a step, MB"] = step_bytes / 1e6
        return figures

    def _row(self, workload: str, rates: dict[str, float], limit: float | None) -> dict[str, float]:
        row = {f"{runner}, tokens/s": rate for runner, rate in rates.items()}
        peers = [rate for runner, rate in rates.items() if runner.startswith(PEERS)]
        if OURS in rates and peers:
            row[OVER_BEST] = rates[OURS] / max(peers)
        if OURS in rates and limit:
            row[LIMIT] = rates[OURS] / limit
        return {f"{self._label(workload)}: {name}": value for name, value in row.items()}

    def _label(self, workload: str) -> str:
        short_names = {model: name for name, model in MODELS.items()}
        return f"{short_names.get(self._model, Path(self._model).name)}, {self._size}, {workload}"


def table(figures: dict[str, float]) -> str:
    """In Markdown. Behind each other runner's rate is ours over it."""
    rows: dict[str, dict[str, float]] = {}
    for key, value in figures.items():
        label, _, name = key.partition(": ")
        rows.setdefault(label, {})[name] = value
    peaks = [f"{label}: {row['G operations/s']:.0f} G operations/s" for label, row in rows.items() if "peak" in label]
    rows = {label: row for label, row in rows.items() if "peak" not in label}
    rates = list(dict.fromkeys(name for row in rows.values() for name in row if name.endswith(", tokens/s")))
    lines = [["Tokens/s", *(name.removesuffix(", tokens/s") for name in rates), OVER_BEST, LIMIT]]
    lines.append(["---"] * len(lines[0]))
    for label, row in rows.items():
        over_best = f"{row[OVER_BEST]:.2f}x" if OVER_BEST in row else ""
        share = f"{row[LIMIT]:.0%}" if LIMIT in row else ""
        if "bandwidth, GB/s" in row:
            share += f" of {row['bandwidth, GB/s']:.1f} GB/s, at {row['read a step, MB']:.0f} MB a step"
        lines.append([label, *(_rate_cell(row, name) for name in rates), over_best, share])
    return "\n".join([*peaks, "", *(f"| {' | '.join(line)} |" for line in lines)])


def _rate_cell(row: dict[str, float], name: str) -> str:
    if name not in row:
        return ""
    ours = f"{OURS}, tokens/s"
    rate = f"{row[name]:,.0f}" if row[name] >= 100 else f"{row[name]:.3g}"
    return f"{rate} ({row[ours] / row[name]:.2f}x)" if ours in row and name != ours else rate
