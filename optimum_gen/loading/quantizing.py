"""Saves a plain model in int8 or int4, as a compressed-tensors checkpoint."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from optimum_gen.devices.kernels import Kernels
from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.errors import InputError
from optimum_gen.loading.build import patched_skeleton
from optimum_gen.loading.calibration import visit_layers
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.error_feedback import Correlations, measure_correlations, round_with_feedback
from optimum_gen.loading.formats import COMPRESSED_TENSORS, weight_format
from optimum_gen.loading.formats.base import Role
from optimum_gen.loading.formats.compressed_tensors import PACKED
from optimum_gen.loading.other_runners import obstacles
from optimum_gen.loading.recipe import Layout, Recipe
from optimum_gen.loading.rounding import GROUP, require_finite, round_weight
from optimum_gen.loading.saving import ShardWriter, new_checkpoint
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.progress import Progress


class Saved(NamedTuple):
    parameters: int  # with a tied embedding counted once
    uncalibrated: list[str]  # the 4-bit layers that the calibration text did not reach
    obstacles: dict[str, str | None]  # by runner, why it cannot read the checkpoint
    has_portable_form: bool


def save_quantized(source: Source, recipe: Recipe, folder: Path, shows_progress: bool = False) -> Saved:
    """Write the source, with any adapter merged in, to a new folder."""
    if source.family is None:
        raise InputError(f"Quantizing needs a built-in family, and {source.model_type!r} has none.")
    weight_format(source.config, recipe.kind)  # refuses a checkpoint that is quantized already
    checkpoint = source.open_checkpoint()
    plain = Options(use_hpu_graphs=False)
    model, transposed = patched_skeleton(
        source.config, source.family, source.architecture, Kernels(plain), Group(), plain
    )
    layout = Layout(model, source.family, checkpoint, transposed, recipe)
    portable = Layout(model, source.family, checkpoint, transposed, replace(recipe, kind="int4", portable=True))
    unportable = [f"for {runner}, {why}" for runner, why in obstacles(portable, source.family).items() if why]
    if not portable.schemes:
        unportable.append(f"no layer's inputs are a multiple of {GROUP}")
    if recipe.portable and unportable:
        raise InputError(f"This model has no form that every runner reads: {unportable[0]}. Leave out --portable.")

    changes = {"tie_word_embeddings": layout.is_tied, "quantization_config": _describe(layout)}
    scale_type = torch.float32 if source.stored_dtype() == "float32" else torch.bfloat16
    total = sum(f"{path}.weight" in layout.tensors for path in layout.schemes)
    with (
        new_checkpoint(source, changes, folder) as writer,
        Progress("Quantizing", total, "layers", shown=shows_progress) as progress,
    ):
        quantizer = _Quantizer(checkpoint, layout, writer, scale_type, progress)
        if recipe.calibration:
            visit_layers(source, checkpoint, recipe.calibration, quantizer.write_calibrated)
        uncalibrated = quantizer.unwritten_int4() if recipe.calibration else []
        quantizer.write_the_rest()
    return Saved(layout.parameters, uncalibrated, obstacles(layout, source.family), not unportable)


class _Quantizer:
    """Reads each tensor of a layout, rounds it if it has a scheme, and writes it."""

    def __init__(
        self, checkpoint: Checkpoint, layout: Layout, writer: ShardWriter, scale_type: torch.dtype, progress: Progress
    ) -> None:
        self._checkpoint, self._layout, self._writer = checkpoint, layout, writer
        self._scale_type, self._progress = scale_type, progress
        self._unwritten = dict(layout.tensors)
        self._inputs: Tensor | None = None  # the latest, which the next layers may share
        self._correlations: Correlations | None = None

    def write_calibrated(self, model_path: str, inputs: Tensor) -> None:
        path = self._layout.names[model_path]
        name, scheme = f"{path}.weight", self._layout.schemes.get(path)
        if scheme is None or scheme.bits != 4 or name not in self._unwritten:
            return
        if inputs is not self._inputs:
            self._inputs, self._correlations = inputs, measure_correlations(inputs.flatten(0, -2))
        if self._correlations is not None:
            weight = self._take(name).to("cpu", torch.float32)
            require_finite(weight, name)
            rounded = round_with_feedback(weight, self._correlations, scheme.group or GROUP, not scheme.has_zeros)
            self._write(name, rounded)

    def unwritten_int4(self) -> list[str]:
        schemes = self._layout.schemes
        return [path for path in schemes if schemes[path].bits == 4 and f"{path}.weight" in self._unwritten]

    def write_the_rest(self) -> None:
        for name in list(self._unwritten):
            tensor = self._take(name)
            if scheme := self._layout.schemes.get(name.removesuffix(".weight")):
                kind, group = f"int{scheme.bits}", scheme.group or GROUP
                self._write(name, round_weight(tensor, kind, name, group, symmetric=not scheme.has_zeros))
            else:
                self._writer.add(name, tensor)

    def _take(self, name: str) -> Tensor:
        place = self._unwritten.pop(name)
        tensor = self._checkpoint.tensor(place.name)[place.part]
        return tensor.T if place.transposed else tensor

    def _write(self, name: str, weight: QuantizedWeight) -> None:
        for field, values in _packed(weight, self._scale_type).items():
            self._writer.add(f"{name}_{field}", values)
        self._progress.advance()


def _packed(weight: QuantizedWeight, scale_type: torch.dtype) -> dict[str, Tensor]:
    """Fields are unsigned. Codes are packed along the inputs, and zeros along the outputs."""
    codes = weight.codes if weight.bits == 4 else weight.codes.view(torch.uint8) ^ 128
    fields = {"packed": _words(codes), "scale": weight.scales.to(scale_type), "shape": torch.tensor(weight.shape)}
    if isinstance(weight.zeros, Tensor):
        fields["zero_point"] = _words(pack_nibbles(F.pad(weight.zeros.T, (0, len(codes) % 2)))).T
    return fields


def _words(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % 4)).flatten().view(torch.int32).view(len(rows), -1)


def _describe(layout: Layout) -> dict[str, Any]:
    """The quantization_config. The first group takes every linear layer that no other group names."""
    linear = [path for path in layout.schemes if layout.roles[path] in (Role.PROJECTION, Role.EXPERT)]
    # transformers gives all experts the scheme of the first group.
    experts = [path for path in linear if layout.roles[path] is Role.EXPERT]
    usual = [scheme for scheme, _ in Counter(layout.schemes[path] for path in experts or linear).most_common(1)]
    renamed = {written: path for path, written in layout.names.items() if written != path}
    groups = {}
    for index, scheme in enumerate(dict.fromkeys([*usual, *layout.schemes.values()])):
        # A layer's own name counts before its class. Some runners do not class the output head as Linear.
        own = (path for path, each in layout.schemes.items() if each == scheme)
        named = [path for path in own if index or layout.roles[path] in (Role.HEAD, Role.EMBEDDING)]
        # transformers looks a layer up under its path in the model, which a checkpoint may spell otherwise.
        named += [renamed[path] for path in named if path in renamed]
        # vLLM joins these two layers, and looks the result up under its own name.
        named += [path.removesuffix("up_proj") + "gate_up_proj" for path in named if path.endswith(".up_proj")]
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": not scheme.has_zeros}
        weights |= {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
        groups[f"group_{index}"] = {"targets": named if index else ["Linear", *named], "weights": weights}
    fields = {"quant_method": COMPRESSED_TENSORS, "format": PACKED, "quantization_status": "compressed"}
    return fields | {"config_groups": groups, "ignore": layout.ignored}
