"""The Python side of kernels/recurrence.h."""

from collections.abc import Sequence

from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation, dense, is_dense


def advance_states(
    launcher: Launcher, states: Tensor, reads: Tensor, writes: Tensor, terms: Sequence[Tensor], corrects: bool
) -> Tensor:
    """`scan`, from rows `reads` of the flat `states` to rows `writes`. Returns [R, T, heads, V].

    `terms` are queries and keys [R, T, groups, K], values [R, T, heads, V], and rates and log decays [R, T, heads, 1].
    """
    (rows, width, groups, key_size), (_, _, heads, value_size) = terms[0].shape, terms[2].shape
    sizes = ((groups, key_size), (groups, key_size), (heads, value_size), (heads, 1), (heads, 1))
    if (
        [each.shape for each in terms] != [(rows, width, *each) for each in sizes]
        or heads % groups
        or not (is_dense(states) and states.shape[1] == heads * key_size * value_size)
        or not reads.shape == writes.shape == (rows,)
    ):
        raise ValueError(f"states of {states.shape} do not fit {len(reads)} rows of {[each.shape for each in terms]}")
    output = launcher.empty(terms[2].shape)
    tensors = [states, reads.contiguous(), writes.contiguous(), *map(dense, terms), output]
    counts = [len(states), rows, width, heads, groups, key_size, value_size, corrects]
    launcher.run(Operation("advance_states", [*tensors, *counts], (states, output), None, output.numel() * key_size))
    return output


def convolve(launcher: Launcher, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `Kernels.convolve`."""
    (rows, length, channels), taps = window.shape, weight.shape[-1]
    if weight.shape != (channels, taps) or length < taps or not (bias is None or bias.shape == (channels,)):
        raise ValueError(f"a convolution of {list(weight.shape)} does not fit inputs of {list(window.shape)}")
    output = launcher.empty((rows, length - taps + 1, channels))
    tensors = (dense(window), dense(weight), None if bias is None else dense(bias), output)
    launcher.run(Operation("convolve", (*tensors, *output.shape, taps), (output,), None, output.numel() * 4 * taps))
    return output
