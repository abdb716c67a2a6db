"""The part of a multimodal checkpoint that reads images: its settings, its image processor and its weights."""

import copy
import functools
import importlib
import importlib.util
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError, first_line
from optimum_gen.extras import install_command
from optimum_gen.files.images import decode
from optimum_gen.files.recent import RecentValues
from optimum_gen.layers.vision import Tables
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.files import ModelFiles
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Module
from optimum_gen.model.vision import Patches, VisionFamily
from optimum_gen.options import Options
from optimum_gen.request import ImageLoad

NEEDS_TRANSFORMERS = (5, 27)
KEPT_PATCHES = 256 << 20  # bytes
KEPT_GRIDS = 1 << 16
SMALLEST_ENCODER = 64  # tokens
# Checkpoints keep these modules under `model.` or not, and older ones have one more level in SigLIP.
OPTIONAL_LEVELS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


class UnusableWeightsError(InputError):
    """A checkpoint's vision encoder cannot be loaded."""


class Grid(NamedTuple):
    """As much of an image's `Patches` as decides its tokens."""

    rows: int
    columns: int
    pieces: int
    piece_tokens: int


class Vision:
    """How a model reads images. It needs no weights, and threads may share it."""

    def __init__(self, family: VisionFamily, config: Config, processor: Any, options: Options) -> None:
        self.family, self.config, self.options, self._processor = family, config, options, processor
        self.most_tokens = family.most_tokens(config, processor)
        self.feature_size: int = family.depths(config) * config.text_config.hidden_size
        self._patches = RecentValues[Patches](KEPT_PATCHES, lambda patches: patches.values.nbytes)
        self._grids = RecentValues[Grid](KEPT_GRIDS, lambda grid: 1)

    def grid(self, file: bytes, digest: bytes) -> Grid:
        """Decodes an image the first time that it is seen, and so refuses a broken one."""

        def measure() -> Grid:
            values, rows, columns = self.patches(file, digest)
            tokens = values.shape[1] // self.family.patches_per_token(self.config)
            if self.family.has_one_size and tokens != self.most_tokens:
                raise InputError("the model's image processor gives it another size than the model's config has.")
            return Grid(rows, columns, len(values), tokens)

        return self._grids.get(digest, measure)

    def patches(self, file: bytes, digest: bytes) -> Patches:
        return self._patches.get(digest, lambda: self._cut(file))

    def encoder_size(self, tokens: int) -> int:
        """What a piece is padded to where each shape costs a graph: 64, 128, 256, 384, 512, 768 tokens and so on."""
        if self.family.has_one_size:
            return tokens
        power = max(1 << (tokens - 1).bit_length(), SMALLEST_ENCODER)
        halfway = power * 3 // 4
        return halfway if halfway > 4 * SMALLEST_ENCODER and tokens <= halfway else power

    def any_images(self, max_length: int) -> ImageLoad:
        """What any images in sequences of this length can reach."""
        if self.family.has_one_size:
            return ImageLoad([self.most_tokens], self.family.is_two_way)
        counts = range(1, min(self.most_tokens, max_length) + 1)
        return ImageLoad(sorted(set(map(self.encoder_size, counts))), self.family.is_two_way)

    def encoder_inputs(self, patches: Patches, piece: int, tokens: int, dtype: torch.dtype) -> Tables:
        """One piece's inputs on the host, padded with zeros to `tokens`."""
        values = self._normalized(patches.values[piece]).to(dtype)
        tables = {"patches": values, "is_real": torch.ones(len(values), dtype=torch.long)}
        tables |= self.family.tables(self.config, patches.rows, patches.columns)
        padding = tokens * self.family.patches_per_token(self.config) - len(values)
        return {name: torch.cat((each, each.new_zeros(padding, *each.shape[1:]))) for name, each in tables.items()}

    def filler(self, tokens: int) -> Patches:
        """A black piece of so many tokens, for warm-up."""
        features = next(each for each in self.skeleton.modules() if _is_convolution(each)).weight[0].numel()
        count = tokens * self.family.patches_per_token(self.config)
        return Patches(torch.zeros(1, count, features, dtype=torch.uint8), 1, tokens)

    @functools.cached_property
    def skeleton(self) -> Module:
        """transformers' modules for images, without weights."""
        with torch.device("meta"):
            whole = transformers.AutoModel.from_config(copy.deepcopy(self.config), attn_implementation="eager")
        return nn.ModuleDict({name: getattr(whole, name) for name in self.family.parts}).eval()

    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self.skeleton.parameters())

    def load(self, checkpoint: Checkpoint, device: Device) -> "VisionEncoder":
        """The encoder, whole on every rank. It is refused before any weight is read if one is missing or quantized."""
        model = copy.deepcopy(self.skeleton)
        stored = {OPTIONAL_LEVELS.sub("", name): name for name in checkpoint.names()}
        for name, weight in model.named_parameters():
            found = checkpoint.stored(stored[name]) if name in stored else None
            if found is None or found.shape != weight.shape or not found.is_floating_point() or found.itemsize < 2:
                raise UnusableWeightsError(f"its checkpoint lacks {name}, or holds it quantized or in another shape.")
        dtype = getattr(torch, device.options.precision)
        for path, module in list(model.named_modules()):
            for name, _ in list(module.named_buffers(recurse=False)):
                setattr(module, name, None)  # they hold positions, which come from the family's tables
            if _is_convolution(module):  # its stride is its size, so it is a product with each patch
                module = nn.Linear(module.weight[0].numel(), len(module.weight), module.bias is not None, "meta")
                model.set_submodule(path, module)
            for name, weight in list(module.named_parameters(recurse=False)):
                values = checkpoint.stored(stored[f"{path}.{name}"]).reshape(weight.shape).to(dtype, copy=True)
                setattr(module, name, nn.Parameter(values.to(device.torch_device), requires_grad=False))
                checkpoint.let_go()
        device.flush()
        device.tune(model)
        return VisionEncoder(self, lambda inputs: self.family.encode(model, self.config, inputs, device.kernels), model)

    def _cut(self, file: bytes) -> Patches:
        image = decode(file, self.options.max_image_pixels)
        # Bytes take a quarter of the memory of normalized values.
        process = functools.partial(self._processor, image, do_rescale=False, do_normalize=False, return_tensors="pt")
        try:
            patches = self.family.cut(process, self.config)
        except (ValueError, ZeroDivisionError) as error:
            size = f"{image.width} x {image.height}"
            raise InputError(f"the model cannot take its {size} pixels ({first_line(error)}).") from error
        return patches._replace(values=patches.values.to(torch.uint8))

    def _normalized(self, patches: Tensor) -> Tensor:
        processor, by_channel = self._processor, patches.reshape(len(patches), 3, -1)
        values = (by_channel.double() * processor.rescale_factor if processor.do_rescale else by_channel).float()
        if processor.do_normalize:
            mean, deviation = (torch.tensor(each).view(-1, 1) for each in (processor.image_mean, processor.image_std))
            values = (values - mean) / deviation
        return values.flatten(1)


class VisionEncoder(NamedTuple):
    """A vision encoder whose weights are on the device."""

    vision: Vision
    encode: Callable[[Tables], Tensor]
    model: Module


def find_vision(files: ModelFiles, options: Options) -> Vision:
    """How the model in these files reads images. If it cannot, an `InputError` says why."""
    config = files.wrapper_config
    if config is None:
        raise InputError("it has no vision encoder that is implemented here.")
    name = f"{registry.PACKAGE}._vision.{config.model_type}"
    if importlib.util.find_spec(name) is None:
        raise InputError(f"only the text model of {config.model_type} is implemented.")
    if options.skip_vision:
        raise InputError("it was loaded with skip_vision.")
    if importlib.util.find_spec("PIL") is None:
        raise InputError(f"Pillow is missing. Run `{install_command('vision')}`.")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < NEEDS_TRANSFORMERS:
        release = ".".join(map(str, NEEDS_TRANSFORMERS))
        raise InputError(f"that needs transformers {release} or later, and {transformers.__version__} is installed.")
    family: VisionFamily = importlib.import_module(name).FAMILY
    family.check(config)
    settings = files.read_image_settings()
    try:
        return Vision(family, config, getattr(transformers, family.image_processor).from_dict(settings), options)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"the settings of its image processor cannot be used ({first_line(error)}).") from error


def _is_convolution(module: Module) -> bool:
    return isinstance(module, nn.Conv2d | nn.Conv3d)
