"""Each weight of a model, and the bytes of it that a rank holds."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from optimum_gen.devices.hpu.quantized import FEWEST_PADDED_OUTPUTS, FP8_BLOCK
from optimum_gen.loading.filling import own_runs
from optimum_gen.loading.formats import mxfp4, nf4
from optimum_gen.loading.formats.base import Scheme
from optimum_gen.loading.formats.cutting import held_bytes
from optimum_gen.loading.unmerged import factor_splits
from optimum_gen.model.family import Module
from optimum_gen.parallel.plan import INPUT_AXIS, Shard, Split

EXPERT = re.compile(r"\.experts\.(\d+)\.")
SHIFTS = 8 * torch.int32.itemsize  # which a 4-bit layer keeps on Gaudi


class Weight(NamedTuple):
    shape: tuple[int, ...]
    split: Split | None
    element_size: int
    expert: int | None = None
    is_table: bool = False  # an embedding, of which a step reads a few rows
    is_head: bool = False
    is_shared: bool = False  # a view of the embedding
    scheme: Scheme | None = None

    def own_elements(self, shard: Shard) -> int:
        whole, split = math.prod(self.shape), self.split
        if split is None:
            return whole
        if split.axis == INPUT_AXIS and len(self.shape) == 1:
            return whole if shard.rank == 0 else 0
        size = self.shape[split.axis]
        return whole // size * sum(map(len, split.runs(shard, size)))

    def own_features(self, shard: Shard) -> int:
        """Of a matrix: its inputs and outputs on this rank."""
        outputs, inputs = self.shape
        return sum(len(run) for runs in own_runs((outputs, inputs), self.split, shard) for run in runs)

    def own_bytes(self, shard: Shard, on_gaudi: bool) -> int:
        scheme = self.scheme
        if scheme is None:
            return self.own_elements(shard) * self.element_size
        outputs, inputs = self.shape
        rows, columns = map(tuple, own_runs((outputs, inputs), self.split, shard))
        if not on_gaudi or self.is_table:
            return held_bytes(scheme, inputs, rows, columns)
        # Gaudi's operators take FP8's scales in float32, and those of 4 bits in the model's dtype.
        if scheme.bits == 8:
            own_outputs, own_inputs = (sum(map(len, runs)) for runs in (rows, columns))
            is_padded = scheme.rows == scheme.group == FP8_BLOCK and own_outputs >= FEWEST_PADDED_OUTPUTS
            padding = -own_outputs % FP8_BLOCK * own_inputs if is_padded else 0
            return held_bytes(scheme._replace(scale_size=4), inputs, rows, columns) + padding
        if scheme == mxfp4.SCHEME:  # its scales stay exponents, of a byte each
            return held_bytes(scheme._replace(scale_size=1, has_table=False), inputs, rows, columns)
        if scheme.has_table:
            own = scheme._replace(scale_size=self.element_size) if scheme == nf4.SCHEME else scheme
            return held_bytes(own, inputs, rows, columns)
        own = scheme._replace(scale_size=self.element_size, has_zeros=True)
        return held_bytes(own, inputs, rows, columns, zero_bits=4) + SHIFTS


def list_weights(
    model: Module, splits: Mapping[str, Split], in_fp8: Collection[str], schemes: Mapping[str, Scheme], usual_size: int
) -> Iterable[Weight]:
    head, ties_head = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    for path, module in model.named_modules():
        expert = EXPERT.search(path)
        for name, parameter in module.named_parameters(recurse=False):
            is_head, is_fp8 = module is head and name == "weight", path in in_fp8 and name == "weight"
            scheme = schemes.get(path) if name == "weight" else None
            yield Weight(
                shape=tuple(parameter.shape),
                split=splits.get(f"{path}.{name}") or splits.get(path),
                element_size=1 if is_fp8 else 4 if name in getattr(module, "float32_names", ()) else usual_size,
                expert=int(expert[1]) if expert else None,
                is_table=isinstance(module, nn.Embedding),
                is_head=is_head,
                is_shared=is_head and ties_head and not is_fp8 and scheme is None,
                scheme=scheme,
            )


def adapter_weights(model: Module, path: str, rank: int, split: Split | None, element_size: int) -> list[Weight]:
    """One layer's stacked A and B, and the list of their ranks' owners."""
    module = model.get_submodule(path)
    is_table, is_head = isinstance(module, nn.Embedding), module is model.get_output_embeddings()
    outputs, inputs = module.weight.shape[::-1] if is_table else module.weight.shape
    down, up = factor_splits(split)
    return [
        Weight((rank, inputs), down, element_size, is_table=is_table, is_head=is_head),
        Weight((outputs, rank), up, element_size, is_head=is_head),
        Weight((rank,), None, torch.long.itemsize, is_table=True, is_head=is_head),
    ]
