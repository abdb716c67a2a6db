"""Kinds of model and formats of weight, through Python, against the processor's limits.

Decoding, at 1 row and at 8, is set against the bandwidth, by the bytes of the packed weights and the cache. At 8 rows
the products can take longer than those bytes, and a mixture's experts are taken as equally likely, which overstates its
bytes. A prompt is set against the peak rate of products: int8 ones for integer weights, else bfloat16 or float32 ones.

The mixture is a real model. The hybrids and latent attention have random weights at the sizes in _models.py, and the
formats a random Llama of 180 M weights, or for MXFP4 a mixture of that size. The long context is `--model`'s.
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.quantized import LAYOUTS, write_random
from optimum_gen.diagnostics.tiny import tiny_config

from .._costs import least_prompt_seconds, weight_bytes
from .._models import RANDOM_DELTA_NET, RANDOM_LATENT, RANDOM_MAMBA, checkpoint, kept_folder
from .._timing import PLAIN, best_seconds, random_prompts
from .common import ROUNDS, Bench, Group, Row

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT, STEPS, PROMPT = 30, 32, 700  # tokens before decoding, decoded, and in a prompt that is only read
LONG_CONTEXT, LONG_STEPS = 8192, 100
FORMAT_SIZES: dict[str, Any] = {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
}
FORMAT_EXPERTS: dict[str, Any] = {"intermediate_size": 1408, "num_local_experts": 4, "num_experts_per_tok": 3}
INTEGER_FORMATS = ("int8", "int4", "GPTQ", "GPTQ, reordered", "AWQ")
BANDWIDTH, PEAK = "the bandwidth", "the peak"


def mixture(bench: Bench) -> Iterator[Row]:
    return _against_limits(bench, "mixture", checkpoint(MIXTURE))


def hybrids(bench: Bench) -> Iterator[Row]:
    yield from _against_limits(bench, "Mamba-2 hybrid", checkpoint(RANDOM_MAMBA))
    yield from _against_limits(bench, "DeltaNet hybrid", checkpoint(RANDOM_DELTA_NET))


def latent(bench: Bench) -> Iterator[Row]:
    return _against_limits(bench, "latent attention", checkpoint(RANDOM_LATENT))


def formats(bench: Bench) -> Iterator[Row]:
    for layout in LAYOUTS:
        folder = kept_folder("formats", layout, partial(_write_format, layout), str(FORMAT_SIZES | FORMAT_EXPERTS))
        yield from _against_limits(bench, layout, folder, layout in INTEGER_FORMATS)


def long_context(bench: Bench) -> Iterator[Row]:
    """Once, as a stream, whose first piece parts the prompt's time from that of decoding."""
    generator = Generator.from_pretrained(bench.model, max_length=LONG_CONTEXT, **PLAIN)
    length = LONG_CONTEXT - LONG_STEPS - 1
    params = SamplingParams(max_new_tokens=1 + LONG_STEPS, ignore_eos=True, skip_special_tokens=False)
    generator.generate(bench.prompts(1, 8), params.updated(max_new_tokens=3))
    [prompt], started = bench.prompts(1, length), time.perf_counter()
    first, *_, last = (time.perf_counter() - started for _ in generator.stream(prompt, params))
    least = least_prompt_seconds(checkpoint(bench.model), length, bench.peaks, has_integer_weights=False)
    yield Row(f"context of {LONG_CONTEXT}, prompt", length / first, least / first, PEAK)
    yield _decode_row(bench, f"context of {LONG_CONTEXT}, decode", generator, 1, (last - first) / LONG_STEPS)


GROUPS: dict[str, Group] = {each.__name__: each for each in (mixture, hybrids, latent, formats, long_context)}


def _against_limits(bench: Bench, name: str, folder: Path, has_integer_weights: bool = False) -> Iterator[Row]:
    for rows in (8, 1):
        generator = Generator.from_pretrained(folder, batch_size=rows, **PLAIN)
        prompts = _prompts(bench, generator, rows, CONTEXT)
        _generate(generator, prompts, 1 + STEPS)  # sizes the cache, and builds the graphs
        runs = {str(new): partial(_generate, generator, prompts, new) for new in (1, 1 + STEPS)}
        prompt_alone, whole = best_seconds(runs, ROUNDS).values()
        yield _decode_row(bench, f"{name}, decode at batch {rows}", generator, rows, (whole - prompt_alone) / STEPS)
    prompts = _prompts(bench, generator, 1, PROMPT)
    [seconds] = best_seconds({"prompt": partial(_generate, generator, prompts, 1)}, ROUNDS).values()
    least = least_prompt_seconds(folder, PROMPT, bench.peaks, has_integer_weights)
    yield Row(f"{name}, prompt of {PROMPT}", PROMPT / seconds, least / seconds, PEAK)


def _decode_row(bench: Bench, label: str, generator: Generator, rows: int, step_seconds: float) -> Row:
    """The cache counts whole, since it has no more room than the texts need."""
    cache_bytes = sum(tensor.nbytes for layer in generator.past_key_values or [] for tensor in layer)
    least = (weight_bytes(generator.model, rows) + cache_bytes) / bench.bandwidth()
    return Row(label, rows / step_seconds, least / step_seconds, BANDWIDTH)


def _prompts(bench: Bench, generator: Generator, rows: int, length: int) -> list[list[int]]:
    """Prose where there is a tokenizer, since a trained mixture sends all nonsense to the same few experts."""
    if generator.tokenizer is None:
        return random_prompts(rows, length, vocab_size=generator.processor.vocab_size)
    texts = bench.generator(1).tokenizer.batch_decode(bench.prompts(rows, 2 * length))
    return [generator.tokenizer.encode(text)[:length] for text in texts]


def _generate(generator: Generator, prompts: list[list[int]], new_tokens: int) -> None:
    generator.generate(prompts, SamplingParams(max_new_tokens=new_tokens, ignore_eos=True))


def _write_format(layout: str, folder: Path) -> None:
    model_type, sizes = ("mixtral", FORMAT_SIZES | FORMAT_EXPERTS) if layout == "MXFP4" else ("llama", FORMAT_SIZES)
    write_random(folder, layout, tiny_config(model_type, **sizes), torch.bfloat16)
