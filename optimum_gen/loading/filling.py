"""Reads this rank's slice of each weight, and puts it into the module tree."""

import functools
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.devices.quantized import DequantizingLinear, QuantizedWeight
from optimum_gen.layers.quantized import QuantizedEmbedding
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.formats.base import Layer, LayerTensors, Role, Rounding, StoredFormat, StoredWeight
from optimum_gen.loading.formats.cutting import cut
from optimum_gen.loading.matching import Match
from optimum_gen.loading.waiting import Waiting
from optimum_gen.model.family import Module
from optimum_gen.parallel.plan import INPUT_AXIS, OUTPUT_AXIS, Shard, Split
from optimum_gen.progress import tracked

logger = logging.getLogger(__name__)


class Filler:
    """`splits` goes by a module's path or a parameter's name, and `layers` by the paths of what may be quantized."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        form: StoredFormat | Rounding | None,
        layers: Mapping[str, Layer],
        splits: Mapping[str, Split],
        transposed: Collection[str],
        shard: Shard,
        device: Device,
    ) -> None:
        self._checkpoint, self._form, self._layers, self._splits = checkpoint, form, layers, splits
        self._transposed, self._shard, self._device = transposed, shard, device
        self._whole: dict[str, Tensor] = {}  # a tied head shares the embedding's memory
        self._names_by_address: dict[int, str] = {}  # the stored tensor that each plain weight's memory came from

    def fill(self, model: Module, matches: Mapping[str, Match], waiting: dict[str, Waiting] | None = None) -> None:
        matches = dict(matches)
        for name in tracked(list(matches), "Reading weights", "tensors"):
            if name not in matches:  # a bias, which went with its weight
                continue
            path, _, attribute = name.rpartition(".")
            layer_role = self._layers[path].role if attribute == "weight" and path in self._layers else Role.PLAIN
            if waiting is not None and layer_role not in (Role.EMBEDDING, Role.PLAIN):
                waiting[path] = self._wait(model, path, matches[name])
                continue
            weight = self._quantized(path, matches[name]) if attribute == "weight" else None
            if weight is None:
                self._put(model, name, self._plain(model, name, matches[name]))
            elif (layer := self._as_module(model, path, weight, matches)) is not None:
                model.set_submodule(path, layer)
            else:
                self._put(model, name, weight.widened(self._dtype(model, name)).to(self._device.torch_device))
            if self._form is not None:
                del weight  # before the next is read
                self._checkpoint.let_go()
        self._say_if_widening(model)

    def _wait(self, model: Module, path: str, match: Match) -> Waiting:
        name = f"{path}.weight"
        runs, dtype = own_runs(self._layers[path].shape, self._splits.get(path), self._shard), self._dtype(model, name)
        self._put(model, name, torch.empty([sum(map(len, each)) for each in runs], dtype=dtype, device="meta"))

        def read() -> Tensor:
            self._checkpoint.let_go()
            if (weight := self._quantized(path, match)) is not None:
                return weight.widened(dtype)
            pieces, axis = own_pieces(self._stored(name, match), self._split(name), self._shard)
            return _joined(pieces, axis, dtype, may_share=not self._checkpoint.is_borrowed)

        if self._checkpoint.is_borrowed and self._device.options.disk_offload:
            read = functools.cache(read)  # every step reads it again, and must get what the first read got
        return Waiting(model.get_submodule(path), read, match.place, runs)

    def _as_module(
        self, model: Module, path: str, weight: QuantizedWeight, matches: dict[str, Match]
    ) -> nn.Module | None:
        """None for a layer that must hold a plain weight."""
        role, device = self._layers[path].role, self._device
        if role is Role.EMBEDDING and weight.rows == 1 and weight.order is None and weight.row_scales is None:
            return QuantizedEmbedding(weight, device.dtype, device.torch_device)
        if role in (Role.EMBEDDING, Role.PLAIN):
            return None
        name = f"{path}.bias"
        bias = self._own(model, name, matches.pop(name)) if name in matches else None
        layer = device.quantized_linear(weight, bias)
        rows, columns = own_runs(self._layers[path].shape, self._splits.get(path), self._shard)
        vars(layer)["plain_shape"] = sum(map(len, rows)), sum(map(len, columns))  # its groups may be padded
        return layer

    def _quantized(self, path: str, match: Match) -> QuantizedWeight | None:
        form, layer = self._form, self._layers.get(path)
        if layer is None:
            return None
        rows, columns = own_runs(layer.shape, self._splits.get(path), self._shard)
        if isinstance(form, StoredFormat) and match.quantized is not None:
            return read_quantized(form, match.quantized, rows, columns)
        if not isinstance(form, Rounding) or form.scheme(layer) is None:
            return None
        # Whole rows are rounded, so that any count of ranks gets the same model.
        whole = self._stored(f"{path}.weight", match)  # in the stored dtype, even where it is tied
        pieces = [whole[run.start : run.stop].cpu() for run in rows]
        weight = form.round(layer, pieces[0] if len(pieces) == 1 else torch.cat(pieces))
        is_whole = columns == [range(layer.shape[1])]
        return weight if is_whole else cut(StoredWeight.of(weight), [range(weight.shape[0])], columns)

    def _plain(self, model: Module, name: str, match: Match) -> Tensor | None:
        own = self._own(model, name, match)
        if own is None:
            return None
        own = own.to(self._device.torch_device)
        # A pickle may keep two weights in one memory. An update of one must leave the other as it is.
        if own.is_cpu and self._names_by_address.setdefault(own.data_ptr(), match.place.name) != match.place.name:
            own = own.clone()
        if self._split(name) is None and name not in self._transposed and match.place.shape is None:
            self._whole[match.place.name] = own
        return own

    def _own(self, model: Module, name: str, match: Match) -> Tensor | None:
        """This rank's part of a plain tensor, if it has one."""
        is_loaded = match.place.name in self._whole
        whole = self._whole[match.place.name] if is_loaded else self._stored(name, match)
        pieces, axis = own_pieces(whole, self._split(name), self._shard)
        if not pieces:
            return None
        # A view would hold on to the file's pages around it, which quantized layers have copied.
        layer = self._layers.get(name.removesuffix(".weight"))
        may_share = self._form is None or (layer is not None and layer.role in (Role.EMBEDDING, Role.HEAD))
        if self._checkpoint.is_borrowed and not is_loaded:
            may_share = False
        return _joined(pieces, axis, self._dtype(model, name), may_share)

    def _stored(self, name: str, match: Match) -> Tensor:
        place = match.place
        stored = self._checkpoint.part(place.name, place.part)
        return stored.T if place.transposed or name in self._transposed else stored

    def _split(self, name: str) -> Split | None:
        return split_of(name, self._splits)

    def _dtype(self, model: Module, name: str) -> torch.dtype:
        return loaded_dtype(model, name, self._device)

    def _put(self, model: Module, name: str, tensor: Tensor | None) -> None:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, attribute, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
        if isinstance(module, nn.Linear) and attribute == "weight":
            module.out_features, module.in_features = module.weight.shape

    def _say_if_widening(self, model: Module) -> None:
        if self._form and (count := sum(type(module) is DequantizingLinear for module in model.modules())):
            logger.warning(
                "%d %s layers are dequantized at each step, which saves memory but not time.%s",
                count,
                self._form.name,
                " --use_hpu_graphs takes the CPU's tuned kernels."
                if self._device.name == "cpu" and not self._device.options.wants_graphs
                else "",
            )


def loaded_dtype(model: Module, name: str, device: Device) -> torch.dtype:
    """The dtype that a plain weight is rounded to as it is loaded."""
    path, _, attribute = name.rpartition(".")
    is_wide = attribute in getattr(model.get_submodule(path), "float32_names", ())
    return torch.float32 if is_wide else device.weight_dtype


def split_of(name: str, splits: Mapping[str, Split]) -> Split | None:
    """How a parameter is cut across ranks: by its own entry, or by its module's."""
    return splits.get(name) or splits.get(name.rpartition(".")[0])


def read_quantized(
    form: StoredFormat, tensors: LayerTensors, rows: list[range], columns: list[range]
) -> QuantizedWeight:
    weight = cut(form.open(tensors), [tensors.rows[run.start : run.stop] for run in rows], columns)
    if not weight.has_valid_scales():
        raise tensors.fault("weight", "has scales that are not finite, or out of their format's range")
    return replace(weight, rounds_inputs=form.rounds_inputs(tensors.layer))


def own_runs(shape: tuple[int, int], split: Split | None, shard: Shard) -> tuple[list[range], list[range]]:
    """This rank's rows and columns of a matrix."""
    runs = [[range(size)] for size in shape]
    if split is not None:
        runs[split.axis] = split.runs(shard, shape[split.axis])
    return runs[OUTPUT_AXIS], runs[INPUT_AXIS]


def own_pieces(tensor: Tensor, split: Split | None, shard: Shard) -> tuple[list[Tensor], int]:
    """Views of this rank's parts of a weight or bias, and the axis to join them on."""
    if split is None:
        return [tensor], OUTPUT_AXIS
    if split.axis == INPUT_AXIS and tensor.dim() == 1:
        return [tensor] if shard.rank == 0 else [], OUTPUT_AXIS  # the ranks' results are summed
    runs = split.runs(shard, tensor.shape[split.axis])
    return [tensor.narrow(split.axis, run.start, len(run)) for run in runs], split.axis


def _joined(pieces: list[Tensor], axis: int, dtype: torch.dtype, may_share: bool) -> Tensor:
    """One contiguous tensor, with one copy at most. A piece that is ready as it is goes on sharing its memory."""
    if may_share and len(pieces) == 1 and pieces[0].dtype == dtype and pieces[0].is_contiguous():
        return pieces[0]
    sizes, shape = [piece.shape[axis] for piece in pieces], list(pieces[0].shape)
    shape[axis] = sum(sizes)
    joined = torch.empty(shape, dtype=dtype, device=pieces[0].device)
    for target, piece in zip(joined.split(sizes, axis), pieces, strict=True):
        target.copy_(piece)
    return joined
