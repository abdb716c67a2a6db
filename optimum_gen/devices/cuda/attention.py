"""torch's fused attention, called in a form for which it has a kernel. In any other it would build all the scores."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is the fastest, but plans each new shape for as long as many steps take. Decoding has few shapes, and a long
# chunk of a prompt earns that time back. The widths between these two have many shapes and little to gain.
WIDEST_DECODE, LONG_CHUNK = 16, 1024
WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """As `Kernels.attention`."""
    (rows, heads, width, _), kv_heads, is_causal = query.shape, key.shape[1], mask is None
    if not WIDEST_DECODE < width < LONG_CHUNK and _cudnn_takes(query, key, value, mask):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True
            )

    # The kernel that takes masks and float32 wants as many heads of keys as of queries.
    if width == 1 and mask is not None:  # so the heads of a group become queries of one head, and nothing is copied
        query = query.reshape(rows, kv_heads, heads // kv_heads, -1)
        mask = mask if mask.shape[1] == 1 else mask.reshape(*query.shape[:3], -1)
    elif heads > kv_heads:
        key, value = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (key, value))
    with sdpa_kernel(WITHOUT_PLANS):
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    return mixed.reshape(rows, heads, width, -1)


def _cudnn_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Only on the GPUs on which torch itself prefers it."""
    if not query.is_cuda or torch.cuda.get_device_capability()[0] < 9:
        return False
    call = torch.backends.cuda.SDPAParams(query, key, value, mask, 0.0, mask is None, True)
    return torch.backends.cuda.can_use_cudnn_attention(call)
