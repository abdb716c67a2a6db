"""Chooses what stays in high precision, by what each part's FP8 error does to the model's predictions.

A module's own error says little about that: nearly all are off by 3%. So a part's errors are added to the outputs of
its modules in the high-precision model, and the divergence of the predictions is the harm that it does.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from optimum_gen.fp8.comparison import Probe
from optimum_gen.model.decoder import Decoder

CHOOSING_TOKENS, PIECE_TOKENS = 256, 64
GAIN = 4  # errors are magnified, to stand out from bfloat16's own. Harm grows with their square
KEYS, VALUES = "matmul_qk|k_cache|fused_scaled_dot_product_attention", "matmul_av|v_cache"
PRODUCTS = "matmul_|fused_scaled_dot_product_attention"


class Part(NamedTuple):
    """Modules that are quantized or left out together."""

    name: str
    pattern: str  # for a blocklist


def sample_of(texts: Sequence[list[int]], most: int) -> list[int]:
    """The beginnings of texts from all over the file, as one."""
    size = max(PIECE_TOKENS, CHOOSING_TOKENS // len(texts))
    stride = max(len(texts) * size // CHOOSING_TOKENS, 1)
    spread = (text for first in range(stride) for text in texts[first::stride])
    return [token for text in spread for token in text[:size]][: min(CHOOSING_TOKENS, most)]


def part_of(path: str, layers: str) -> Part:
    for name, pattern in (("attention's keys", KEYS), ("attention's values", VALUES)):
        if re.search(pattern, path):
            return Part(name, pattern)
    if layer := re.match(rf"{re.escape(layers)}\.(\d+)\.", path):
        return Part(f"layer {layer[1]}", f"^{re.escape(layer[0])}(?!.*({KEYS}|{VALUES}))")
    return Part(path, f"^{re.escape(path)}$")


def by_part(deviations: Iterable[tuple[str, Tensor]], layers: str) -> dict[Part, dict[str, Tensor]]:
    errors, parts = dict(deviations), dict[Part, dict[str, Tensor]]()
    products = {path.rpartition(".")[0] for path in errors if re.search(PRODUCTS, path)}
    for path, error in errors.items():
        # No error counts twice: a block's has its shared expert's, and a product's has the rounding of the cache.
        is_cached = path.endswith("_cache") and path.rpartition(".")[0] in products
        if not is_cached and not any(path.startswith(f"{outer}.") for outer in errors):
            parts.setdefault(part_of(path, layers), {})[path] = error
    return parts


def harm(decoder: Decoder, probe: Probe, errors: Mapping[str, Tensor]) -> float:
    """The divergence that these modules' errors cause in `decoder`, which is in high precision."""
    model = decoder.model
    hooks = [model.get_submodule(path).register_forward_hook(partial(_add, error)) for path, error in errors.items()]
    try:
        return probe.divergence(decoder) / GAIN**2
    finally:
        for hook in hooks:
            hook.remove()


def _add(error: Tensor, module: Any, operands: Any, result: Tensor) -> Tensor:
    return result + (GAIN * error).to(result.dtype).to(result.device)


def worst_parts(harms: Mapping[Part, float], found: float, allowed: float) -> list[Part]:
    """The fewest whose harm brings the divergence from `found` down to `allowed`. The most harmless is always kept."""
    ranked, total = sorted(harms, key=lambda part: -harms[part]), sum(harms.values())
    left, worst = total, []
    for part in ranked[:-1]:
        worst.append(part)
        left -= harms[part]
        if left * found <= allowed * total:
            break
    return worst
