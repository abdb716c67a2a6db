"""The LoRA that peft gives a mixture of experts, against peft's own unmerged model."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from optimum_gen import InputError
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.loading.source import Source
from support.checker import check_generator
from support.plain import Generator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CALLS = (((6,), 2),)
USUAL = {"target_modules": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
DOWN = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
ADAPTERS = {
    "usual": ("qwen3_moe", USUAL),
    "shared experts": ("deepseek_v3", USUAL),
    "router, under an older name": ("mixtral", {"target_modules": "all-linear"}),
    "transposed stacks": ("gpt_oss", STACKS | {"use_rslora": True, "alpha_pattern": {"down_proj": 3}}),
    "one stack": ("qwen2_moe", DOWN),
    "ungated experts": ("nemotron_h", STACKS | {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    "llama 4": ("llama4_text", STACKS),
    "renamed stacks": ("granitemoe", STACKS),
}


def save_both(folder, model_type, settings):
    """Writes the model and an adapter, and returns peft's model of those files."""
    tiny_model(model_type).save_pretrained(folder / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    peft.get_peft_model(load(folder), config).save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(load(folder), folder / "adapter").eval()


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "base", attn_implementation="eager")


@pytest.mark.parametrize(("model_type", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_files_a_loaded_model_and_the_plain_model_equal_peft(tmp_path, model_type, settings):
    expected, adapter = save_both(tmp_path, model_type, settings), str(tmp_path / "adapter")
    check_generator(Generator.from_pretrained(tmp_path / "base", peft_model=adapter, device="cpu"), expected, CALLS)
    check_generator(Generator(load(tmp_path), peft_model=adapter, device="cpu"), expected, CALLS)

    source, tokens = Source.from_pretrained(str(tmp_path / "base"), peft_model=adapter), torch.tensor([[5, 6, 7, 8]])
    assert any(change.factors for change in source.adapter.changes.values())
    torch.testing.assert_close(source.load_plain_model()(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=0)
    assert (load(tmp_path)(tokens).logits - expected(tokens).logits).abs().max() > 0.01, "the adapter must matter"


def test_what_does_not_fit_is_refused_without_any_weights(tmp_path):
    def refused(message, **options):
        with pytest.raises(InputError, match=message):
            Generator.from_pretrained(tmp_path / "base", device="cpu", **options)

    save_both(tmp_path, "qwen3_moe", STACKS)
    (tmp_path / "base/model.safetensors").unlink()
    adapter = tmp_path / "adapter"
    refused("a LoRA on the parameter .*experts.*--peft_model", adapters={"own": adapter})

    file = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in tensors.items() if "base_layer" not in name}, file)
    refused("incomplete .*gate_up_proj", peft_model=str(adapter))

    save_file(tensors, file)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"target_parameters": ["gate_up_proj"]}))
    refused("made for another model", peft_model=str(adapter))
