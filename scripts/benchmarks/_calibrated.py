"""What calibrated int4 costs on held-out prose and code, beside plain rounding and llama.cpp's IQ4_NL."""

import math
import tempfile
from pathlib import Path

from optimum_gen import Generator
from optimum_gen.cli import quantize
from optimum_gen.diagnostics import prose
from optimum_gen.loading.source import Source

from ._iq4_nl import iq4_nl_model
from ._timing import TUNED

WINDOW, WINDOWS = 256, 12  # of each kind of text


def measure_calibrated(model: str, llama_quantize: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        saved = Path(name, "saved")
        quantize.main([model, "--quantize=int4", f"--output_dir={saved}", "--no_perplexity"])
        return compare(model, saved, llama_quantize, Path(name))


def compare(model: str, saved: Path, llama_quantize: str, folder: Path) -> dict[str, float]:
    """Both sides calibrate on the same built-in text, and run on our tuned path in bfloat16."""
    tokenizer = Source.from_pretrained(model).tokenizer
    kinds = {"prose": prose.reference_prose(), "code": prose.reference_code()}
    texts = {kind: prose.spread(text, tokenizer.encode, WINDOWS, WINDOW) for kind, text in kinds.items()}
    samples = prose.calibration_windows(tokenizer.encode, quantize.CALIBRATION_TOKENS // WINDOW, WINDOW)
    peer, peer_bits = iq4_nl_model(model, samples, llama_quantize, folder)
    saved_bits = 8 * sum(file.stat().st_size for file in saved.glob("*.safetensors")) / peer.num_parameters()
    figures = {"int4, calibrated: bits a weight": saved_bits, "IQ4_NL, imatrix: bits a weight": peer_bits}

    original = _perplexities(Generator.from_pretrained(model, **TUNED), texts)
    figures |= {f"bf16, {kind}: perplexity": value for kind, value in original.items()}
    for label, perplexities in {
        "int4, not calibrated": _perplexities(Generator.from_pretrained(model, quantize="int4", **TUNED), texts),
        "int4, calibrated": _perplexities(Generator.from_pretrained(str(saved), **TUNED), texts),
        "IQ4_NL, imatrix": _perplexities(Generator(peer, tokenizer, **TUNED), texts),
    }.items():
        figures |= {f"{label}, {kind}: change (%)": 100 * (perplexities[kind] / original[kind] - 1) for kind in texts}
    return figures


def _perplexities(generator: Generator, texts: dict[str, list[list[int]]]) -> dict[str, float]:
    perplexities = {}
    for kind, windows in texts.items():
        scores = generator.score([(window[:1], window[1:]) for window in windows])
        tokens = sum(len(window) - 1 for window in windows)
        perplexities[kind] = math.exp(-sum(score.logprob for score in scores) / tokens)
    return perplexities
