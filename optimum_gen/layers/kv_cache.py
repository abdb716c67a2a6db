"""The modules through which an attention layer writes its keys and values, and gets its context back."""

import torch
from torch import Tensor, nn

from optimum_gen.layers.step import Step


class PlainCache(nn.Module):
    """Writes and reads one buffer. FP8 leaves this class alone, so other layers can read the buffer too."""

    def allocate(self, inp_seq_len: int, dtype: torch.dtype, device: torch.device, shape: tuple[int, int]) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def update(self, prev: Tensor, cur: Tensor, dim: int, idx: Step, inp_seq_len: int) -> Tensor:
        """Write `cur` into the flat buffer `prev`, and return what is attended."""
        # Gaudi writes in place only on a base tensor.
        prev.index_copy_(dim, idx.attention.write_rows, cur.to(prev.dtype))
        return idx.attention.context(prev, idx)

    def forward(self, prev: Tensor, cur: Tensor, dim: int, idx: Step, inp_seq_len: int) -> Tensor:
        return self.update(prev, cur, dim, idx, inp_seq_len)


class KVCache(PlainCache):
    """A `PlainCache` that FP8 may quantize.

    Intel Neural Compressor finds this class by its name and calls its methods, hence their unused arguments.
    """

    def get_shape(self) -> None:
        """The buffers belong to a `Cache`, so this module has no shape of its own."""
