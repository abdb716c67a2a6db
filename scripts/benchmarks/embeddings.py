"""Texts embedded per second, beside sentence-transformers and ONNX Runtime, on texts of mixed lengths.

It always runs all-MiniLM-L6-v2, and times the way from strings to normalized vectors. Both peers get batches of 32
texts in order of length, which is what sentence-transformers does by default.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from benchmarks._timing import best_seconds
from optimum_gen import Generator
from optimum_gen.diagnostics.prose import reference_prose

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
OURS, REFERENCE = "ours, float32", "sentence-transformers, float32"
TEXTS, BATCH, ROUNDS = 160, 32, 2
Embed = Callable[[list[str]], Any]


def measure(model: str, count: int = TEXTS) -> dict[str, float]:
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(MODEL, device="cpu")
    embedders: dict[str, Embed] = {
        OURS: _ours("float32"),
        "ours, bfloat16": _ours("bfloat16"),
        REFERENCE: functools.partial(reference.encode, batch_size=BATCH),
        "ONNX Runtime, float32": _onnx_runtime(reference.tokenizer),
    }
    texts = mixed_texts(count)
    vectors = {name: np.array(embed(texts[:BATCH])) for name, embed in embedders.items()}  # which also warms up
    figures: dict[str, float] = {}
    for workload, size in (("all in one call", count), (f"{BATCH} a call", BATCH)):
        runs = {name: functools.partial(_in_calls, embed, texts, size) for name, embed in embedders.items()}
        seconds = best_seconds(runs, ROUNDS)
        figures |= {f"{workload}: {name}, texts/s": count / each for name, each in seconds.items()}
        figures[f"{workload}: {OURS}, times sentence-transformers"] = seconds[REFERENCE] / seconds[OURS]
    expected = vectors.pop(REFERENCE)
    for name, each in vectors.items():
        figures[f"largest difference from sentence-transformers: {name}"] = float(np.abs(each - expected).max())
    return figures


def mixed_texts(count: int) -> list[str]:
    """From queries of 4 words to passages of 180, spread evenly on a logarithmic scale."""
    rng, words = random.Random(0), reference_prose().split()
    starts = [rng.randrange(len(words) - 180) for _ in range(count)]
    return [" ".join(words[start : start + round(4 * 45 ** rng.random())]) for start in starts]


def _in_calls(embed: Embed, texts: list[str], size: int) -> None:
    for start in range(0, len(texts), size):
        embed(texts[start : start + size])


def _ours(dtype: str) -> Embed:
    return functools.partial(Generator.from_pretrained(MODEL, device="cpu", dtype=dtype).embed, truncate=True)


def _onnx_runtime(tokenizer: Any) -> Embed:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str]) -> Any:
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        sums = []
        for start in range(0, len(texts), BATCH):
            batch = [texts[index] for index in order[start : start + BATCH]]
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            states = session.run(None, dict(inputs))[0]
            sums.append((inputs["attention_mask"][:, None].astype(np.float32) @ states)[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed
