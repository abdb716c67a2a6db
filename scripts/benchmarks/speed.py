"""Tokens per second on the CPU, end to end: random prompts of 128 tokens, 128 greedy new tokens, bfloat16 weights.

This product and llama.cpp take turns, best of ROUNDS. llama.cpp gets flash attention where a trial finds it faster.
transformers runs in each of its settings, and its best one runs again.
The ceiling is a batch-1 decode step that only reads the weights once, 16 bits each, at the speed of torch's `sum`.
Kernels that keep them in 12 bits can pass it.
A baseline is another checkout of this project, which takes its turns too.
"""

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig

from ._checkouts import ROOT, generating
from ._timing import Run, best_seconds, random_prompts, seconds

PROMPT, LONG_PROMPT, NEW, ROUNDS = 128, 2048, 128, 4
OURS, PEER, BASELINE = "optimum_gen", "llama.cpp", "baseline"


def measure(
    model: str, baseline: Path | None = None, no_peers: bool = False, no_transformers: bool = False
) -> dict[str, float]:
    plain = {
        name: AutoModelForCausalLM.from_pretrained(model).to(getattr(torch, name)) for name in ("bfloat16", "float32")
    }
    same_bytes = torch.ones(plain["float32"].num_parameters() // 2)
    has_peer = not no_peers and importlib.util.find_spec("llama_cpp") is not None
    if not has_peer and not no_peers:
        print("llama.cpp is left out: `make benchmark` builds it.", file=sys.stderr)
    figures: dict[str, float] = {}
    for rows, length in ((1, PROMPT), (8, PROMPT), (1, LONG_PROMPT)):
        label, prompts = f"batch {rows}, {length} in", random_prompts(rows, length)
        with contextlib.ExitStack() as workers:
            ours = workers.enter_context(generating(ROOT, model, prompts, NEW))
            runs: dict[str, Run] = {OURS: partial(ours, NEW)}
            if baseline is not None:
                runs[BASELINE] = partial(workers.enter_context(generating(baseline, model, prompts, NEW)), NEW)
            if has_peer:
                runs[PEER] = workers.enter_context(_peer(model, prompts))
            extras: dict[str, Run] = {}
            if (rows, length) == (1, PROMPT):
                extras = {"prompt": partial(ours, 1), "reads": lambda: [same_bytes.sum() for _ in range(NEW - 1)]}
            best = best_seconds(runs | extras, ROUNDS if length == PROMPT else 2)
        theirs = {} if no_peers or no_transformers else _transformers_seconds(plain, prompts)
        times = {name: best[name] for name in runs} | theirs
        figures |= {f"{label}: {name}, tokens/s": rows * NEW / time for name, time in times.items()}
        if theirs:
            figures[f"{label}: over transformers' best"] = min(theirs.values()) / best[OURS]
        figures |= {f"{label}: over {name}": best[name] / best[OURS] for name in runs if name != OURS}
        if extras:
            figures[f"{label}: bandwidth ceiling, tokens/s"] = (NEW - 1) / best["reads"]
            figures[f"{label}: decode's share of the ceiling"] = best["reads"] / (best[OURS] - best["prompt"])
    return figures


@contextlib.contextmanager
def _peer(model: str, prompts: list[list[int]]) -> Iterator[Run]:
    from ._gguf import write_gguf
    from ._llama_cpp import fastest_context, loaded

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, file := Path(folder, "model.gguf"))
        with loaded(file) as weights, fastest_context(weights, prompts, NEW) as context:
            yield partial(context.generate, prompts, NEW)


def _transformers_seconds(models: dict[str, Any], prompts: list[list[int]]) -> dict[str, float]:
    ids = torch.tensor(prompts)

    def generate(model: Any, new_tokens: int = NEW, **settings: Any) -> None:
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **settings)

    runs: dict[str, Run] = {f"transformers {name}": partial(generate, model) for name, model in models.items()}
    if ids.shape == (1, PROMPT):
        config = CompileConfig(mode="default", dynamic=False)
        config._compile_all_devices = True
        runs["transformers compiled"] = partial(
            generate, models["float32"], cache_implementation="static", compile_config=config
        )
        runs["transformers compiled"]()
    times = best_seconds(runs, rounds=1)
    fastest = min(times, key=times.__getitem__)
    return times | {fastest: min(times[fastest], seconds(runs[fastest]))}
