"""What the hybrids' checkpoints hold beyond the other families'."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_gen import InputError
from optimum_gen.diagnostics.tiny import tiny_config
from optimum_gen.model import registry
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from support.checker import check_generator, tiny_model
from support.plain import Generator

QWENS = [name for name in ("qwen3_5_text", "qwen3_next") if name in registry.model_types()]
REFUSED = [
    ("granitemoehybrid", "position_embedding_type", "alibi"),
    ("granitemoehybrid", "normalization_function", "layernorm"),
    ("granitemoehybrid", "hidden_act", "gelu"),
    *[("granitemoehybrid", "time_step_limit", [0.0, 0.1])] * IS_TRANSFORMERS_4,
    ("qwen3_next", "attn_output_gate", False),
    ("qwen3_5_text", "layer_types", ["linear_attention", "sliding_attention"]),
    ("qwen3_5_moe_text", "mlp_only_layers", [0]),
]


@pytest.mark.parametrize(("model_type", "name", "value"), [row for row in REFUSED if row[0] in registry.model_types()])
def test_an_unimplemented_option_is_refused_by_name(model_type, name, value):
    with pytest.raises(InputError, match=name):
        registry.find_family(model_type).architecture(tiny_config(model_type, **{name: value}))


def test_heads_must_divide_among_their_groups():
    with pytest.raises(InputError, match="heads=8, groups=3"):
        registry.find_family("granitemoehybrid").architecture(tiny_config("granitemoehybrid", mamba_n_groups=3))


@pytest.mark.parametrize("model_type", QWENS)
def test_a_stored_prediction_head_passes_without_a_warning(model_type, tmp_path, caplog):
    model, file = tiny_model(model_type), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    save_file({name: each.clone() for name, each in load_file(file).items()} | {"mtp.fc.weight": torch.ones(2)}, file)
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), model, [((9,), 2)])
    assert "are not used" not in caplog.text


@pytest.mark.parametrize("model_type", QWENS)
def test_quantizing_leaves_the_rates_and_decays_exact(model_type):
    model = copy.deepcopy(tiny_model(model_type))
    for matrix in (each for each in model.parameters() if each.dim() > 1):
        matrix.copy_(matrix.sign() * 127 / 1024)  # which int8 holds exactly, so any difference is a misplaced row
    generator = Generator(model, device="cpu", quantize="int8")
    check_generator(generator, model, [((9,), 2)])
    mixer = generator.model.model.layers[0].linear_attn
    plain = {name for name, child in mixer.named_children() if type(child) is torch.nn.Linear}
    assert plain in ({"in_proj_ba"}, {"in_proj_a", "in_proj_b"})


def test_a_granite_without_experts_loads_from_its_files(tmp_path):
    model = tiny_model("granitemoehybrid", "dense")
    model.save_pretrained(tmp_path)
    assert model.config.num_experts_per_tok == 0
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), model, [((9,), 2)])
