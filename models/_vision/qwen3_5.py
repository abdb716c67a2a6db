"""Qwen3.5: Qwen3-VL's encoder, with features from its last layer only."""

from dataclasses import replace
from functools import partial

from . import qwen3_vl

FAMILY = replace(
    qwen3_vl.FAMILY, rotary_axes=partial(qwen3_vl.rotary_axes, default=(11, 11, 10)), depths=lambda config: 1
)
