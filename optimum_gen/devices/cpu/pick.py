"""The Python side of pick.h."""

import torch
from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation


def pick(
    launcher: Launcher,
    logits: Tensor,
    numbers: Tensor,
    integers: Tensor,
    seen: Tensor,
    banned: Tensor,
    is_eos: Tensor,
    halves: Tensor,
    not_finite: int,
    all_banned: int,
) -> Tensor:
    """`functions.pick`, from the tensors of `functions.pack_settings`. The last two are what a faulty row gets."""
    rows, size = logits.shape
    tensors = (logits, numbers, integers, seen, banned, is_eos, halves)
    dtypes = (torch.float32, torch.float32, torch.int32, torch.bool, torch.bool, torch.bool, torch.int32)
    shapes = ((rows, size), (rows, 4), (rows, 7), (rows, size), (rows, size), (size,), (2, size))
    for tensor, dtype, shape in zip(tensors, dtypes, shapes, strict=True):
        if (tensor.dtype, tensor.shape, tensor.is_contiguous()) != (dtype, shape, True):
            raise ValueError(f"the sampler needs a dense {dtype} tensor of {shape}, not {tensor.dtype} {tensor.shape}")
    tokens = launcher.empty((rows,), torch.long)
    launcher.run(Operation("pick", (rows, size, *tensors, tokens, not_finite, all_banned), (tokens,)))
    return tokens
