"""A quantized checkpoint that cannot be read as its config says gets one error, which names the fault."""

import json
import shutil

import pytest
import torch

from optimum_gen import InputError
from support.plain import Generator
from support.quantized import rewrite, write

UP, ATTENTION = "model.layers.1.mlp.up_proj", "model.layers.0.self_attn"


def configure(**fields):
    return lambda _tensors, config: config.update(fields)


def weights(**fields):
    return lambda _tensors, config: config["config_groups"]["all"]["weights"].update(fields)


def store(field, tensor, path=UP):
    return lambda tensors, _config: tensors.update({f"{path}.{field}": tensor})


def change(field, function):
    return lambda tensors, _config: tensors.update({f"{UP}.{field}": function(tensors[f"{UP}.{field}"]).contiguous()})


def drop(field):
    return lambda tensors, _config: tensors.pop(f"{UP}.{field}")


def widen(tensors, _config):
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        del tensors[name]
        tensors[name.removesuffix("_scale_inv")] = tensors[name.removesuffix("_scale_inv")].float()


FAULTS = {
    "method": ("FP8", configure(quant_method="aqlm"), "quant_method='aqlm'.* Supported: 'fp8'"),
    "no method": ("FP8", configure(quant_method=None), "quant_method=None"),
    "another format": ("FP8", configure(quant_method="awq"), r"q_proj.weight .* is quantized \(torch.float8_e4m3fn"),
    "e5m2": ("FP8", change("weight", lambda each: each.to(torch.float8_e5m2)), "up_proj.weight .* torch.float8_e5m2"),
    "no scale": ("FP8", drop("weight_scale_inv"), f"lacks {UP}.weight_scale_inv"),
    "two scales": ("FP8", store("weight_scale", torch.ones(1)), f"holds {UP}.weight_scale, for which"),
    "NaN scale": ("FP8", change("weight_scale_inv", lambda each: each * torch.nan), "up_proj.* not finite"),
    "scaled plain weight": ("FP8", change("weight", torch.Tensor.float), f"holds {UP}.weight_scale_inv"),
    "scaled norm": ("FP8", store("weight_scale", torch.ones(1), "model.norm"), "holds model.norm.weight_scale"),
    "stray scale": ("FP8", store("smooth_scale", torch.ones(256), ATTENTION), "self_attn.smooth_scale"),
    "nothing quantized": ("FP8", widen, "says FP8, but no layer"),
    "other blocks": ("FP8 blocks", configure(weight_block_size=[64, 128]), r"shape \[2, 2\], .* calls for \[4, 2\]"),
    "blocks left unsaid": ("FP8 blocks", configure(weight_block_size=None), r"shape \[2, 2\], .* calls for \[256, 1\]"),
    "block of one size": ("FP8 blocks", configure(weight_block_size=128), "weight_block_size .* two sizes"),
    "FP4 experts": ("FP8 blocks", configure(expert_dtype="fp4"), "expert_dtype='fp4'"),
    "NVFP4": ("int4", configure(format="nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
    "rotations": ("int4", configure(transform_config={"config_groups": {}}), "sets transform_config"),
    "sparsity": ("int4", configure(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config has format"),
    "5 bits": ("int4", weights(num_bits=5), "config_groups.all.weights has num_bits=5"),
    "8 bits said": ("int4", weights(num_bits=8), r"weight_packed .* shape \[256, 32\]"),
    "no zeros": ("int4", weights(symmetric=False), "lacks .*q_proj.weight_zero_point"),
    "no order": ("int4", weights(actorder="group"), "lacks .*q_proj.weight_g_idx"),
    "ignored": ("int4", configure(ignore=["re:.*up_proj"]), "up_proj.weight_packed .* leaves it out"),
    "pattern": ("int4", configure(ignore=["re:("]), r"pattern '\('"),
    "stated shape": ("int4", store("weight_shape", torch.tensor([384, 250])), r"says \[384, 250\]"),
    "zeros unsaid": ("int8", store("weight_zero_point", torch.ones(384, 1, dtype=torch.int8)), "says symmetric"),
    "3 bits": ("GPTQ", configure(bits=3), "bits=3"),
    "bits as text": ("GPTQ", configure(bits="4"), "bits='4'"),
    "Marlin": ("GPTQ", configure(checkpoint_format="marlin"), "checkpoint_format='marlin'"),
    "int16 words": ("GPTQ", configure(pack_dtype="int16"), "pack_dtype='int16'"),
    "no group": ("GPTQ", configure(group_size=0), "group_size in quantization_config"),
    "other group": ("GPTQ", configure(group_size=128), r"scales .* shape \[4, 256\], .* calls for \[2, 256\]"),
    "not symmetric": ("GPTQ", configure(sym=True), "qzeros .* sym and checkpoint_format"),
    "group too high": ("GPTQ", change("g_idx", lambda each: each + 1), "g_idx .* group that has no scale"),
    "bias": ("GPTQ", store("bias", torch.ones(384)), f"holds {UP}.bias"),
    "no codes": ("GPTQ", drop("qweight"), f"lacks weights .*{UP}.weight"),
    "GPTQ as AWQ": ("GPTQ", configure(quant_method="awq"), r"qweight .* shape \[32, 256\]"),
    "GEMV": ("AWQ", configure(version="GEMV"), "version='gemv'"),
    "list of names": ("AWQ", configure(modules_to_not_convert="gate"), "must be a list of names"),
    "ModelOpt's AWQ": ("NVFP4", configure(quant_algo="NVFP4_AWQ"), "quant_algo='nvfp4_awq'"),
    "wider groups": ("NVFP4", configure(group_size=32), "group_size=32"),
    "NVFP4 as FP8": ("NVFP4", configure(quant_algo="FP8"), "weight .* is torch.uint8"),
    "mixed, unlisted": ("NVFP4", configure(quant_algo="MIXED_PRECISION"), "quantized_layers .* must be a JSON"),
    "no second scale": ("NVFP4", drop("weight_scale_2"), f"lacks {UP}.weight_scale_2"),
    "NaN group": ("NVFP4", change("weight_scale", lambda each: torch.full_like(each, torch.nan)), "not finite"),
    "smoothed inputs": ("NVFP4", store("pre_quant_scale", torch.ones(256)), f"holds {UP}.pre_quant_scale"),
    "LLM.int8": ("NF4", configure(load_in_8bit=True), "sets load_in_8bit"),
    "short absmax": ("NF4", change("weight.absmax", lambda each: each[1:]), r"absmax .* shape \[1535\]"),
    "state": ("NF4", change("weight.quant_state.bitsandbytes__nf4", lambda each: each[1:]), "must hold JSON"),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        layout: write(tmp_path_factory.mktemp("original"), layout) for layout in {each[0] for each in FAULTS.values()}
    }


@pytest.mark.parametrize(("layout", "fault", "message"), FAULTS.values(), ids=FAULTS)
def test_fault(originals, tmp_path, layout, fault, message):
    rewrite(shutil.copytree(originals[layout], tmp_path, dirs_exist_ok=True), fault)
    with pytest.raises(InputError, match=message):
        Generator.from_pretrained(tmp_path, device="cpu")


def test_what_changes_no_weight_is_taken_without_a_word(originals, tmp_path, caplog):
    def add(tensors, config):
        config["fmt"] = "float8_e4m3fn"  # as MiniMax-M2 spells it
        tensors[f"{ATTENTION}.k_proj.output_scale"] = torch.ones(1)
        tensors |= {f"{UP}.bias": torch.zeros(384), f"{UP}.input_scale": torch.ones(1)}
        tensors |= {f"{ATTENTION}.k_scale": torch.ones(1), f"{ATTENTION}.v_proj.v_scale": torch.ones(1)}

    rewrite(shutil.copytree(originals["FP8"], tmp_path, dirs_exist_ok=True), add)
    ours, before = (
        Generator.from_pretrained(each, device="cpu").model([[5, 6]]) for each in (tmp_path, originals["FP8"])
    )
    assert torch.equal(ours.logits, before.logits)
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, r"quantized already \(AWQ\)"),
        ({"quant_config": "maxabs_measure"}, "AWQ"),
    ],
)
def test_what_needs_plain_weights(originals, options, message):
    with pytest.raises(InputError, match=message):
        Generator.from_pretrained(originals["AWQ"], device="cpu", **options)


def test_gguf_is_refused_as_a_file_a_folder_and_a_name(originals, tmp_path):
    def refused(name):
        with pytest.raises(InputError, match=r"GGUF file.* converted from.*--quantize"):
            Generator.from_pretrained(name, device="cpu")

    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (tmp_path / "model-Q4_K_M.gguf", tmp_path, "owner/model-GGUF:Q4_K_M"):
        refused(name)
    shutil.copy(f"{originals['AWQ']}/config.json", tmp_path)
    refused(tmp_path)


def test_a_file_is_not_taken_for_a_name_on_the_hub(originals):
    with pytest.raises(InputError, match=r"is a file\. Name the folder"):
        Generator.from_pretrained(f"{originals['AWQ']}/model.safetensors", device="cpu")


def test_mlx_is_refused_without_any_weights(tmp_path):
    config = {"model_type": "llama", "quantization": {"group_size": 64, "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"MLX's format.* Use the original"):
        Generator.from_pretrained(tmp_path, device="cpu")


def test_fp8_experts_without_a_family_are_refused_without_any_weights(tmp_path):
    def load(**fields):
        config = {"model_type": "flex_olmo", "num_hidden_layers": 1}
        stated = {"quant_method": "fp8", **fields}
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
        Generator.from_pretrained(tmp_path, device="cpu")

    with pytest.raises(InputError, match=r"FP8 experts, which only a built-in family .* unquantized checkpoint"):
        load()
    with pytest.raises(InputError, match="lacks the weights"):
        load(modules_to_not_convert=["mlp.experts"])
