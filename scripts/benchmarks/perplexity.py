"""What each weight size costs in perplexity, beside llama.cpp's Q8_0 and Q4_0 on the same tokens.

In those rows neither side calibrates. The text is WINDOWS pieces of WINDOW tokens, spread evenly over Python's
reference prose. Each side's change is against its own bfloat16. The float32 rows have the same weights and never round
an activation. The last rows compare calibrated int4 with IQ4_NL, on prose and code that neither was calibrated on.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

from optimum_gen import Generator
from optimum_gen.diagnostics.prose import reference_prose
from optimum_gen.loading.source import Source

from ._calibrated import measure_calibrated
from ._timing import TUNED
from .runners import llama_cpp
from .runners.gguf_file import write_gguf

WINDOW, WINDOWS = 256, 24


def measure(model: str) -> dict[str, float]:
    tokens = Source.from_pretrained(model).tokenizer(reference_prose(), verbose=False).input_ids
    texts = [tokens[start : start + WINDOW] for start in range(0, len(tokens), len(tokens) // WINDOWS)][:WINDOWS]
    figures: dict[str, float] = {}
    for runner, logprobs in (("optimum_gen", _ours(model, texts)), ("llama.cpp", _peer(model, texts))):
        perplexities = {size: math.exp(-total / (WINDOWS * (WINDOW - 1))) for size, total in logprobs.items()}
        for size, perplexity in perplexities.items():
            figures[f"{runner}, {size}: perplexity"] = perplexity
            if size != "bf16":
                figures[f"{runner}, {size}: change (%)"] = 100 * (perplexity / perplexities["bf16"] - 1)
    return figures | measure_calibrated(model, llama_cpp.QUANTIZE_PROGRAM)


def _ours(model: str, texts: list[list[int]]) -> dict[str, float]:
    logprobs = {}
    for size in ("bf16", "int8", "int4"):
        for label, dtype in ((size, "bfloat16"), (f"{size} in float32", "float32")):
            options: dict[str, Any] = TUNED | {"dtype": dtype, "quantize": None if size == "bf16" else size}
            scores = Generator.from_pretrained(model, **options).score([(text[:1], text[1:]) for text in texts])
            logprobs[label] = sum(score.logprob for score in scores)
    return logprobs


def _peer(model: str, texts: list[list[int]]) -> dict[str, float]:
    logprobs = {}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, original := Path(folder, "bf16.gguf"))
        for size in ("bf16", "Q8_0", "Q4_0"):
            file = original.with_stem(size)
            if size != "bf16":
                llama_cpp.quantize(original, size, file)
            with llama_cpp.loaded(file) as peer:
                context = llama_cpp.Context(peer, rows=1, length=WINDOW, flash=True)
                logprobs[size] = sum(map(context.logprob, texts))
                context.close()
    return logprobs
