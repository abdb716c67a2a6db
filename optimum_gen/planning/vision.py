"""What a vision encoder adds to a run's memory."""

import dataclasses
from collections.abc import Sequence

import torch

from optimum_gen.devices.base import Device
from optimum_gen.loading.vision import Vision
from optimum_gen.options import Options
from optimum_gen.planning.footprint import Footprint

FEATURE_BUFFERS = 6  # steps of each size have one, and together they hold at most so many of the longest chunk


def with_vision(footprints: Sequence[Footprint], vision: Vision | None, options: Options) -> list[Footprint]:
    """The footprints with the encoder, which is whole on every rank, and the buffers for its features."""
    if vision is None:
        return list(footprints)
    buffers = FEATURE_BUFFERS * (options.prefill_chunk or Device.default_prefill_chunk) * vision.feature_size
    size = (vision.weight_count() + buffers) * getattr(torch, options.precision).itemsize
    return [
        dataclasses.replace(own, weights=own.weights + size, weights_while_loading=own.weights_while_loading + size)
        for own in footprints
    ]
