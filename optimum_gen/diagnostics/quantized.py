"""Checkpoints of random codes and scales, in each format's layout. Nothing is rounded, so any size is quick."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from optimum_gen.devices.kernels import Kernels
from optimum_gen.loading.build import build_skeleton
from optimum_gen.loading.formats import nf4, stored_format
from optimum_gen.loading.formats.base import Scheme
from optimum_gen.loading.formats.packing import count
from optimum_gen.loading.matching import places_of, planned_schemes, tied_paths
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.options import Options

Tensors = dict[str, Tensor]
# Of a layer's outputs, for inputs of 1. Sharper attention would blow up the rounding of activations to FP8.
SPREAD, PLAIN_SPREAD = 0.8, 1.5
NIBBLE_SPREAD = 6.5  # of one random nibble less another


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _scales(outputs: int, inputs: int, scheme: Scheme, spread: float) -> Tensor:
    """For codes of this `spread`."""
    shape = (count(outputs, scheme.rows), count(inputs, scheme.group or inputs))
    return (torch.rand(shape) + 0.5) * SPREAD / (spread * inputs**0.5)


def _fp8(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    codes = (torch.randn(outputs, inputs) * 128).clamp(-448, 448).to(torch.float8_e4m3fn)  # beyond Gaudi 2's range
    return {"weight": codes, "weight_scale_inv": _scales(outputs, inputs, scheme, 128)}


def _compressed(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    if scheme.bits == 8:
        codes, spread = {"weight": _bytes(outputs, inputs).view(torch.int8)}, 74.0
    else:
        codes, spread = {"weight_packed": _words(outputs, inputs // 8)}, 4.6
    scales = _scales(outputs, inputs, scheme, spread)
    return codes | {"weight_scale": scales if scheme.scale_size == 4 else scales.bfloat16()}


def _transposed(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    scales = _scales(outputs, inputs, scheme, NIBBLE_SPREAD).T.half().contiguous()
    return {"scales": scales, "qzeros": _words(len(scales), outputs // 8)}


def _gptq(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    order = torch.randperm(inputs) if scheme.is_reordered else torch.arange(inputs)
    groups = (order // (scheme.group or inputs)).int()
    return _transposed(outputs, inputs, scheme) | {"qweight": _words(inputs // 8, outputs), "g_idx": groups}


def _awq(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    return _transposed(outputs, inputs, scheme) | {"qweight": _words(inputs, outputs // 8)}


def _mxfp4(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    exponents = _scales(outputs, inputs, scheme, 2.9).log2().round() + 127
    return {"blocks": _bytes(outputs, inputs // 32, 16), "scales": exponents.to(torch.uint8)}


def _nvfp4(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    scales = _scales(outputs, inputs, scheme, 2.9)
    tensor_scale = scales.max() / 448  # so that the groups' scales pass Gaudi 2's range
    group_scales = (scales / tensor_scale).to(torch.float8_e4m3fn)
    return {"weight": _bytes(outputs, inputs // 2), "weight_scale": group_scales, "weight_scale_2": tensor_scale}


def _nf4(outputs: int, inputs: int, scheme: Scheme) -> Tensors:
    state = json.dumps({"blocksize": nf4.BLOCK, "shape": [outputs, inputs]})
    return {
        "weight": _bytes(outputs * inputs // 2, 1),
        "weight.absmax": _scales(outputs, inputs, scheme, 0.5).flatten(),
        "weight.quant_map": nf4.VALUES.clone(),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }


def _integers(layout: str, **weights: Any) -> dict[str, Any]:
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
# Each one's quantization_config, and the tensors of a layer.
LAYOUTS: dict[str, tuple[dict[str, Any], Callable[[int, int, Scheme], Tensors]]] = {
    "FP8": ({"quant_method": "fp8"}, _fp8),
    "FP8 blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, _fp8),
    "int8": (_integers("int-quantized", num_bits=8, strategy="channel"), _compressed),
    "int4": (_integers("pack-quantized", num_bits=4, strategy="group", group_size=32), _compressed),
    "GPTQ": (GPTQ, _gptq),
    "GPTQ, reordered": (GPTQ | {"desc_act": True}, _gptq),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 64}, _awq),
    "MXFP4": ({"quant_method": "mxfp4"}, _mxfp4),
    "NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _nvfp4),
    "NF4": ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, _nf4),
}
# For a tiny model whose every width is whole blocks.
WIDTHS: dict[str, Any] = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def write_random(folder: Path, layout: str, config: Config, dtype: torch.dtype = torch.float32) -> None:
    """The same checkpoint each time. `dtype` is that of the tensors which stay plain."""
    fields, layer_tensors = LAYOUTS[layout]
    saved = config.to_diff_dict() | {"quantization_config": fields, "torch_dtype": str(dtype).removeprefix("torch.")}
    saved.pop("dtype", None)
    config = type(config).from_dict(copy.deepcopy(saved))
    family = registry.find_family(config.model_type)
    model, _ = build_skeleton(config, family.buffers)
    architecture = family.architecture(config)
    is_stacked = layout == "MXFP4" and architecture.mixture and architecture.mixture.stacks_transposed
    stacked = set(model.state_dict() if is_stacked else ())  # such a checkpoint has transformers' own names
    registry.place_experts(model, family, architecture, Kernels(Options(use_hpu_graphs=False)))
    places, schemes = places_of(model, family), planned_schemes(model, family, stored_format(config))
    tied = [f"{path}.weight" for path in tied_paths(model)[1:]]
    tensors: Tensors = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            place = next((each for each in places[name] if each.name in stacked), places[name][0])
            shape, scheme = place.shape or parameter.shape, schemes.get(name.removesuffix(".weight"))
            if scheme and place.shape:
                experts = [layer_tensors(shape[2], shape[1], scheme) for _ in range(shape[0])]
                tensors |= {f"{place.name}_{key}": torch.stack([each[key] for each in experts]) for key in experts[0]}
            elif scheme:
                layer = layer_tensors(shape[0], shape[1], scheme)
                tensors |= {place.name.removesuffix("weight") + field: tensor for field, tensor in layer.items()}
            elif parameter.dim() > 1 and name not in tied:
                tensors[place.name] = (torch.randn(shape) * PLAIN_SPREAD * shape[-1] ** -0.5).to(dtype)
            elif name not in tied:
                neutral = name.endswith("weight") and not family.offsets_rms_norm
                tensors[place.name] = (torch.randn(shape) * 0.2 + neutral).to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(saved))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
