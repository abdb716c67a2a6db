"""The vendor's peak figures for each card."""

from typing import NamedTuple

GIB = 1024**3


class Card(NamedTuple):
    memory: int  # bytes
    bandwidth: float  # bytes a second
    bf16_flops: float
    fp8_flops: float


CARDS = {
    "gaudi2": Card(96 * GIB, 2.46e12, 432e12, 865e12),  # the FP8 peak is unconfirmed
    "gaudi3": Card(128 * GIB, 3.67e12, 1835e12, 1835e12),
}
