"""Sampling noise as a pure function of (seed, token index, token id).

A device's own generator is no use: a graph replay redraws it, and its stream depends on the batch. This one is a
small Feistel network on 15-bit halves, so every product fits the 32-bit integers of Gaudi's lazy mode.
"""

import hashlib
import struct

import torch
from torch import Tensor

HALF_BITS = 15
HALF_MASK = (1 << HALF_BITS) - 1
MULTIPLIERS = (40503, 52429, 47989, 60493)  # odd, and below 2**16
ROUNDS = len(MULTIPLIERS)
SERIES_LIMIT = 2**-6


def token_halves(vocab_size: int) -> Tensor:
    """Two fixed random numbers per token id: [2, vocabulary]."""
    data = bytearray(hashlib.shake_128(b"optimum_gen token noise").digest(4 * vocab_size))
    return (torch.frombuffer(data, dtype=torch.int16).int() & HALF_MASK).view(-1, 2).T.contiguous()


def round_keys(seed: int, index: int) -> list[int]:
    """The keys for a sequence's token number `index`."""
    digest = hashlib.shake_128(f"{seed} {index}".encode()).digest(2 * ROUNDS)
    return [key & HALF_MASK for key in struct.unpack(f"<{ROUNDS}H", digest)]


def gumbel(halves: Tensor, keys: Tensor) -> Tensor:
    """Standard Gumbel noise [rows, vocabulary] for `keys` [rows, ROUNDS]."""
    left, right = halves[0], halves[1]
    for index, multiplier in enumerate(MULTIPLIERS):
        scrambled = ((right ^ keys[:, index : index + 1]) * multiplier >> 8) & HALF_MASK
        left, right = right, left ^ scrambled
    uniform = ((right * (HALF_MASK + 1) + left).float() + 0.5) / (1 << 2 * HALF_BITS)
    # Small uniforms, where float32 is finest, become the large noise that decides a draw.
    return -torch.log(_exponential(uniform.clamp(max=1 - 2**-24)))


def _exponential(uniform: Tensor) -> Tensor:
    """-log(1 - uniform). Near zero it is a series, since a card's log1p is not known to be accurate there."""
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return torch.where(uniform < SERIES_LIMIT, series, -torch.log(1 - uniform))
