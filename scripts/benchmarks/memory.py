"""Peak private memory on the tuned path, with a warm kernel cache: loading, then 128 tokens in and 128 out.

Private is anonymous resident memory, sampled every millisecond, less what the process held after its imports.
It is set against the bfloat16 weights plus the cache as allocated.
"""

import concurrent.futures
import multiprocessing
import threading
from pathlib import Path

from ._timing import TUNED, random_prompts

MEGABYTE = 2**20


def measure(model: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    for rows in (1, 8):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            peak, needed = fresh_process.submit(_peak_and_need, model, rows).result()
        figures[f"batch {rows}: peak private MiB"] = peak / MEGABYTE
        figures[f"batch {rows}: weights plus cache, MiB"] = needed / MEGABYTE
        figures[f"batch {rows}: ratio"] = peak / needed
    return figures


def _private_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def _peak_and_need(model: str, rows: int) -> tuple[int, int]:
    from transformers import AutoConfig

    from optimum_gen import Generator, SamplingParams
    from optimum_gen.devices.cpu.build import load_library
    from optimum_gen.loading.build import build_skeleton
    from optimum_gen.startup import local  # noqa: F401

    load_library()
    skeleton = build_skeleton(AutoConfig.from_pretrained(model))[0]  # transformers imports a family on first use
    before, samples, done = _private_bytes(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples[0] = max(samples[0], _private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    generator = Generator.from_pretrained(model, batch_size=rows, **TUNED)
    for _ in range(2):
        generator.generate(random_prompts(rows, 128), SamplingParams(max_new_tokens=128, ignore_eos=True))
    done.set()
    cache = sum(tensor.nbytes for pair in generator.past_key_values or [] for tensor in pair)
    return samples[0] - before, 2 * skeleton.num_parameters() + cache
