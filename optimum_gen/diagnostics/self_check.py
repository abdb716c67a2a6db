"""Runs tiny models through each kernel, cache mode and graph mode of a device, beside plain transformers on the CPU."""

import functools
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from optimum_gen import registry
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.diagnostics.verify import record_logits, reference_logits
from optimum_gen.engine.params import SamplingParams
from optimum_gen.errors import first_line
from optimum_gen.generator import Generator

# A card's float32 matrix units round more coarsely than a CPU's. The tiny models' logits have a spread of about 1.5,
# and a wrong mask, position or cache row moves them by about as much.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.35}
NO_FP8 = {"quant_config": ""}  # whatever QUANT_CONFIG says
FLASH = {"use_flash_attention": True}
BF16 = {"dtype": "bfloat16"}
INTERNAL = {"bucket_size": 16, "bucket_internal": True}
PATHS: dict[str, dict[str, Any]] = {
    "plain attention, whole cache": {},
    "growing cache": {"bucket_size": 16},
    "internal buckets": INTERNAL,
    "reused cache": {"reuse_cache": True},
    "chunked prefill": {"prefill_chunk": 8},
    "fused attention": FLASH,
    "fused attention, recompute": {**FLASH, "flash_attention_recompute": True},
    "fused attention, causal mode": {**FLASH, "flash_attention_causal_mask": True},
    "bf16": BF16,
    "bf16 softmax": {**BF16, "attn_softmax_bf16": True},
    "bf16, fast softmax": {**BF16, **FLASH, "flash_attention_fast_softmax": True},
}
GRAPH_PATHS: dict[str, dict[str, Any]] = {
    "graphs": {},
    "graphs, decode only": {"limit_hpu_graphs": True},
    "graphs, internal buckets, fused attention, bf16": {**INTERNAL, **FLASH, **BF16},
}
CALLS = (((13, 5, 14), 5), ((9, 12), 4))  # prompt lengths and new tokens: a refill, then a second call


@dataclass(frozen=True)
class Path:
    name: str
    model_type: str
    options: dict[str, Any]
    samples: bool = False


@dataclass(frozen=True)
class Outcome:
    path: str
    model_type: str
    passed: bool
    difference: float | None = None
    tolerance: float | None = None
    error: str | None = None
    traceback: str | None = None


def paths(graph_flag: str, model_types: list[str]) -> Iterator[Path]:
    """Every setting on the first family, then every family on the settings that people run."""
    graphs, first = {graph_flag: True}, model_types[0]
    yield from (Path(name, first, options) for name, options in PATHS.items())
    yield from (Path(name, first, options | graphs) for name, options in GRAPH_PATHS.items())
    yield Path("graphs, sampling", first, graphs, samples=True)
    yield from (Path("graphs, fused attention", name, FLASH | graphs) for name in model_types)


def default_model_types() -> list[str]:
    """All of them, led by one that uses the fused norm and rotary kernels."""

    def lacks_kernels(model_type: str) -> bool:
        model = _model(model_type)
        has_rope = registry.find_family(model_type).architecture(model.config).layers[0].rope is not None
        return not (has_rope and hasattr(model.config, "rms_norm_eps"))

    return sorted(registry.model_types(), key=lacks_kernels)


def run_path(path: Path, device: str) -> Outcome:
    """A failure is reported and not raised, so that it cannot hide the paths that follow."""
    tolerance = TOLERANCES[path.options.get("dtype", "float32")]
    try:
        difference = _largest_difference(path, device)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        return Outcome(path.name, path.model_type, False, error=cause, traceback=traceback.format_exc())
    if not difference < float("inf"):
        return Outcome(path.name, path.model_type, False, error="the logits are not finite")
    return Outcome(path.name, path.model_type, difference <= tolerance, difference, tolerance)


@functools.cache
def _model(model_type: str) -> Any:
    return tiny_model(model_type)


def _largest_difference(path: Path, device: str) -> float:
    model, random = _model(path.model_type), torch.Generator().manual_seed(0)
    generator = Generator(model, device=device, batch_size=2, **NO_FP8, **path.options)
    differences = []
    for lengths, new_tokens in CALLS:
        prompts = [torch.randint(model.config.vocab_size, (length,), generator=random).tolist() for length in lengths]
        settings: dict[str, Any] = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3} if path.samples else {}
        params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, seed=0, **settings)
        sequences = generator.reader.sequences(prompts, params)
        for sequence, logits in zip(sequences, record_logits(generator, sequences), strict=True):
            differences.append((logits - reference_logits(model, sequence.prompt, sequence.token_ids)).abs().max())
            best = logits.amax(-1)
            if not path.samples and (logits[range(new_tokens), sequence.token_ids] < best).any():
                raise ValueError("the device did not pick the likeliest token")
        if path.samples:
            on_cpu = Generator(model, device="cpu", **NO_FP8).generate(prompts, params)
            if [each.token_ids for each in on_cpu] != [sequence.token_ids for sequence in sequences]:
                raise ValueError("the same seed drew other tokens than on the CPU")
    return torch.stack(differences).max().item()
