"""A quantized checkpoint at full size, for transformers' own model: the reference, and models without a family."""

import re

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.errors import InputError
from optimum_gen.layers.quantized import DividedActivation
from optimum_gen.loading.build import build_skeleton
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.filling import read_quantized
from optimum_gen.loading.formats.base import Layer, LayerTensors, Role, StoredFormat
from optimum_gen.loading.formats.fp8 import Fp8
from optimum_gen.loading.formats.modelopt import ModelOpt
from optimum_gen.loading.leftovers import CACHE_SCALES
from optimum_gen.loading.matching import match_weights, places_of
from optimum_gen.loading.skeleton import meta_model, stored_apart, untie
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Family, Module
from optimum_gen.options import Options
from optimum_gen.parallel.plan import Stored

CHANGES_WEIGHTS = re.compile(r"scale|bias|zero|g_idx|absmax|qweight|packed|blocks")


def of_family(
    checkpoint: Checkpoint, form: StoredFormat, config: Config, family: Family, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The tensors that a plain checkpoint of this model would hold. It is checked as for any run."""
    model, transposed = build_skeleton(config, family.buffers)
    registry.place_experts(model, family, family.architecture(config), Kernels(Options(use_hpu_graphs=False)))
    form.prepare(model, checkpoint)
    plain: dict[str, Tensor] = {}
    places, expected = places_of(model, family), meta_model(config).state_dict()
    for name, (place, quantized) in match_weights(model, family, checkpoint, transposed, form).items():
        # Quantizers take experts out of their stack, and transformers does not always put them back.
        stacks = (each for each in places[name] if each.shape and each.name in expected)
        stack = None if place.shape else next(stacks, None)
        if quantized is None and stack is None:
            if not isinstance(model.get_submodule(name.rpartition(".")[0]), DividedActivation):
                plain[place.name] = checkpoint.tensor(place.name)
            continue
        weight = checkpoint.tensor(place.name) if quantized is None else _widened(form, quantized, dtype)
        place = stack or place
        weight = weight.T if place.transposed or name in transposed else weight
        if place.shape is None:
            plain[place.name] = weight.contiguous()
        else:
            plain.setdefault(place.name, torch.empty(place.shape, dtype=dtype))[place.part] = weight
    return plain


def refuse_quantized_experts(form: StoredFormat, skeleton: Module, name: str) -> None:
    """What `of_any_model` would refuse, from the config alone. Other formats may leave stacked experts plain."""
    if not isinstance(form, Fp8 | ModelOpt):
        return
    for parameter, stack in skeleton.named_parameters():
        path, _, layer = parameter.rpartition(".")
        is_stack = path.endswith(".experts") and stack.dim() == 3
        if is_stack and form.scheme(Layer((parameter, f"{path}.0.{layer}"), stack.shape[1:], Role.EXPERT)):
            raise InputError(
                f"{name} has {form.name} experts, which only a built-in family can read, and "
                f"{skeleton.config.model_type!r} has none. Use an unquantized checkpoint of it."
            )


def of_any_model(checkpoint: Checkpoint, form: StoredFormat, skeleton: Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Without a family, only layers that are stored under their own paths can be found."""
    plain = {name: checkpoint.tensor(name) for name in checkpoint.names() if not CACHE_SCALES.search(name)}
    expected, count = skeleton.state_dict(), 0
    for path, module in skeleton.named_modules():
        is_transposed = type(module).__name__ == "Conv1D"
        if not (is_transposed or isinstance(module, torch.nn.Linear | torch.nn.Embedding)):
            continue
        outputs, inputs = module.weight.shape[::-1] if is_transposed else module.weight.shape
        role = Role.EMBEDDING if isinstance(module, torch.nn.Embedding) else Role.PROJECTION
        tensors = LayerTensors(checkpoint, Stored(f"{path}.weight"), Layer((path,), (outputs, inputs), role))
        if not form.holds(tensors):
            continue
        weight, count = _widened(form, tensors, dtype), count + 1
        for name in tensors.taken:
            plain.pop(name, None)
        plain[f"{path}.weight"] = weight.T.contiguous() if is_transposed else weight
        if (bias := f"{path}.bias") in plain and bias not in expected and not plain[bias].any():
            del plain[bias]
    for name, tensor in plain.items():
        is_codes = name.endswith("weight") and tensor.element_size() == 1
        if is_codes or (name not in expected and CHANGES_WEIGHTS.search(name.rpartition(".")[2])):
            raise InputError(
                f"{checkpoint.origin} holds {name}, which cannot be placed in a model that has no family here. "
                "Use the original checkpoint."
            )
    if not count and form.schemes:
        raise InputError(f"The config of {checkpoint.origin} says {form.name}, but no layer is stored that way.")
    return plain


def complete(model: Module, checkpoint: Checkpoint, form: StoredFormat, plain: dict[str, Tensor]) -> None:
    """What transformers' loader leaves out: a head that is stored apart from its tie, and the format's own modules."""
    tensors = Checkpoint(plain, checkpoint.origin)
    if apart := stored_apart(model, tensors, lambda name: [name]):
        untie(model, *apart)
    form.prepare(model, checkpoint)
    for path, module in model.named_modules():
        if isinstance(module, DividedActivation):
            scales = checkpoint.tensor(str(checkpoint.find([f"{path}.scales"], model.base_model_prefix)))
            module.scales = torch.nn.Parameter(scales.to(model.dtype), requires_grad=False)


def _widened(form: StoredFormat, tensors: LayerTensors, dtype: torch.dtype) -> Tensor:
    return read_quantized(form, tensors, [range(len(tensors.rows))], [range(tensors.shape[1])]).widened(dtype)
