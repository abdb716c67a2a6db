"""What a quantized format must say, and what it is given to say it with."""

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.errors import InputError, require_integer
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.parallel.plan import Stored

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
USE_ORIGINAL = "Use the original checkpoint, which --quantize can shrink."


class Role(Enum):
    PROJECTION = auto()
    EXPERT = auto()
    HEAD = auto()
    EMBEDDING = auto()
    PLAIN = auto()  # a router, or a layer whose weight others read. It is dequantized while loading


class Layer(NamedTuple):
    """A weight matrix of the whole model."""

    names: tuple[str, ...]  # what a config may call it
    shape: tuple[int, int]
    role: Role

    @property
    def spellings(self) -> list[str]:
        """With the names that it has inside a multimodal model."""
        wrapped = [
            (f"language_model.{name}", name.replace("model.", "model.language_model.", 1)) for name in self.names
        ]
        return [*self.names, *(name for pair in wrapped for name in pair)]

    def is_among(self, entries: Iterable[str]) -> bool:
        """Whether an entry, in which `*` is any name, spells whole parts of one of its names."""
        entries = tuple(entries)
        return bool(entries and _any_of(entries).search(" ".join(f".{name}." for name in self.spellings)))


@functools.lru_cache(maxsize=8)
def _any_of(entries: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(f".{entry}.").replace(r"\*", "[^.]*") for entry in entries))


class Scheme(NamedTuple):
    """How a layer is held once loaded, as far as a config tells."""

    bits: int
    group: int | None = None  # by default all inputs
    rows: int = 1
    scale_size: int = 4  # in bytes
    has_zeros: bool = False
    has_table: bool = False
    is_reordered: bool = False
    has_row_scales: bool = False


@dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """A whole layer in a checkpoint. The fields are those of `QuantizedWeight`, but codes are read when asked for."""

    shape: tuple[int, int]
    bits: int
    codes: Callable[[slice, slice], Tensor]  # of some rows, and of columns that start at a multiple of 16
    scales: Tensor
    group: int
    rows: int = 1
    zeros: Tensor | int = 0
    table: Tensor | None = None
    row_scales: Tensor | None = None
    groups: Tensor | None = None  # [I]: each input's group, if they are shuffled

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "StoredWeight":
        shared = {name: getattr(weight, name) for name in ("scales", "group", "rows", "zeros", "table", "row_scales")}
        return cls(shape=weight.shape, bits=weight.bits, codes=windows(weight.codes, weight.bits), **shared)


def windows(codes: Tensor, bits: int) -> Callable[[slice, slice], Tensor]:
    """`StoredWeight.codes` for a matrix whose rows are packed in order, with `bits` to a code."""
    each = codes.element_size() * 8 // bits
    return lambda rows, columns: codes[rows, columns.start // each : -(-columns.stop // each)]


class LayerTensors:
    """The tensors that a checkpoint keeps at one place, by the last part of their names."""

    def __init__(self, checkpoint: Checkpoint, place: Stored, layer: Layer) -> None:
        self._checkpoint, self._place, self.role = checkpoint, place, layer.role
        self.path, self.shape = place.name.removesuffix(".weight"), layer.shape
        self.rows = range(layer.shape[0])  # the layer's own, in the matrix at this place
        self._stack = place.shape[:1] if place.shape else ()
        if place.shape:
            outputs, inputs = place.shape[:0:-1] if place.transposed else place.shape[1:]
            parts = (*place.part, slice(None), slice(None))
            own = parts[2 if place.transposed else 1]
            assert isinstance(own, slice)
            self.shape, self.rows = (outputs, inputs), range(outputs)[own]
        self.taken: set[str] = set()

    @property
    def layer(self) -> Layer:
        return Layer((self.path,), self.shape, self.role)

    def __contains__(self, field: str) -> bool:
        return self.name(field) in self._checkpoint

    def name(self, field: str) -> str:
        if self.path != self._place.name:
            return f"{self.path}.{field}"
        return self.path if field == "weight" else f"{self.path}_{field.removeprefix('weight_')}"

    def first(self, *fields: str) -> str:
        """The spelling that is stored, or else the first."""
        return next((field for field in fields if field in self), fields[0])

    def dtype(self, field: str) -> torch.dtype | None:
        return self._checkpoint.stored(self.name(field)).dtype if field in self else None

    def take(self, field: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """A view of a tensor that must be there, in one of these dtypes and, if any are given, shapes."""
        name = self.name(field)
        if name not in self._checkpoint:
            raise InputError(f"{self._checkpoint.origin} lacks {name}, which its quantization_config calls for.")
        tensor, shapes = self._checkpoint.stored(name), tuple(self._stack + shape for shape in shapes)
        if tensor.is_meta:
            raise self.fault(field, "holds no data: it is on the meta device")
        if tensor.dtype not in dtypes:
            raise self.fault(field, f"is {tensor.dtype}, but its quantization_config calls for {next(iter(dtypes))}")
        if shapes and tensor.shape not in shapes:
            raise self.fault(field, f"has shape {list(tensor.shape)}, but its config calls for {list(shapes[0])}")
        self.taken.add(name)
        return tensor[self._place.part[0]] if self._stack else tensor

    def pass_over(self, *fields: str) -> None:
        """For what only serves to round activations, which changes no weight."""
        self.taken.update(map(self.name, fields))

    def fault(self, field: str, problem: str) -> InputError:
        return InputError(f"{self.name(field)} in {self._checkpoint.origin} {problem}.")


class WeightFormat(ABC):
    name: str

    @property
    @abstractmethod
    def schemes(self) -> Iterable[Scheme]:
        """All that its layers may have."""

    @abstractmethod
    def scheme(self, layer: Layer) -> Scheme | None:
        """From the config alone. None for a layer that stays plain."""

    @property
    def width_unit(self) -> int:
        """Ranks share a width in runs of this many features, so that none cuts a group or a block."""
        units = (math.lcm(each.group or (8 if each.bits == 4 else 1), each.rows) for each in self.schemes)
        return math.lcm(*units)


class StoredFormat(WeightFormat):
    """One that a checkpoint names in its `quantization_config`."""

    reads_transposed_stacks: ClassVar[bool] = False

    def prepare(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        """Give `model` the modules that this checkpoint has beside those of the original."""

    def rounds_inputs(self, layer: Layer) -> bool:
        """Whether the checkpoint was made to run with this layer's inputs rounded to FP8."""
        return False

    @abstractmethod
    def holds(self, tensors: LayerTensors) -> bool:
        """Whether this layer is quantized. Its tensors tell that more surely than a config's lists of names."""

    @abstractmethod
    def open(self, tensors: LayerTensors) -> StoredWeight:
        """Checks the tensors, and reads no codes yet."""


class Rounding(WeightFormat):
    """One that is made while a plain checkpoint loads."""

    @abstractmethod
    def round(self, layer: Layer, rows: Tensor) -> QuantizedWeight:
        """Some whole rows of a layer. A row's result must not depend on the others, so that any ranks get the same."""


class Fields:
    """A part of a `quantization_config`, whose faults are told by name."""

    def __init__(self, values: Any, where: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{where} must be a JSON object; got {values!r:.60}.")
        self.values, self.where = values, where

    def get(self, *names: str, default: Any = None) -> Any:
        return next((self.values[name] for name in names if self.values.get(name) is not None), default)

    def choice(self, name: str, allowed: Collection[Any], default: Any = None, also: Iterable[str] = ()) -> Any:
        value = self.get(name, *also, default=default)
        value = getattr(value, "value", value)  # a loaded model's config holds enums
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            known = ", ".join(repr(each) for each in allowed if each is not None) or "none"
            raise InputError(
                f"{self.where} has {name}={value!r:.60}, which is not supported. Supported: {known}. {USE_ORIGINAL}"
            )
        return value

    def flag(self, name: str, default: bool) -> bool:
        return self.choice(name, (False, True), default)

    def group(self, *names: str, default: int | None = None) -> int | None:
        """A group's size, or None for all inputs."""
        size = self.get(*names, default=default)
        if size == -1:
            return None
        require_integer(f"{names[0]} in {self.where}", size, least=1)
        return size

    def block(self, name: str) -> tuple[int, int]:
        block = self.get(name)
        if not isinstance(block, list | tuple) or len(block) != 2:
            raise InputError(f"{name} in {self.where} must be two sizes; got {block!r:.60}.")
        for size in block:
            require_integer(f"{name} in {self.where}", size, least=1)
        return block[0], block[1]

    def names(self, *names: str) -> list[str]:
        listed = self.get(*names, default=[])
        if not isinstance(listed, list | tuple) or not all(isinstance(each, str) for each in listed):
            raise InputError(f"{names[0]} in {self.where} must be a list of names; got {listed!r:.60}.")
        return list(listed)

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise InputError(f"{self.where} has the pattern {text!r:.60}, which is not valid: {error}.") from error

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.get(name):
                raise InputError(f"{self.where} sets {name}, which is not supported. {USE_ORIGINAL}")
