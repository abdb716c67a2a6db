"""`write.py FOLDER NAME...`: checkpoints by each format's own package, and the plain models that it makes of them.

FOLDER/NAME is the quantized checkpoint, and FOLDER/NAME/plain the reference. No code of our readers runs here.
Packages dequantize in the dtype of their scales, so those are widened to float32 first.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from optimum_gen.diagnostics.tiny import tiny_model

WIDTHS = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 320, "tie_word_embeddings": False}
BLOCKS = {**WIDTHS, "hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 4}
EXPERTS = {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 128}
# transformers tells a block's size from the shapes, so all are multiples of 128.
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 128, "qk_nope_head_dim": 16, "v_head_dim": 16}
DEEPSEEK = BLOCKS | LATENT | {"moe_intermediate_size": 384, "num_key_value_heads": 8, "vocab_size": 264}


def model_of(model_type="llama", **sizes):
    return tiny_model(model_type, **WIDTHS | sizes)


def by_layer(folder, model, config, quantize, chosen=lambda name: ".layers." in name and "gate." not in name):
    """`quantize` takes a linear layer, and returns its stored tensors and the weight that they stand for."""
    model.save_pretrained(folder / "plain")
    plain = load_file(folder / "plain/model.safetensors")
    stored = dict(plain)
    for name, weight in list(plain.items()):
        if weight.dim() == 2 and chosen(name):
            linear = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
            linear.weight.copy_(stored.pop(name))
            tensors, plain[name] = quantize(linear, name)
            stored |= {name.removesuffix("weight") + field: tensor for field, tensor in tensors.items()}
    save(folder, stored, json.loads((folder / "plain/config.json").read_text()) | {"quantization_config": config})
    save(folder / "plain", plain)
    return stored, plain


def save(folder, tensors, config=None):
    tensors = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if config:
        (folder / "config.json").write_text(json.dumps(config))


def save_plain(folder, model, weights):
    for path, weight in weights.items():
        model.get_submodule(path).weight = nn.Parameter(weight.float().contiguous(), requires_grad=False)
    model.save_pretrained(folder / "plain")


def grids(linear, bits, groups, sym=False):
    """Scales that float16 holds, and zeros, each [O, groups]. One zero in a few is 0, which GPTQ v1 stores as -1."""
    members = [linear.weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(each, 1) for each in members], 1) for end in (torch.amin, torch.amax))
    if sym:
        scales = (2 * torch.maximum(-low, high) / (2**bits - 2)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    low[::5] = 0
    scales = ((high - low).clamp(min=1e-2) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(0, 2**bits - 1)


def transformers_fp8(folder, model_type, sizes, block=(128, 128), scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(linear, _name):
        tensors = operation.convert({"layer.weight": linear.weight})
        assert len(tensors) == 2
        return {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}, linear.weight

    by_layer(folder, model_of(model_type, **sizes), json.loads(config.to_json_string(use_diff=False)), quantize)
    save_dequantized(folder, transformers.FineGrainedFP8Config(weight_block_size=block, dequantize=True))


def transformers_mxfp4(folder):
    """Its writer needs a GPU's kernels, so the blocks are random bytes, every one of which is valid."""
    model = model_of("gpt_oss", intermediate_size=160)
    stored, _ = by_layer(folder, model, {"quant_method": "mxfp4"}, None, chosen=lambda name: False)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save(folder, stored)
    save_dequantized(folder, transformers.Mxfp4Config(dequantize=True))


def save_dequantized(folder, config):
    loaded = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder / "plain")
    model.load_state_dict(loaded.state_dict())
    model.save_pretrained(folder / "plain")


def compressed(folder, *groups, model_type="llama", ignore=("lm_head",), **sizes):
    """Each group is its targets, and a preset's name or the weights' fields."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    schemes = {
        f"group_{index}": q.preset_name_to_scheme(kind, targets)
        if isinstance(kind, str)
        else q.QuantizationScheme(targets=targets, weights=q.QuantizationArgs(**kind))
        for index, (targets, kind) in enumerate(groups)
    }
    model = model_of(model_type, **sizes)
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    layers = {path: module for path, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in layers.values():
        shape, args = module.weight_scale.shape, module.quantization_scheme.weights
        rows, columns = shape if len(shape) == 2 else (1, 1)
        blocks = module.weight.view(rows, len(module.weight) // rows, columns, -1)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        module.weight_scale.data = scales.view(shape)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros.view(shape)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    save_plain(folder, model_of(model_type, **sizes), {path: module.weight for path, module in layers.items()})


def ours(folder, kind, calibrates=False, portable=False, **sizes):
    """The other way round: what `optimum-gen quantize` saves, as transformers and compressed-tensors read it."""
    from optimum_gen.loading.quantizing import save_quantized
    from optimum_gen.loading.recipe import Recipe
    from optimum_gen.loading.source import Source

    rows = torch.randint(WIDTHS["vocab_size"], (4, 32), generator=torch.Generator().manual_seed(0)).tolist()
    recipe = Recipe(kind, calibration=rows if calibrates else (), portable=portable)
    saved = save_quantized(Source.from_model(model_of(**sizes), None), recipe, folder)
    assert saved.obstacles["transformers"] is None
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loaded(torch.tensor([[1]]))  # which unpacks its weights
    plain, unpacked = model_of(**sizes), loaded.state_dict()
    plain.load_state_dict({name: unpacked[name] for name in plain.state_dict()})
    plain.save_pretrained(folder / "plain")


def gptqmodel(folder, bits, group, *, model_type="llama", sym=False, shuffled=False, v2=False, extra=None, **sizes):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def quantize(linear, name):
        own_bits = 8 if extra and "o_proj" in name else bits
        outputs, inputs = linear.weight.shape
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (inputs if group < 0 else group)
        layer = TorchLinear(own_bits, group, sym, shuffled, inputs, outputs)
        layer.pack_original(linear, *grids(linear, own_bits, groups, sym), groups.int())
        stored_scales, layer.scales = layer.scales, layer.scales.float()
        weight = layer.dequantize_weight().T.clone()
        if not v2:
            convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=own_bits, pack_dtype=torch.int32))
        return {"qweight": layer.qweight, "qzeros": layer.qzeros, "g_idx": layer.g_idx, "scales": stored_scales}, weight

    def chosen(name):
        if extra:
            return ("layers" in name or "lm_head" in name) and "0.mlp" not in name
        return "layers" in name and "gate." not in name

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": shuffled}
    config |= {"checkpoint_format": "gptq_v2" if v2 else "gptq"} | (extra or {})
    by_layer(folder, model_of(model_type, **sizes), config, quantize, chosen)


def older_gptq(folder):
    """Its fields lie in a file of their own, which also names the weights."""
    gptqmodel(folder, 4, -1, sym=True)
    config = json.loads((folder / "config.json").read_text())
    fields = config.pop("quantization_config")
    del fields["quant_method"], fields["checkpoint_format"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(json.dumps(fields | {"model_file_base_name": "gptq_model-4bit--1g"}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit--1g.safetensors")


def neural_compressor(folder, sym):
    from neural_compressor.torch.quantization import RTNConfig, convert, prepare

    model = convert(prepare(model_of(), RTNConfig(bits=4, group_size=32, use_sym=sym)))
    model.save(folder, format="huggingface")
    layers = {path: module for path, module in model.named_modules() if hasattr(module, "recover")}
    weights = {}
    for path, layer in layers.items():
        # `recover` rounds to float16. With scales of 1 it gives the whole numbers.
        scales, layer.scales = layer.scales.float(), torch.ones_like(layer.scales)
        weights[path] = layer.recover().float() * scales.T.repeat_interleave(32, 1)
    save_plain(folder, model_of(), weights)


def autoawq(folder, model_type, group, **sizes):
    from awq.modules.act import ScaledActivation
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def quantize(linear, _name):
        settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight)
        layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    stored, plain = by_layer(folder, model_of(model_type, **sizes), config, quantize)
    for name in [name for name in plain if name.endswith("mlp.dense_4h_to_h.weight")]:
        activation = ScaledActivation(nn.Identity(), (torch.rand(plain[name].shape[1]) + 0.5).half())
        stored[name.replace("dense_4h_to_h.weight", "act.scales")] = activation.scales
        plain[name] = activation(plain[name])[0]
    save(folder, stored)
    save(folder / "plain", plain)


def modelopt_layer(algorithm, linear, _name):
    """By the tensor classes that ModelOpt packs and unpacks weights with."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight, extra = linear.weight.clone(), {"input_scale": torch.tensor(0.02)}
    if "NVFP4" in algorithm:
        weight[::7] *= 1e-5  # whose groups get subnormal scales
        packed, scale, second = NVFP4QTensor.quantize(weight, 16)
        plain = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        extra["weight_scale_2"] = second
    else:
        packed, scale = FP8QTensor.quantize(weight, axis=None if algorithm == "FP8" else 0)
        plain, scale = packed.dequantize(scale=scale), scale.squeeze()
    return {"weight": packed._quantized_data, "weight_scale": scale, **extra}, plain


def modelopt(folder, algorithm, model_type="llama", *, in_config=False, **sizes):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    layers = {}

    def quantize(linear, name):
        own = algorithm if algorithm != "MIXED_PRECISION" else "FP8" if "attn" in name else "W4A16_NVFP4"
        layers[name.removesuffix(".weight")] = {"quant_algo": own}
        return modelopt_layer(own, linear, name)

    def chosen(name):
        return ".layers." in name and "gate." not in name and ".0.self_attn" not in name

    stored, _ = by_layer(folder, model_of(model_type, **sizes), None, quantize, chosen)
    stored["model.layers.1.self_attn.k_proj.k_scale"] = torch.tensor(0.1)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["*.0.self_attn*", "lm_head"]}
    fields = {"quantization": settings | ({"quantized_layers": layers} if algorithm == "MIXED_PRECISION" else {})}
    config = json.loads((folder / "plain/config.json").read_text())
    if in_config:
        config["quantization_config"] = convert_hf_quant_config_format(fields)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps(fields))
    save(folder, stored, config)


def fbgemm(folder):
    """FBGEMM's kernels need a GPU. ModelOpt rounds the rows, and transformers' layer gives their names and shapes."""
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear

    def quantize(linear, name):
        tensors, plain = modelopt_layer("FP8_PER_CHANNEL_PER_TOKEN", linear, name)
        expected = FbgemmFp8Linear(*linear.weight.shape[::-1], bias=False).state_dict()
        return {field: tensors[field].view(each.shape).to(each.dtype) for field, each in expected.items()}, plain

    by_layer(folder, model_of(), json.loads(transformers.FbgemmFp8Config().to_json_string(use_diff=False)), quantize)


def bitsandbytes(folder, model_type="llama", sizes=None, **settings):
    from bitsandbytes.functional import dequantize_4bit

    model = model_of(model_type, **sizes or {})
    model.save_pretrained(folder / "original")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)
    quantized = AutoModelForCausalLM.from_pretrained(folder / "original", quantization_config=config, device_map="cpu")
    quantized.save_pretrained(folder)
    weights = {
        path: dequantize_4bit(module.weight.data, module.weight.quant_state)
        for path, module in quantized.named_modules()
        if hasattr(getattr(module, "weight", None), "quant_state")
    }
    save_plain(folder, model, {path: each.T if model_type == "gpt2" else each for path, each in weights.items()})


LINEAR, INT4 = ["Linear"], {"num_bits": 4, "strategy": "group", "group_size": 32}
EXCEPTIONS = {"lm_head": True, "dynamic": {r"-:.*\.0\.mlp\..*": {}, r"+:.*o_proj": {"bits": 8}}}
WRITERS = {
    "fp8-blocks": partial(transformers_fp8, model_type="llama", sizes=BLOCKS),
    "fp8-exponents-phi3": partial(transformers_fp8, model_type="phi3", sizes=BLOCKS, scale_fmt="ue8m0"),
    "fp8-tensor": partial(transformers_fp8, model_type="qwen2", sizes={}, block=None),
    "fp8-blocks-deepseek_v3": partial(transformers_fp8, model_type="deepseek_v3", sizes=DEEPSEEK),
    "mxfp4-gpt_oss": transformers_mxfp4,
    "compressed-fp8-tensor": lambda folder: compressed(folder, (LINEAR, "FP8")),
    "compressed-fp8-channel": lambda folder: compressed(folder, (LINEAR, "FP8_DYNAMIC"), model_type="phi3"),
    "compressed-fp8-blocks": lambda folder: compressed(folder, (LINEAR, "FP8_BLOCK"), **BLOCKS),
    "compressed-int8": lambda folder: compressed(folder, (LINEAR, "W8A8"), model_type="qwen2"),
    "compressed-int4": lambda folder: compressed(folder, (LINEAR, INT4 | {"group_size": 64})),
    "compressed-mixed": lambda folder: compressed(
        folder,
        (LINEAR, INT4 | {"symmetric": False}),
        (["lm_head", "re:.*down_proj"], {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        (["Embedding"], INT4),
        ignore=["re:.*0.self_attn.k_proj"],
    ),
    "saved-int4": partial(ours, kind="int4", intermediate_size=300),
    "saved-calibrated": partial(ours, kind="int4", calibrates=True),
    "saved-portable-tied": partial(ours, kind="int4", calibrates=True, portable=True, tie_word_embeddings=True),
    "saved-calibrated-mixtral": partial(ours, kind="int4", calibrates=True, model_type="mixtral"),
    "saved-portable-qwen2_moe": partial(ours, kind="int4", portable=True, model_type="qwen2_moe", **EXPERTS),
    "saved-int8": partial(ours, kind="int8", model_type="qwen2"),
    "awq": partial(autoawq, model_type="qwen2", group=64),
    "awq-gpt_neox": partial(autoawq, model_type="gpt_neox", group=32),
    "awq-mixtral": partial(autoawq, model_type="mixtral", group=32, intermediate_size=160),
    "nf4": bitsandbytes,
    "nf4-twice": partial(bitsandbytes, bnb_4bit_use_double_quant=True, sizes={"intermediate_size": 224}),
    "fp4-gpt2": partial(bitsandbytes, model_type="gpt2", bnb_4bit_quant_type="fp4"),
    "inc": partial(neural_compressor, sym=True),
    "inc-asymmetric": partial(neural_compressor, sym=False),
    "modelopt-fp8": partial(modelopt, algorithm="FP8"),
    "modelopt-fp8-rows-mixtral": partial(modelopt, algorithm="FP8_PER_CHANNEL_PER_TOKEN", model_type="mixtral"),
    "modelopt-nvfp4-phi3": partial(modelopt, algorithm="NVFP4", model_type="phi3", in_config=True),
    "modelopt-nvfp4-qwen2_moe": partial(modelopt, algorithm="NVFP4", model_type="qwen2_moe", **EXPERTS),
    "modelopt-mixed": partial(modelopt, algorithm="MIXED_PRECISION", in_config=True),
    "fbgemm": fbgemm,
    # These come last, since importing their package patches transformers.
    "gptq-v1": partial(gptqmodel, bits=4, group=64),
    "gptq-v2-8-bits": partial(gptqmodel, bits=8, group=32, v2=True, model_type="phi3"),
    "gptq-2-bits": partial(gptqmodel, bits=2, group=32),
    "gptq-shuffled": partial(gptqmodel, bits=4, group=64, shuffled=True),
    "gptq-shuffled-qwen2_moe": partial(
        gptqmodel, bits=4, group=32, sym=True, shuffled=True, model_type="qwen2_moe", **EXPERTS
    ),
    "gptq-exceptions": partial(gptqmodel, bits=4, group=32, extra=EXCEPTIONS),
    "gptq-older": older_gptq,
}

if __name__ == "__main__":
    os.chdir(sys.argv[1])  # where packages leave their logs
    for name in sorted(sys.argv[2:], key=list(WRITERS).index):
        torch.manual_seed(0)
        with torch.no_grad():
            WRITERS[name](Path(name).absolute())
