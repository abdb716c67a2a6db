"""Fields in int32 words, the first in the lowest bits, and the grids of scales that several formats share."""

from collections.abc import Callable

import torch
from torch import Tensor

from optimum_gen.devices.quantized import pack_nibbles
from optimum_gen.loading.formats.base import FLOATS, LayerTensors, Scheme, windows

WORDS = (torch.int32,)


def count(size: int, run: int) -> int:
    """How many runs cover `size`."""
    return -(-size // run)


def words(size: int, bits: int) -> int:
    return count(size * bits, 32)


def as_bytes(packed: Tensor) -> Tensor:
    return packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The fields along the last axis, as uint8."""
    stored = as_bytes(packed)
    return torch.stack([(stored >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1).flatten(-2)


def held(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields as int8. Those of 8 bits move down by 128, codes and zeros alike."""
    return (fields ^ 128 if bits == 8 else fields).view(torch.int8)


def middle(bits: int) -> int:
    """The zero of a symmetric format, as it is held."""
    return 0 if bits == 8 else 2 ** (bits - 1)


def codes_along_inputs(packed: Tensor, bits: int) -> Callable[[slice, slice], Tensor]:
    """`StoredWeight.codes` for unsigned fields in words [O, I * bits / 32]."""
    window = windows(packed, bits)

    def codes(rows: slice, columns: slice) -> Tensor:
        stored, width = as_bytes(window(rows, columns)), columns.stop - columns.start
        if bits == 8:
            return held(stored[:, :width], bits)
        return (stored if bits == 4 else pack_nibbles(unpack(stored, bits)))[:, : width // 2]

    return codes


def grid(tensors: LayerTensors, scheme: Scheme) -> tuple[int, int]:
    """The shape of a layer's scales."""
    outputs, inputs = tensors.shape
    return count(outputs, scheme.rows), count(inputs, scheme.group or inputs)


def take_grid(
    tensors: LayerTensors, field: str, scheme: Scheme, dtypes: tuple[torch.dtype, ...] = FLOATS, *, single: bool = False
) -> Tensor:
    """Scales or zeros. One for the whole tensor, which `single` allows, is repeated for each row."""
    shape = grid(tensors, scheme)
    shapes = [shape, shape[:1]] if shape[1] == 1 else [shape]
    taken = tensors.take(field, dtypes, *shapes, *([(), (1,), (1, 1)] if single else []))
    return taken.reshape(-1, shape[1]).expand(shape)


def powers_of_two(exponents: Tensor) -> Tensor:
    """A byte e means 2 ** (e - 127), and 255 is NaN."""
    return exponents.view(torch.float8_e8m0fnu).float()


def take_groups(tensors: LayerTensors, field: str, scheme: Scheme) -> Tensor | None:
    """Each input's group, or None if they are in order."""
    if field not in tensors and not scheme.is_reordered:
        return None
    inputs = tensors.shape[1]
    groups = tensors.take(field, (torch.int32, torch.int64), (inputs,)).long()
    if groups.min() < 0 or groups.max() >= grid(tensors, scheme)[1]:
        raise tensors.fault(field, "names a group that has no scale")
    return None if torch.equal(groups, torch.arange(inputs) // (scheme.group or inputs)) else groups
