"""The model that runs is the one that was named: no stored tensor or trusted code is passed over, and none drifts."""

import gc
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen import Generator, InputError
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import DIMENSIONS, tiny_model
from optimum_gen.loading.source import Source
from optimum_gen.planning import fit

TOKENS = torch.arange(3, 40)[None]
PAIRS = [(list(range(3, 40)), [41, 42, 43])]
UP = "model.layers.1.mlp.up_proj"
WITH_AND_WITHOUT_FAMILY = pytest.mark.parametrize("model_type", ["llama", "olmo"])


def build(model_type):
    if model_type != "olmo":
        return tiny_model(model_type)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **DIMENSIONS)).eval()


def save_with(model, folder, more):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors") | more
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


@WITH_AND_WITHOUT_FAMILY
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.self_attn.sinks",
        "model.layers.2.mlp.up_proj.weight",
        f"{UP}.weight_scale",
        f"{UP}.lora_A.weight",
        "model.embedding_norm.weight",
        "lm_head.bias",
    ],
)
def test_an_unread_tensor_of_the_model_itself_is_refused(model_type, name, tmp_path):
    save_with(build(model_type), tmp_path, {name: torch.ones(4)})
    with pytest.raises(InputError, match=f"holds {name}, for which its config has no use"):
        Generator.from_pretrained(tmp_path, device="cpu")


@WITH_AND_WITHOUT_FAMILY
def test_tensors_that_cannot_change_an_answer_pass(model_type, tmp_path, caplog):
    silent = ["model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.rotary_emb.inv_freq", f"{UP}._extra_state"]
    named = ["v_head.summary.weight", "model.vision_tower.proj.weight"]
    model = build(model_type)
    save_with(model, tmp_path, dict.fromkeys(silent + named, torch.ones(4)) | {f"{UP}.bias": torch.zeros(4)})
    logits = Generator.from_pretrained(tmp_path, device="cpu").model(TOKENS).logits
    torch.testing.assert_close(logits, model(TOKENS).logits, atol=1e-4, rtol=0)
    assert all(name in caplog.text for name in named) and "model.layers" not in caplog.text


@WITH_AND_WITHOUT_FAMILY
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_codes_are_not_taken_for_weights(model_type, dtype, tmp_path):
    model = build(model_type)
    save_with(model, tmp_path, {f"{UP}.weight": (model.get_submodule(UP).weight.detach() * 100).to(dtype)})
    with pytest.raises(InputError, match=f"{UP}.weight .* is quantized"):
        Generator.from_pretrained(tmp_path, device="cpu")


@WITH_AND_WITHOUT_FAMILY
def test_a_format_in_modelopts_file_is_read_or_refused_without_any_weights(model_type, tmp_path, capsys):
    build(model_type).config.save_pretrained(tmp_path)
    file = tmp_path / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}))
    assert Source.from_pretrained(str(tmp_path)).stored_format is None
    file.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert Source.from_pretrained(str(tmp_path)).stored_format.name == "ModelOpt"
    file.write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(InputError, match=r"ModelOpt.* quant_algo='w4a8_awq'.* Use the original"):
        Source.from_pretrained(str(tmp_path))
    assert main(["plan", str(tmp_path)]) != 0
    assert "ModelOpt" in capsys.readouterr().err


OWN_CODE = """
from transformers import LlamaForCausalLM


class Hotter(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda module, inputs, output: output * 3)
"""


def test_trusted_code_runs_in_place_of_the_family(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, model = tmp_path / "hotter", tiny_model("llama")
    model.config.auto_map = {"AutoModelForCausalLM": "own.Hotter"}
    model.save_pretrained(folder)
    (folder / "own.py").write_text(OWN_CODE)
    loaded = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    for generator, factor in (
        (Generator.from_pretrained(folder, device="cpu", trust_remote_code=True), 3),
        (Generator(loaded, device="cpu"), 3),
        (Generator.from_pretrained(folder, device="cpu"), 1),
    ):
        torch.testing.assert_close(generator.model(TOKENS).logits, model(TOKENS).logits * factor, atol=1e-4, rtol=0)
    assert main(["plan", str(folder), "--trust_remote_code"]) != 0
    assert "cannot be planned" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"use_hpu_graphs": False, "page_size": 16}),
        ("llama", {"use_hpu_graphs": True}),
        ("llama", {"quantize": "int8"}),
        ("llama", {"use_hpu_graphs": False, "disk_offload": True}),
        ("gpt2", {}),
        ("mixtral", {"use_hpu_graphs": False}),
        ("deepseek_v3", {}),
        ("olmo", {}),
    ],
)
def test_a_wrapped_model_answers_as_it_was_given_after_its_owner_trains_it(model_type, options):
    model = build(model_type)
    with mock.patch.object(fit, "must_stream", return_value=True):
        generator = Generator(model, device="cpu", **options)
    before = generator.score(PAIRS)[0].logprob
    for tensor in model.state_dict().values():
        tensor.add_(torch.randn_like(tensor), alpha=0.1)
    assert generator.score(PAIRS)[0].logprob == pytest.approx(before, abs=1e-4)


def test_a_wrapped_models_tied_weight_is_copied_once():
    copied = Generator(tiny_model("llama", tie_word_embeddings=True), device="cpu", use_hpu_graphs=False).model
    assert copied.lm_head.weight.data_ptr() == copied.model.embed_tokens.weight.data_ptr()


def test_a_wrapped_models_hooks_are_kept_but_transformers_own_cost_no_family():
    model = tiny_model("llama")
    model(TOKENS, output_hidden_states=True)
    model.enable_input_require_grads()
    assert Source.from_model(model, None).family is not None
    model.get_input_embeddings().register_forward_hook(lambda _module, _inputs, output: output * 12)
    torch.testing.assert_close(Generator(model, device="cpu").model(TOKENS).logits, model(TOKENS).logits)


def test_a_wrapped_models_own_forward_is_kept():
    class Doubled(torch.nn.Linear):
        def forward(self, hidden):
            return 2 * super().forward(hidden)

    model = tiny_model("llama")
    model.get_submodule(UP).__class__ = Doubled
    torch.testing.assert_close(Generator(model, device="cpu").model(TOKENS).logits, model(TOKENS).logits)


@WITH_AND_WITHOUT_FAMILY
def test_deleting_a_wrapped_model_frees_its_weights(model_type):
    model = build(model_type)
    storage = StorageWeakRef(model.get_submodule(UP).weight.untyped_storage())
    generator = Generator(model, device="cpu")
    del model
    gc.collect()
    assert storage.expired() and generator.score(PAIRS)[0].logprob < 0
