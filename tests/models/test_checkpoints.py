"""Checkpoints on disk, under the names and config fields that either version of transformers writes."""

import json
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics import tiny
from optimum_gen.model import registry
from support.checker import check_generator, plain_greedy, tiny_model
from support.plain import Generator

ONE_CALL = (((9,), 3),)
MIXTURES = {
    name: registry.find_family(name).architecture(tiny.tiny_config(name)).mixture for name in registry.model_types()
}
# Transposed stacks are the released layout, and the only one that transformers writes.
MOE_TYPES = [name for name, mixture in MIXTURES.items() if mixture and mixture.gated and not mixture.stacks_transposed]


@pytest.fixture
def check_folder(tmp_path, caplog):
    def check(model, calls=ONE_CALL):
        with caplog.at_level(logging.WARNING, "optimum_gen"):
            check_generator(Generator.from_pretrained(tmp_path, device="cpu"), model, calls)
        assert "are not used" not in caplog.text

    return check


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


@pytest.mark.quick
@pytest.mark.parametrize(("model_type", "variant"), tiny.tiny_variants())
def test_a_saved_model_loads(model_type, variant, tmp_path, check_folder):
    model = tiny_model(model_type, variant)
    model.save_pretrained(tmp_path)
    check_folder(model)


@pytest.mark.parametrize("model_type", registry.model_types())
def test_shards_load(model_type, tmp_path, check_folder):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    check_folder(model)


@pytest.mark.parametrize("model_type", registry.model_types())
def test_a_pickled_state_dict_loads(model_type, tmp_path, check_folder):
    model = tiny_model(model_type)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    check_folder(model)


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "opt"])
def test_weights_saved_without_the_head_load(model_type, tmp_path, check_folder):
    model = tiny_model(model_type)
    model.base_model.save_pretrained(tmp_path)
    check_folder(model)


@pytest.mark.parametrize("head", ["embed_out", "lm_head"])
def test_gpt_neox_takes_either_name_for_its_head(head, tmp_path, check_folder):
    model = tiny_model("gpt_neox")
    model.save_pretrained(tmp_path)
    rewrite_weights(tmp_path, lambda old: {re.sub("^(embed_out|lm_head)", head, name): old[name] for name in old})
    check_folder(model)


def stacked(weights):
    """The released layouts of MoE weights, renamed and stacked as transformers 5 holds them in memory."""
    renames = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
    renames |= {"router.layer": "router", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    for old, new in renames.items():
        weights = {re.sub(rf"(?<!shared_mlp)\.{old}", f".{new}", name): tensor for name, tensor in weights.items()}
    for path in {name.partition(".experts.")[0] for name in weights if ".experts.0." in name}:
        count = sum(name.startswith(f"{path}.experts.") for name in weights) // 3
        gate, up, down = (
            torch.stack([weights.pop(f"{path}.experts.{index}.{kind}_proj.weight") for index in range(count)])
            for kind in ("gate", "up", "down")
        )
        weights |= {f"{path}.experts.gate_up_proj": torch.cat((gate, up), 1), f"{path}.experts.down_proj": down}
        weights = {name.replace(path, path.replace("block_sparse_moe", "mlp")): weights[name] for name in weights}
    return weights


@pytest.mark.parametrize("model_type", MOE_TYPES)
def test_stacked_experts_load(model_type, tmp_path, check_folder):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    assert not any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    rewrite_weights(tmp_path, stacked)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    check_folder(model)


def test_stored_prediction_layers_are_passed_over_and_further_layers_are_refused(tmp_path, check_folder):
    model = tiny.tiny_model("deepseek_v3", num_nextn_predict_layers=1)
    model.save_pretrained(tmp_path)
    rewrite_weights(tmp_path, lambda old: old | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    check_folder(model)
    rewrite_weights(tmp_path, lambda old: old | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    with pytest.raises(InputError, match=r"layers\.3\.eh_proj"):
        Generator.from_pretrained(tmp_path, device="cpu")


SPARE = {
    "gemma4_text": "model.layers.3.self_attn.k_proj.weight",
    "gpt_neo": "transformer.h.0.attn.attention.masked_bias",
    "codegen": "transformer.h.0.attn.causal_mask",
    "xglm": "model.embed_positions.weights",
}


@pytest.mark.parametrize("model_type", [name for name in SPARE if name in MIXTURES])
def test_tensors_that_released_checkpoints_hold_to_no_purpose_get_no_warning(model_type, tmp_path, check_folder):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    rewrite_weights(tmp_path, lambda old: old | {SPARE[model_type]: torch.ones(4)})
    check_folder(model)


@pytest.mark.parametrize("model_type", [name for name in ("llama", "gemma4_text") if name in MIXTURES])
def test_a_field_that_differs_by_layer_is_refused_unless_the_family_reads_it(model_type, tmp_path):
    fields = tiny.tiny_config(model_type).to_dict() | {"per_layer_config": {"1": {"intermediate_size": 8}}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match="per_layer_config for intermediate_size"):
        Generator.from_pretrained(tmp_path, device="cpu")


def test_a_stack_with_an_expert_too_few_is_refused(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    rewrite_weights(
        tmp_path, lambda old: {name: old[name][:-1] if "input_linear" in name else old[name] for name in old}
    )
    with pytest.raises(InputError, match=r"input_linear.weight .* has shape \[4, 200, 64\]"):
        Generator.from_pretrained(tmp_path, device="cpu")


def test_a_missing_expert_is_refused(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    rewrite_weights(tmp_path, lambda old: {name: old[name] for name in old if ".experts.3.w2" not in name})
    with pytest.raises(InputError, match=r"lacks .*experts\.3\.w2"):
        Generator.from_pretrained(tmp_path, device="cpu")


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 4.0, 9.0]}
LLAMA_LONGROPE = {**LONGROPE, "factor": 4.0, "original_max_position_embeddings": 8}
# What transformers 5 writes in place of the fields in FIELDS_OF_4, for a variant with some overrides.
FIELDS_OF_5 = {
    "llama": ("default", {"rope_theta": 50.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    "gpt_neox": (
        "parallel",
        {},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5}},
    ),
    "phi": (
        "normed_heads",
        {},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.75}},
    ),
    "phi3": (
        "longrope",
        {},
        {
            "original_max_position_embeddings": 20,
            "rope_parameters": {
                **LONGROPE,
                "rope_theta": 10000.0,
                "partial_rotary_factor": 0.75,
                "original_max_position_embeddings": 20,
            },
        },
    ),
    "qwen3": (
        "windowed",
        {
            "head_dim": 6,
            "max_position_embeddings": 32,
            "original_max_position_embeddings": 8,
            "rope_scaling": LLAMA_LONGROPE,
        },
        {"max_position_embeddings": 64, "rope_parameters": {**LLAMA_LONGROPE, "rope_theta": 10000.0}},
    ),
    "gemma3_text": (
        "scaled_global_rope",
        {},
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            }
        },
    ),
    "qwen3_moe": ("default", {}, {"num_local_experts": 5}),
}
FIELDS_OF_4 = (
    *("rope_theta", "rope_scaling", "rope_local_base_freq", "rotary_pct", "rotary_emb_base"),
    *("partial_rotary_factor", "original_max_position_embeddings", "num_experts"),
)


@pytest.mark.parametrize("model_type", FIELDS_OF_5)
def test_a_config_saved_by_transformers_5_reads_right(model_type, tmp_path, check_folder):
    variant, overrides, fields = FIELDS_OF_5[model_type]
    model = tiny.tiny_model(model_type, variant, **overrides)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    kept = {name: value for name, value in saved.items() if name not in FIELDS_OF_4}
    (tmp_path / "config.json").write_text(json.dumps(kept | fields))
    check_folder(model, calls=(((4, 22), 3),))


@pytest.mark.slow
def test_real_gpt2_gives_the_greedy_tokens_of_transformers():
    name = "openai-community/gpt2"
    generator = Generator.from_pretrained(name, device="cpu", batch_size=2)
    completions = generator.generate(["The capital of France is", "def main():"], SamplingParams(max_new_tokens=10))
    model = AutoModelForCausalLM.from_pretrained(name).float()
    for completion in completions:
        assert completion.token_ids == plain_greedy(model, completion.prompt_token_ids, 10)
