"""The change in perplexity that each FP8 scale method causes.

The text is Python's own reference prose (`pydoc_data.topics`), with its whitespace collapsed, cut into windows. Windows
spread evenly over it are measured, and others between them are scored, first in high precision and then in FP8.

Without `habana_frameworks` this is the CPU emulation: float32, and only linear layers in FP8. With it, on a card or
with PYTHONPATH=tests/gaudi_standin, it is bfloat16 with attention and the KV cache in FP8 too; the keys name which.
Other methods can be named on the command line, each with a blocklist after commas: `maxabs_hw maxabs_hw,lm_head`.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from optimum_gen import Generator
from optimum_gen.devices import names_gaudi

WINDOW = 256
MEASURED_WINDOWS = 4
SCORED_WINDOWS = 8
METHODS = ("maxabs_pow2", "maxabs_arbitrary,lm_head,matmul_qk,k_cache")


def windows(generator: Generator) -> tuple[list[list[int]], list[list[int]]]:
    # Long topics repeat the short ones, so each paragraph is taken once.
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = generator.reader.encode("\n\n".join(paragraphs))
    count = MEASURED_WINDOWS + SCORED_WINDOWS
    spread = [tokens[start : start + WINDOW] for start in range(0, len(tokens), len(tokens) // count)][:count]
    measured = {index * count // MEASURED_WINDOWS for index in range(MEASURED_WINDOWS)}
    return [spread[i] for i in sorted(measured)], [spread[i] for i in range(count) if i not in measured]


def score(generator: Generator, texts: list[list[int]]) -> tuple[float, list[int]]:
    """Perplexity, and the likeliest token at each position."""
    scores = generator.score([(text[:1], text[1:]) for text in texts], top_logprobs=1)
    best = [next(iter(top)) for each in scores for top in each.top_logprobs or ()]
    return math.exp(-sum(each.logprob for each in scores) / len(best)), best


def measure(model: str, methods: tuple[str, ...] = METHODS) -> dict[str, float]:
    device, dtype = ("hpu", "bfloat16") if names_gaudi(None) else ("cpu", "float32")
    with tempfile.TemporaryDirectory() as folder:

        def load(**settings: Any) -> Generator:
            (file := Path(folder, "config.json")).write_text(json.dumps(settings | {"dump_stats_path": f"{folder}/m"}))
            return Generator.from_pretrained(
                model, device=device, dtype=dtype, quant_config=str(file) if settings else ""
            )

        generator = load()
        where = generator.device.describe()["device"] if device == "hpu" else "CPU emulation"
        if device == "hpu" and "gaudi_standin" in sys.modules:
            where = f"stand-in for {where}"
        measured, scored = windows(generator)
        plain, plain_best = score(generator, scored)
        results = {f"{where}, {dtype} perplexity": plain}
        generator = load(mode="MEASURE")
        score(generator, measured)
        generator.save_measurements()
        for method in methods:
            name, *blocked = method.split(",")
            generator = load(mode="QUANTIZE", scale_method=name, blocklist={"names": blocked})
            perplexity, best = score(generator, scored)
            results[f"{where}, {method}: perplexity change (%)"] = 100 * (perplexity / plain - 1)
            agreeing = sum(ours == theirs for ours, theirs in zip(best, plain_best, strict=True))
            results[f"{where}, {method}: top-1 agreement (%)"] = 100 * agreeing / len(best)
            print(f"{method}: {plain:.3f} to {perplexity:.3f}, {agreeing} of {len(best)} agree", file=sys.stderr)
    return results


if __name__ == "__main__":
    print(json.dumps(measure("HuggingFaceTB/SmolLM2-135M-Instruct", tuple(sys.argv[1:]) or METHODS), indent=2))
