"""Linear layers on packed weights: the Python side of kernels/product.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.cpu.buffers import LINE
from optimum_gen.devices.cpu.discarding import discard
from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation, dense, encode
from optimum_gen.devices.cpu.packing import BLOCK, Form, Matrix, Packer
from optimum_gen.devices.overwriting import Writer

BLOCK_BYTES = BLOCK + 16


class Matrices:
    """One matrix, or several of one shape among which each row chooses. They are numbered from `first`."""

    def __init__(self, matrices: Sequence[Matrix], launcher: Launcher, first: int = 0) -> None:
        self._matrices, self._launcher, self._first = list(matrices), launcher, first
        self.outputs, self._columns = matrices[0].outputs, max(each.padded_columns for each in matrices)
        self._fields = bytearray(b"".join(map(encode, matrices)))
        self._structs = torch.frombuffer(self._fields, dtype=torch.long)
        # Inputs that are gathered may be fewer than the columns, or more. A recording would refuse torch's max.
        orders = [each.order.numpy() for each in matrices if each.order is not None]
        self._least_inputs = max((int(order.max()) + 1 for order in orders), default=0)
        self._exact_inputs = {each.columns for each in matrices if each.order is None}
        # An odd count of cache lines, so that the rows do not compete for the same sets.
        self._row_bytes = (max(-(-_prepared_bytes(each) // LINE) for each in matrices) | 1) * LINE
        # Equal for those that can share prepared activations.
        self._preparation = (first, tuple(map(_preparation, matrices)))

    def replace(self, index: int, matrix: Matrix) -> None:
        """Put a matrix of the same shape and form in one's place. Graphs follow, since they read `_structs` anew."""
        fields = encode(matrix)
        self._fields[index * len(fields) : (index + 1) * len(fields)] = fields
        self._matrices[index] = matrix

    def can_gate(self, ups: "Matrices") -> bool:
        return (self._preparation, self.outputs) == (ups._preparation, ups.outputs)

    def multiply(self, hidden: Tensor, choices: Tensor | None = None, gating: "Gating | None" = None) -> Tensor:
        """`choices` has a number for each row of the result, and the same count of them for each row of `hidden`."""
        launcher, inputs, tokens = self._launcher, hidden.shape[-1], hidden.shape[:-1].numel()
        if inputs < self._least_inputs or self._exact_inputs - {inputs}:
            raise ValueError(f"expected {max([self._least_inputs, *self._exact_inputs])} input features, got {inputs}")
        shape = hidden.shape[:-1] if choices is None else choices.shape
        rows, output = shape.numel(), launcher.empty((*shape, self.outputs))
        if not output.numel():
            return output
        if rows % tokens or not (choices is None or (choices.dtype == torch.long and choices.is_contiguous())):
            raise ValueError(f"the choices do not fit {tokens} rows")
        which, recorder = (self._structs, choices, self._first, len(self._matrices)), launcher.recorder
        key, operations = (self._preparation, id(choices)), []
        if recorder and recorder.derived and recorder.derived[0] is hidden and recorder.derived[1] == key:
            prepared = recorder.derived[2]
        else:
            prepared = launcher.empty((rows, self._row_bytes), torch.uint8)
            arguments = (*which, dense(hidden), prepared, tokens, rows // tokens, inputs, self._row_bytes)
            operations.append(Operation("prepare", arguments, (prepared,), tokens, 0))
        work = rows * self._columns * self.outputs
        gates = (None, 0.0, 0.0) if gating is None else (gating.ups._structs, *gating.sigmoid_terms)
        fields = (*which, *gates, prepared, output, rows, self._row_bytes)
        launcher.run(*operations, Operation("multiply_matrix", fields, (output,), None, work))
        if recorder and choices is None:
            recorder.derived = hidden, key, prepared
        return output


class Gating(NamedTuple):
    """Makes a product the gate of a gated MLP: it is activated, and multiplies the product with `ups`."""

    ups: Matrices
    sigmoid_terms: tuple[float, float]  # of the activation, as activations.py has them


class PackedLinear(nn.Module):
    def __init__(self, matrix: Matrix, launcher: Launcher, packer: Packer) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.outputs, matrix.columns
        if matrix.bias is not None and matrix.bias.shape != (matrix.outputs,):
            raise ValueError(f"a bias of shape {list(matrix.bias.shape)} does not fit {matrix.outputs} outputs")
        self.packed = nn.Parameter(matrix.panels, requires_grad=False)
        self.bias = None if matrix.bias is None else nn.Parameter(dense(matrix.bias), requires_grad=False)
        self.matrix = matrix._replace(bias=self.bias)
        self._packer = packer
        self.places: list[tuple[Matrices, int]] = []  # every set that holds its matrix, and its index there
        self._alone = matrices_of([self], launcher)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._alone.multiply(hidden)

    def fuses_with(self, up: nn.Module, activation: Any) -> bool:
        return type(up) is PackedLinear and hasattr(activation, "sigmoid_terms") and self._alone.can_gate(up._alone)

    def gated(self, up: "PackedLinear", activation: Any, hidden: Tensor) -> Tensor:
        """`activation(self(hidden)) * up(hidden)`, with the same bits."""
        return self._alone.multiply(hidden, gating=Gating(up._alone, activation.sigmoid_terms))

    def weight_writer(self, name: str) -> Writer | None:
        return self.pack_again if name == "weight" else None

    def pack_again(self, weight: Tensor) -> None:
        """Into new memory, since the size of a packed weight may depend on its values."""
        old = self.matrix
        self.matrix = self._packer.plain(weight.cpu(), self.bias)
        self.packed = nn.Parameter(self.matrix.panels, requires_grad=False)
        for matrices, index in self.places:
            matrices.replace(index, self.matrix)
        discard(old.panels)  # its arena stays mapped for as long as it holds any other weight


def matrices_of(linears: Sequence[PackedLinear], launcher: Launcher, first: int = 0) -> Matrices:
    """The layers' matrices as one set, which follows a layer when that is packed again."""
    matrices = Matrices([linear.matrix for linear in linears], launcher, first)
    for index, linear in enumerate(linears):
        linear.places.append((matrices, index))
    return matrices


def _prepared_bytes(matrix: Matrix) -> int:
    if matrix.form == Form.BLOCKS:
        return matrix.padded_columns // BLOCK * 3 // 2 * BLOCK_BYTES  # up to half of the blocks get a second
    return -(-matrix.padded_columns // 16) * 16 * (2 if matrix.form == Form.HALVES else 4)


def _preparation(matrix: Matrix) -> tuple[int, ...]:
    groups = (matrix.group, matrix.padded_group) if matrix.padded_columns != matrix.columns else ()
    return matrix.form, matrix.codec, id(matrix.order), matrix.padded_columns, *groups
