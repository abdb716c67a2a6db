"""The largest magnitudes that a measuring run saw, in Neural Compressor's formats."""

import io
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Maxima:
    """Of one module's tensors."""

    inputs: tuple[float, ...]
    outputs: tuple[float, ...] = ()
    weight: float | None = None

    def __or__(self, other: "Maxima") -> "Maxima":
        inputs = tuple(map(max, zip_longest(self.inputs, other.inputs, fillvalue=0.0)))
        outputs = tuple(map(max, zip_longest(self.outputs, other.outputs, fillvalue=0.0)))
        weights = [weight for weight in (self.weight, other.weight) if weight is not None]
        return Maxima(inputs, outputs, max(weights, default=None))


Measurements = dict[str, Maxima]  # by module path
_SIDES = ("input", "output")  # older files have these keys in the singular


def merge(ranks: Iterable[Measurements]) -> Measurements:
    """The whole model's maxima, which cover any rank's slice at any world size."""
    merged: Measurements = {}
    for measurements in ranks:
        for path, maxima in measurements.items():
            merged[path] = merged.get(path, maxima) | maxima
    return merged


def largest_over(ranks: list[dict[str, float]]) -> dict[str, float]:
    return {path: max(each.get(path, 0.0) for each in ranks) for rank in ranks for path in rank}


def from_json(text: str | bytes) -> Measurements:
    """Raises ValueError, with the cause, for anything but sound measurements."""
    stored = json.loads(text)
    nodes = stored.get("Nodes") if isinstance(stored, dict) else None
    if not isinstance(nodes, dict) or stored.get("Mode") != "DynamicRange":
        raise ValueError('it lacks "Nodes" of the "Mode" "DynamicRange"')
    measurements = {}
    for path, node in nodes.items():
        try:
            weight = node.get("params", {}).get("weight")
            inputs, outputs = (tuple(map(_largest, node.get(f"{side}s", node.get(side, ())))) for side in _SIDES)
            measurements[path] = Maxima(inputs, outputs, None if weight is None else _largest(weight))
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise ValueError(f"{path} has a value that is not a finite number of at least 0") from None
    return measurements


def to_json(measurements: Measurements, rank: int | None) -> bytes:
    return json.dumps(_document(measurements, rank, lambda value: [[value]]), indent=4).encode()


def to_npz(measurements: Measurements, rank: int | None) -> bytes:
    """The pickled form, which is the only one that Neural Compressor reads."""
    buffer = io.BytesIO()
    np.savez(buffer, np.array(_document(measurements, rank, lambda value: np.full((1, 1), value, np.float32))))
    return buffer.getvalue()


def _largest(values: Any) -> float:
    """A per-channel measurement counts as its maximum, as it does in Neural Compressor."""
    if isinstance(values, list):
        return max(map(_largest, values))
    if type(values) not in (int, float) or not math.isfinite(values) or not 0 <= values <= 3.4e38:
        raise ValueError
    return float(values)


def _document(measurements: Measurements, rank: int | None, matrix: Any) -> dict[str, Any]:
    nodes: dict[str, dict[str, Any]] = {}
    for path, maxima in measurements.items():
        nodes[path] = {"inputs": list(map(matrix, maxima.inputs))}
        if maxima.outputs:
            nodes[path]["outputs"] = list(map(matrix, maxima.outputs))
        if maxima.weight is not None:
            nodes[path]["params"] = {"weight": matrix(maxima.weight)}
    return {"GlobalRank": None, "LocalRank": rank, "Mode": "DynamicRange", "Nodes": nodes}
