"""Runs the vision encoder, and brings its features to the steps that prefill an image's tokens."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optimum_gen.engine.batch import Batch, Work
from optimum_gen.engine.image_positions import last_keys, rotary_position, tokens_within
from optimum_gen.engine.programs import Programs
from optimum_gen.engine.shapes import Shape
from optimum_gen.engine.shapes.program_list import encoder_name
from optimum_gen.files.recent import RecentValues
from optimum_gen.layers.backends import Columns, padded_rows
from optimum_gen.layers.step import ImageRows
from optimum_gen.loading.vision import VisionEncoder
from optimum_gen.model.family import Architecture
from optimum_gen.model.vision import Patches
from optimum_gen.request import PromptImage

KEPT_FEATURES = 512 << 20  # bytes, on the host
AXES = 3  # of M-RoPE


class ImageRunner:
    """A piece of an image is encoded when a chunk first needs it, so one that the prefix cache covers never is.

    A step without image tokens runs the graph that it would run in a model without an encoder.
    """

    def __init__(self, encoder: VisionEncoder, architecture: Architecture, programs: Programs) -> None:
        self._vision, self._encode = encoder.vision, encoder.encode
        self._programs, self._device = programs, programs.device
        self._features = RecentValues[Tensor](KEPT_FEATURES, lambda features: features.nbytes)
        self._buffers: dict[int, Tensor] = {}  # by a step's count of tokens. Graphs of equal size share one
        self._axes: Tensor | None = None  # under M-RoPE, the axis that each rotated feature turns with
        if rotary_axes := self._vision.family.rotary_axes:
            rope = next(kind.rope for kind in architecture.layers if kind.rope)
            axes = rotary_axes(self._vision.config, len(rope.frequencies))
            self._axes = torch.tensor(axes).repeat(2).to(self._device.torch_device)

    def warm_up(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            self._run_encoder(self._vision.filler(size), 0, size)

    def forget_features(self) -> None:
        self._features.clear()

    def send_features(self, batch: Batch) -> None:
        """Fill the step's buffer with the features of its image tokens, and with zeros for its text."""
        shape, device = batch.shape, self._device
        features = torch.zeros(shape.rows, shape.query_len, self._vision.feature_size, dtype=device.dtype)
        for row, work in batch.rows.items():
            for image in work.request.images:
                self._fill(features[row], work, image)
        count = shape.rows * shape.query_len
        if count not in self._buffers:
            self._buffers[count] = torch.empty_like(features.flatten(0, 1), device=device.torch_device)
        self._buffers[count].copy_(features.flatten(0, 1))
        device.flush()

    def columns(self, batch: Batch) -> Columns:
        shape, columns = batch.shape, Columns()
        works = [batch.rows.get(row) for row in range(shape.rows)]
        if self._axes is not None:
            places = [_rotary_positions(work) if work else [] for work in works]
            by_axis = [[[place[axis] for place in row] for row in places] for axis in range(_axis_count(shape))]
            columns["rotary_positions"] = padded_rows(itertools.chain(*by_axis), shape.query_len)
        if shape.has_images:
            columns["is_image"] = padded_rows([_is_image(work) if work else [] for work in works], shape.query_len, 0)
        if shape.has_images and self._vision.family.is_two_way:
            keys = [last_keys(work.request.images, work.start, work.stop) if work else [] for work in works]
            columns["last_keys"] = padded_rows(keys, shape.query_len)
        return columns

    def step_fields(self, shape: Shape, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """What `columns` and `send_features` add to a `Step`. It runs on the device."""
        size = (shape.rows, shape.query_len)
        fields: dict[str, Any] = {name: inputs[name].view(size) for name in ("last_keys",) if name in inputs}
        if self._axes is not None and shape.has_images:
            by_axis = inputs["rotary_positions"].view(AXES, *size)
            fields["rotary_positions"] = by_axis.index_select(0, self._axes).permute(1, 2, 0)
        elif self._axes is not None:
            fields["rotary_positions"] = inputs["rotary_positions"].view(size)
        if shape.has_images:
            features = self._buffers[shape.rows * shape.query_len].view(*size, -1)
            depths = features.split(self._vision.config.text_config.hidden_size, dim=-1)
            fields["images"] = ImageRows(inputs["is_image"].view(*size, 1) != 0, depths)
        return fields

    def _fill(self, row: Tensor, work: Work, image: PromptImage) -> None:
        wanted = tokens_within(image, work.start, work.stop)
        for piece, group in itertools.groupby(wanted, lambda index: index // image.piece_tokens):
            indices = list(group)
            places = [image.positions[index] - work.start for index in indices]
            first = indices[0] % image.piece_tokens
            row[places] = self._features_of(image, piece, work.request.salt)[first : first + len(indices)]

    def _features_of(self, image: PromptImage, piece: int, salt: str) -> Tensor:
        def encode() -> Tensor:
            size = image.encoder_size if self._device.builds_per_shape else image.piece_tokens
            return self._run_encoder(self._vision.patches(image.file, image.digest), piece, size)

        return self._features.get((salt, image.digest, piece), encode)

    def _run_encoder(self, patches: Patches, piece: int, size: int) -> Tensor:
        """The piece's features on the host, with those of its padding."""
        device, encode = self._device, self._encode
        inputs = self._vision.encoder_inputs(patches, piece, size, device.dtype)
        names = list(inputs)

        def program(*tensors: Tensor) -> Tensor:
            return encode(dict(zip(names, tensors, strict=True)))

        if device.builds_per_shape:
            capture = device.should_capture(False, size)
            features = self._programs.run(encoder_name(size), program, *inputs.values(), capture=capture)
        else:  # a program for each exact size would keep its inputs for ever
            features = program(*(each.to(device.torch_device) for each in inputs.values()))
        return features.to("cpu", copy=True)


def _axis_count(shape: Shape) -> int:
    """The axes differ only inside an image."""
    return AXES if shape.has_images else 1


def _rotary_positions(work: Work) -> list[tuple[int, int, int]]:
    return [rotary_position(work.request.images, position) for position in range(work.start, work.stop)]


def _is_image(work: Work) -> list[int]:
    flags = [0] * len(work.tokens)
    for image in work.request.images:
        for index in tokens_within(image, work.start, work.stop):
            flags[image.positions[index] - work.start] = 1
    return flags
