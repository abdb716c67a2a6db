"""Quantized checkpoints together with plans, adapters, ties, wrappers and models that have no family."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.quantized import QuantizedWeight
from optimum_gen.diagnostics.quantized import LAYOUTS
from optimum_gen.diagnostics.tiny import DIMENSIONS, random_model
from optimum_gen.loading.build import load_decoder
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.startup.local import open_run
from support.adapters import check_mixed, write_adapter
from support.checker import check_generator, tiny_model
from support.plain import PLAIN, Generator
from support.quantized import dequantized, held_bytes, planned_bytes, rewrite, write

CALLS = (((7, 3), 2),)


def check_plan(model, places, slack=0.0, **options):
    """Loading sends nothing, so one process can be any rank."""
    for rank, ranks in places:
        group = Group()
        group.rank, group.size = rank, ranks
        startup = open_run(Options(device="cpu", dtype="bfloat16", **PLAIN | options), model, group=group)
        source, device = startup.source, startup.device
        parts = (source.config, source.family, source.architecture, source.open_checkpoint())
        held = held_bytes(load_decoder(*parts, device, group).model)
        assert planned_bytes(source, device, rank, ranks) == pytest.approx(held, rel=slack, abs=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_plan_has_the_real_bytes(tmp_path, layout):
    folder = write(tmp_path, layout)
    check_plan(folder, [(0, 1)])
    check_plan(folder, [(2, 3)], slack=0.05 if "reordered" in layout else 0)  # whose padding depends on the order


@pytest.mark.parametrize("kind", ["int8", "int4", "nf4"])
def test_the_plan_has_the_real_bytes_of_rounded_weights(kind):
    check_plan(tiny_model("llama", tie_word_embeddings=True), [(0, 1), (1, 3)], quantize=kind)
    check_plan(tiny_model("mixtral", intermediate_size=96), [(1, 2)], quantize=kind, parallel_strategy="ep")


@pytest.mark.parametrize(("layout", "is_tuned"), [("GPTQ, reordered", False), ("FP8 blocks", True), ("NF4", True)])
def test_adapters_share_a_batch_over_quantized_weights(tmp_path, layout, is_tuned):
    base = dequantized(write(tmp_path / "model", layout))
    references = {None: base, "own": write_adapter(base, tmp_path / "own", 3, size=0.03)}
    options = {"adapters": {"own": tmp_path / "own"}, "batch_size": 3, "use_hpu_graphs": is_tuned}
    check_mixed(Generator.from_pretrained(tmp_path / "model", device="cpu", **options), references)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_modelopts_own_file_says_which_layers_are_quantized(tmp_path, is_mixed):
    def leave_first_attention_plain(tensors, _config):
        for name in [name for name in tensors if ".0.self_attn." in name]:
            del tensors[name]
        tensors |= {name: each for name, each in reference.state_dict().items() if ".0.self_attn." in name}
        tensors["model.layers.1.self_attn.k_proj.k_bias"] = torch.ones(1)

    reference = dequantized(write(tmp_path, "NVFP4"))
    rewrite(tmp_path, leave_first_attention_plain)
    config = json.loads((tmp_path / "config.json").read_text())
    settings = config.pop("quantization_config") | {"exclude_modules": ["model.layers.0.self_attn*"]}
    if is_mixed:
        layers = {path: {"quant_algo": "NVFP4"} for path in ("model.layers.0.mlp", "model.layers.1")}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), reference, CALLS)
    check_plan(str(tmp_path), [(0, 1), (1, 2)])


def test_nvfp4_has_the_value_of_every_fp8_scale():
    bits = torch.arange(127, dtype=torch.uint8)[None]
    weight = QuantizedWeight(codes=bits, scales=bits, group=2, row_scales=torch.tensor([[0.3]]))
    assert torch.equal(weight.scale_values(), bits.view(torch.float8_e4m3fn).float() * 0.3)


def test_pages_and_drafts_change_no_answer(tmp_path):
    folder, params = write(tmp_path, "AWQ"), SamplingParams(max_new_tokens=8, ignore_eos=True)
    prompts, fast = [[5, 6, 7, 5, 6], [5, 6, 7, 5, 9]], {"page_size": 4, "prompt_lookup_num_tokens": 2, "batch_size": 2}
    generators = (Generator(dequantized(folder)), Generator.from_pretrained(folder, use_hpu_graphs=True, **fast))
    expected, ours = ([each.token_ids for each in generator.generate(prompts, params)] for generator in generators)
    assert ours == expected


def test_the_dequantizing_path_says_so_once(tmp_path, caplog):
    Generator.from_pretrained(write(tmp_path, "GPTQ"), device="cpu").generate(
        [[5, 6]], SamplingParams(max_new_tokens=3)
    )
    assert len(re.findall("14 GPTQ layers are dequantized at each step.*--use_hpu_graphs", caplog.text)) == 1


def test_a_tied_head_reads_a_quantized_embedding(tmp_path):
    def quantize_embedding(tensors, config):
        config["config_groups"]["all"]["targets"].append("Embedding")
        tensors["model.embed_tokens.weight"] = (tensors["model.embed_tokens.weight"] * 200).to(torch.int8)
        tensors["model.embed_tokens.weight_scale"] = torch.full((131, 1), 1 / 200)

    write(tmp_path, "int8", tie_word_embeddings=True)
    reference = dequantized(tmp_path)
    reference.lm_head.weight.data = (reference.lm_head.weight * 200).trunc() / 200
    rewrite(tmp_path, quantize_embedding)
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), reference, CALLS)
    check_plan(str(tmp_path), [(0, 1)])


def test_stacked_experts_mean_what_they_do_one_by_one(tmp_path):
    def stack(tensors, _config):
        for layer in range(2):
            block = f"model.layers.{layer}.block_sparse_moe.experts"
            for stack, parts in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
                for field, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                    each = [[tensors.pop(f"{block}.{index}.{part}.{field}") for part in parts] for index in range(4)]
                    tensors[f"model.layers.{layer}.mlp.experts.{stack}{suffix}"] = torch.stack([*map(torch.cat, each)])

    reference = dequantized(write(tmp_path, "FP8 blocks", "mixtral", num_local_experts=4))
    rewrite(tmp_path, stack)
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), reference, CALLS)


def test_a_multimodal_checkpoint_names_layers_with_its_own_prefix(tmp_path):
    def wrap(tensors, config):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.patch_conv.weight_scale"] = torch.ones(1)
        config["config_groups"]["all"]["targets"] = [r"re:model\.language_model\.layers.*proj"]

    reference = dequantized(write(tmp_path, "int4", "mistral"))
    rewrite(tmp_path, wrap)
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "mistral3", "quantization_config": text.pop("quantization_config"), "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"tie_word_embeddings": False}))
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), reference, CALLS)
    check_plan(str(tmp_path), [(0, 1)])


def test_a_model_without_a_family_is_dequantized_while_loading(tmp_path, caplog):
    model = random_model(AutoConfig.for_model("biogpt", **DIMENSIONS | {"pad_token_id": 0}))
    layer = model.biogpt.layers[1].fc1
    codes = (layer.weight * 512).to(torch.float8_e4m3fn)
    layer.weight.data = codes.float() / 512
    model.config.quantization_config = {"quant_method": "fp8"}
    model.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {"biogpt.layers.1.fc1.weight": codes, "biogpt.layers.1.fc1.weight_scale": torch.tensor(1 / 512)}
    save_file(tensors, tmp_path / "model.safetensors")
    tokens = torch.arange(3, 9)[None]
    assert torch.equal(Generator.from_pretrained(tmp_path, device="cpu").model(tokens).logits, model(tokens).logits)
    assert "FP8 weights are dequantized while loading, and take their full size" in caplog.text

    save_file(tensors | {"biogpt.layers.1.smooth_scale": torch.ones(1)}, tmp_path / "stray.safetensors")
    (tmp_path / "stray.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"smooth_scale, which cannot be placed"):
        Generator.from_pretrained(tmp_path, device="cpu")
