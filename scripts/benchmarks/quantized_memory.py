"""Peak memory while a quantized checkpoint loads and generates, as a multiple of its file and its cache.

Each case is a fresh process with a random checkpoint of about 360 M weights. Memory is Linux's peak resident size,
mapped pages included, less the size once a tiny model of the same format has run, which loads every library.
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.quantized import WIDTHS, write_random
from optimum_gen.diagnostics.tiny import tiny_config

SIZES: dict[str, Any] = {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
EXPERTS: dict[str, Any] = {"intermediate_size": 1408, "num_local_experts": 4}
CASES = {"FP8 blocks": [True], "int8": [True], "int4": [True, False], "GPTQ, reordered": [True], "AWQ": [True]}
CASES |= {"NF4": [True], "MXFP4": [True]}  # whether each run takes the tuned path
PROMPT, NEW_TOKENS, LENGTH = 32, 2, 256


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run(folder: Path, is_tuned: bool) -> Generator:
    options: dict[str, Any] = {"dtype": "bfloat16", "use_hpu_graphs": is_tuned, "max_length": LENGTH}
    generator = Generator.from_pretrained(folder, device="cpu", reuse_cache=True, **options)
    generator.generate([list(range(3, 3 + PROMPT))], SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True))
    return generator


def peak_over_packed(folder: Path, is_tuned: bool) -> float:
    run(folder / "tiny", is_tuned)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    pairs = run(folder / "large", is_tuned).past_key_values
    assert pairs is not None
    cache = sum(tensor.nbytes for pair in pairs for tensor in pair)
    return (status("VmHWM") - before) / ((folder / "large/model.safetensors").stat().st_size + cache)


def measure(model: str) -> dict[str, float]:
    context, results = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload([__name__, "optimum_gen.engine.core"])
    for layout, paths in CASES.items():
        model_type, sizes = ("mixtral", SIZES | EXPERTS) if layout == "MXFP4" else ("llama", SIZES)
        with tempfile.TemporaryDirectory() as name:
            for size, fields in (("tiny", WIDTHS), ("large", sizes)):
                write_random(Path(name, size), layout, tiny_config(model_type, **fields), torch.bfloat16)
            for is_tuned in paths:
                with ProcessPoolExecutor(1, context) as process:
                    peak = process.submit(peak_over_packed, Path(name), is_tuned).result()
                results[f"peak over file and cache, {layout}{'' if is_tuned else ', dequantizing'}"] = peak
    return results
