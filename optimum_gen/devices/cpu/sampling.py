"""The Python side of kernels/pick.h and logits.h. Each method does what its namesake in sampling/functions.py does."""

import torch
from torch import Tensor

from optimum_gen.devices.cpu.launcher import Launcher
from optimum_gen.devices.cpu.operations import Operation, dense


class NativeSampling:
    """The sampler's kernels. `not_finite` and `all_banned` are what a faulty row gets in place of a token."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def pick(
        self,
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
        """`numbers` and `integers` come from `functions.pack_settings`."""
        rows, size = logits.shape
        tensors = (
            _checked(logits, torch.float32, rows, size),
            _checked(numbers, torch.float32, rows, 4),
            _checked(integers, torch.int32, rows, 7),
            _checked(seen, torch.bool, rows, size),
            _checked(banned, torch.bool, rows, size),
            _checked(is_eos, torch.bool, size),
            _checked(halves, torch.int32, 2, size),
        )
        tokens = self._launcher.empty((rows,), torch.long)
        self._launcher.run(Operation("pick", (rows, size, *tensors, tokens, not_finite, all_banned), (tokens,)))
        return tokens

    def likeliest_allowed(self, logits: Tensor, banned: Tensor, not_finite: int, all_banned: int) -> Tensor:
        rows, size = logits.shape
        tokens = self._launcher.empty((rows,), torch.long)
        arguments = (
            rows,
            size,
            dense(logits),
            _checked(banned, torch.bool, rows, size),
            tokens,
            not_finite,
            all_banned,
        )
        self._launcher.run(Operation("likeliest_allowed", arguments, (tokens,), None, rows * size))
        return tokens

    def describe(self, logits: Tensor, tokens: Tensor, most: int) -> Tensor:
        rows, size = logits.shape
        count = min(most, size)
        output = self._launcher.empty((rows, 2 + 2 * count))
        arguments = (rows, size, dense(logits), _checked(tokens.contiguous(), torch.long, rows), output, count)
        self._launcher.run(Operation("describe", arguments, (output,), None, rows * size))
        return output

    def apply_penalties(
        self, logits: Tensor, numbers: Tensor, table_rows: Tensor, seen: Tensor, counts: Tensor, biases: Tensor
    ) -> Tensor:
        (rows, size), limit = logits.shape, len(seen)
        unpenalized = self._launcher.empty(logits.shape)
        tensors = (
            _checked(logits, torch.float32, rows, size),
            unpenalized,
            _checked(numbers, torch.float32, rows, 3),
            _checked(table_rows, torch.long, rows),
            _checked(seen, torch.bool, limit, size),
            _checked(counts, torch.int32, limit, size),
            _checked(biases, torch.float32, limit, size),
        )
        self._launcher.run(Operation("penalize", (rows, size, *tensors, limit), tensors[:2], None, rows * size))
        return unpenalized


def _checked(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    if (tensor.dtype, tensor.shape, tensor.is_contiguous()) != (dtype, shape, True):
        raise ValueError(f"the sampler needs a dense {dtype} tensor of {shape}, not {tensor.dtype} {tensor.shape}")
    return tensor
