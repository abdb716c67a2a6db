"""The paths of the self-check: each kernel, cache mode and graph mode of a device, beside the CPU."""

import functools
import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optimum_gen.cache.specs import Latent
from optimum_gen.diagnostics import quantized, trials
from optimum_gen.diagnostics.tiny import DIMENSIONS, tiny_config, tiny_model
from optimum_gen.errors import first_line
from optimum_gen.layers.routers import Router
from optimum_gen.model import registry

# A card's float32 matrix units round more coarsely than a CPU's. The tiny models' logits have a spread of about 1.5,
# and a wrong mask, position or cache row moves them by about as much.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.35}
FP8_TOLERANCE = 0.5  # in bfloat16, Gaudi rounds the activations to FP8 too
MANY_EXPERTS: dict[str, Any] = {"num_local_experts": 10, "intermediate_size": 128}  # so that a decode step gathers
# No rounding can then send a token to another expert, and that of one layer stays well within the tolerance.
ALL_CHOSEN: dict[str, Any] = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
PLAIN = {"use_flash_attention": False}  # unset, Gaudi fuses attention for prompts
FLASH = {"use_flash_attention": True}
BF16 = {"dtype": "bfloat16"}
INTERNAL = {"bucket_size": 16, "bucket_internal": True}
PAGES = {"page_size": 8}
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


@dataclass(frozen=True)
class Path:
    name: str
    model_type: str
    options: dict[str, Any]
    trial: Callable[[trials.Bench], Tensor] = trials.logits
    tolerance: float | None = None  # in place of its dtype's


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
    """Every setting on the first family, every family on the settings that people run, then the risks of a card."""
    graphs, first = {graph_flag: True}, model_types[0]
    usual = next(filter(_is_usual, registry.model_types()))  # for the trials that build a model of their own
    large_vocabulary = functools.partial(trials.large_vocabulary, usual)
    nan_in_one_row = functools.partial(trials.nan_in_one_row, usual)
    yield from (Path(name, first, PLAIN | options) for name, options in PATHS.items())
    yield from (Path(name, first, options | graphs) for name, options in GRAPH_PATHS.items())
    yield Path("graphs, sampling", first, graphs, trials.sampled_logits)
    yield from (Path("graphs, fused attention", name, FLASH | graphs) for name in model_types)
    yield Path("fused attention, long prompt", first, FLASH, trials.long_prompt)
    yield Path("graphs, beams", first, graphs, trials.beams)
    yield Path("graphs, filters, bans, drafts, scores", first, graphs, trials.every_setting)
    yield Path("graphs, masks and penalties", usual, graphs, functools.partial(trials.masks_and_penalties, usual))
    yield Path("graphs, unread steps", first, graphs, trials.unread_steps)
    hybrid = next(filter(_is_recurrent, registry.model_types()))
    yield Path("graphs, recurrent states in place", hybrid, {"batch_size": 3} | graphs, trials.beams)
    yield Path("graphs, dropped between captures", first, graphs, trials.dropped_graphs)
    yield Path("graphs, updated weights, sleep", first, graphs, trials.updated_weights)
    yield Path("graphs, sampling a large vocabulary", usual, graphs, large_vocabulary)
    yield Path("graphs, NaN in one row", usual, PLAIN | graphs, nan_in_one_row)
    yield Path("fused attention, NaN in one row", usual, FLASH, nan_in_one_row)
    yield Path("pages, plain attention", first, PLAIN | PAGES, trials.shared_pages)
    yield Path("pages, graphs", first, PAGES | graphs, trials.shared_pages)
    yield Path("pages, graphs, bf16", first, PAGES | BF16 | graphs, trials.shared_pages)
    windowed = next(filter(_has_two_pools, registry.model_types()))
    yield Path("pages, graphs, moved pages", first, PAGES | graphs, trials.moved_pages)
    yield Path("pages, graphs, windowed layers", windowed, PAGES | graphs, trials.moved_pages)
    for kind, has_it in (("latent", _has_latent), ("sinks", _has_sinks), ("recurrent states", _is_recurrent)):
        if model_type := next(filter(has_it, model_types[1:]), None):  # the first has had this trial
            yield Path(f"pages, graphs, {kind}", model_type, PAGES | graphs, trials.moved_pages)
    yield Path("pages, graphs, gathered pages", first, PAGES | graphs, trials.gathered_pages)
    yield Path("pages, graphs, long prompt", first, {"prefix_caching": True} | graphs, trials.long_prompt)
    yield Path("pages, graphs, beams", first, PAGES | graphs, trials.beams)
    yield Path("pages, graphs, filters, bans, drafts, scores", first, PAGES | graphs, trials.every_setting)
    yield Path("pages, graphs, NaN in one row", usual, PAGES | graphs, nan_in_one_row)
    for layout in quantized.LAYOUTS:
        model_type = next(filter(_is_made_for_mxfp4, registry.model_types())) if layout == "MXFP4" else usual
        trial = functools.partial(trials.quantized_logits, layout, model_type)
        yield Path(f"graphs, quantized, {layout}", model_type, graphs, trial)
        if layout.startswith("FP8"):
            yield Path(f"graphs, quantized, {layout}, bf16", model_type, BF16 | graphs, trial, FP8_TOLERANCE)
    yield from _expert_paths(graphs)


def _expert_paths(graphs: dict[str, bool]) -> Iterator[Path]:
    """Quantized experts: gathered from their stacks, and in each form of Gaudi's operator that reads codes."""
    model_type = next(filter(_has_plain_experts, registry.model_types()))
    for layout in ("int8", "GPTQ", "GPTQ, reordered", "NF4"):
        trial = functools.partial(trials.quantized_logits, layout, model_type, **MANY_EXPERTS)
        yield Path(f"graphs, gathered experts, {layout}", model_type, graphs, trial)
    for layout in ("FP8", "FP8 blocks", "MXFP4"):
        trial = functools.partial(trials.quantized_logits, layout, model_type, **ALL_CHOSEN)
        yield Path(f"graphs, fused experts, {layout}, bf16", model_type, BF16 | graphs, trial, FP8_TOLERANCE)


def rank_paths(graph_flag: str, model_types: list[str]) -> Iterator[Path]:
    """For several ranks: every collective that a step can hold, outside graphs and inside."""
    graphs, first = {graph_flag: True}, model_types[0]
    yield Path("ranks", first, {})
    yield Path("ranks, graphs, broadcast and sum", first, graphs, trials.collectives)
    yield Path("ranks, graphs, fused attention, bf16", first, FLASH | BF16 | graphs)
    yield Path("ranks, graphs, sampling", first, graphs, trials.sampled_logits)
    yield Path("ranks, graphs, beams", first, graphs, trials.beams)
    yield Path("ranks, pages, graphs", first, PAGES | graphs, trials.shared_pages)


def gated_paths(graph_flag: str, model_types: list[str]) -> Iterator[Path]:
    """The paths that reach the operators that are reported to hang, which are those for gpt-oss's experts."""
    graphs = {graph_flag: True}
    for model_type in filter(_is_made_for_mxfp4, model_types):
        mxfp4 = functools.partial(trials.quantized_logits, "MXFP4", model_type)
        yield Path("gated operator", model_type, graphs)
        yield Path("gated operator, bf16", model_type, BF16 | graphs)
        yield Path("gated operator, MXFP4, bf16", model_type, BF16 | graphs, mxfp4)


def default_model_types() -> list[str]:
    """All of them, led by a usual one."""
    return sorted(registry.model_types(), key=lambda model_type: not _is_usual(model_type))


def _is_usual(model_type: str) -> bool:
    """Dense, with layers all alike, and using the fused norm and rotary kernels as most models do."""
    config = tiny_config(model_type)
    architecture = registry.find_family(model_type).architecture(config)
    kind, *others = set(architecture.layers)
    turns_halves = kind.rope is not None and not kind.rope.interleaved
    return turns_halves and hasattr(config, "rms_norm_eps") and not others and architecture.mixture is None


def _is_recurrent(model_type: str) -> bool:
    return registry.find_family(model_type).architecture(tiny_config(model_type)).is_recurrent


def _has_two_pools(model_type: str) -> bool:
    return bool(registry.find_family(model_type).architecture(tiny_config(model_type)).windowed_layers)


def _has_latent(model_type: str) -> bool:
    architecture = registry.find_family(model_type).architecture(tiny_config(model_type))
    return any(isinstance(kind.state, Latent) for kind in architecture.layers)


def _has_sinks(model_type: str) -> bool:
    return any(name.endswith(".sinks") for name in registry.find_family(model_type).splits)


def _has_plain_experts(model_type: str) -> bool:
    """With the usual router and activation and no shared expert, and sized by the usual fields."""
    config = tiny_config(model_type)
    mixture = registry.find_family(model_type).architecture(config).mixture
    if mixture is None or mixture.router != Router() or mixture.clamp or mixture.shared_width:
        return False
    damps_layers = hasattr(config, "residual_multiplier")  # which would hide a fault
    return hasattr(config, "num_local_experts") and mixture.width == config.intermediate_size and not damps_layers


def _is_made_for_mxfp4(model_type: str) -> bool:
    mixture = registry.find_family(model_type).architecture(tiny_config(model_type)).mixture
    return mixture is not None and mixture.stacks_alternate


def run_path(path: Path, device: str, model: Any = None, goes_on: type[Exception] = Exception) -> Outcome:
    """On `model`, or the family's tiny one. An error of the kind `goes_on` is reported, and hides no later path."""
    dtype, model = path.options.get("dtype", "float32"), model or _model(path.model_type)
    try:
        differences = path.trial(trials.Bench(model, path.options | {"device": device}))
    except goes_on as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        return Outcome(path.name, path.model_type, False, error=cause, traceback=traceback.format_exc())
    if not differences.isfinite().all():
        return Outcome(path.name, path.model_type, False, error="the logits are not finite")
    difference, tolerance = differences.max().item(), path.tolerance or TOLERANCES[dtype]
    if dtype == "bfloat16" and path.tolerance is None:
        # The largest of n rounding errors grows as the root of log n, and so does that of a real fault's.
        tolerance = round(tolerance * max(math.log(model.config.vocab_size, DIMENSIONS["vocab_size"]), 1) ** 0.5, 2)
        if registry.find_family(path.model_type).architecture(model.config).mixture:
            difference = differences.median().item()  # where the router nearly ties, a token may go to other experts
    return Outcome(path.name, path.model_type, difference <= tolerance, difference, tolerance)


@functools.cache
def _model(model_type: str) -> Any:
    return tiny_model(model_type)
