"""Measuring and quantizing with the real Neural Compressor, on its CPU path."""

import copy
import gc
import json
import os
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from fp8 import workflow
from fp8.workflow import MEASUREMENTS, PARAMS, PROMPTS, config, edit_nodes, measure, nodes, notices, quantized_linears
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import DIMENSIONS, tiny_variants
from optimum_gen.fp8 import store
from optimum_gen.loading import build as loading
from optimum_gen.loading.source import Source
from support.checker import check_generator, tiny_model
from support.checkpoints import ROOT, save_tiny
from support.plain import Generator

Q_PROJ = "model.layers.0.self_attn.q_proj"
QUANTIZING = sorted(file.stem for file in (ROOT / "quantization_config").glob("*quant*.json"))


@pytest.fixture
def model():
    return tiny_model("llama")


@pytest.fixture
def measured(model):
    measure(model)


def quantize(model, quant_config="maxabs_quant"):
    return Generator(model, quant_config=quant_config)


def logits(generator):
    return generator.model(PROMPTS[:1]).logits


def files(folder="hqt_output"):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def refusal(model, quant_config="maxabs_quant"):
    """The message, which must come before the weights load."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError) as caught:
        patch.setattr(loading, "load_decoder", lambda *arguments: pytest.fail("the weights were loaded"))
        quantize(model, quant_config)
    return str(caught.value)


def as_ranks(size):
    """Turn the one file into a set, in which each rank saw the largest input of only some layers."""
    whole = json.loads(MEASUREMENTS.read_text())
    for rank in range(size):
        own = {
            path: node if index % size == rank else node | {"inputs": [[[1e-4]]], "params": {"weight": [[1e-4]]}}
            for index, (path, node) in enumerate(whole["Nodes"].items())
        }
        Path(f"hqt_output/measure_hooks_maxabs_{rank}_{size}.json").write_text(json.dumps(whole | {"Nodes": own}))
    MEASUREMENTS.unlink()


@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_every_family_is_measured_and_quantized(model_type, variant):
    workflow.check_family(model_type, variant)


@pytest.mark.parametrize("name", QUANTIZING)
def test_every_built_in_config_quantizes(model, measured, name):
    quantized = quantized_linears(workflow.check_quantized(model, name))
    assert ("lm_head" in quantized) == (not name.endswith(("gemma", "phi", "deepseek_fp8", "deepseek_bf16")))
    assert (Q_PROJ in quantized) == (not name.endswith("mixtral"))


def test_measurements_are_the_maxima_that_transformers_sees(model):
    seen = {}

    def observe(path):
        return lambda module, operands: seen.update({(path, 0): operands[0].abs().max().item()})

    linears = {path: module for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    hooks = [module.register_forward_pre_hook(observe(path)) for path, module in linears.items()]
    model(torch.tensor(PROMPTS[:1]), logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    measure(model, PROMPTS[:1], SamplingParams(max_new_tokens=1), batch_size=3, bucket_size=64)
    assert workflow.inputs() == pytest.approx(seen, rel=1e-4)
    assert nodes()[Q_PROJ]["params"] == {"weight": [[linears[Q_PROJ].weight.abs().max().item()]]}


def test_measurements_agree_across_batch_sizes_and_buckets(model):
    workflow.check_measurements_ignore_padding(model)


def test_experts_that_were_never_reached_stay_in_high_precision():
    workflow.check_unreached_experts()


def test_other_tools_can_read_the_files(model):
    measure(model, quant_config="maxabs_measure_include_outputs")
    pickled = np.load(MEASUREMENTS.with_suffix(".npz"), allow_pickle=True)["arr_0"].item()
    assert pickled["Mode"] == "DynamicRange"
    assert pickled["Nodes"][Q_PROJ]["outputs"][0].tolist() == nodes()[Q_PROJ]["outputs"][0]
    assert json.loads(Path("hqt_output/measure_hooks_maxabs_mod_list.json").read_text()) == list(nodes())


def test_any_world_size_merges_to_the_same_scales(model, measured):
    expected = logits(quantize(model))
    as_ranks(12)
    assert torch.equal(logits(quantize(model)), expected)


def test_no_npz_is_loaded_and_quantizing_writes_nothing(model, measured):
    expected = logits(quantize(model))
    for name in ("measure_hooks_maxabs", "measure_hooks_maxabs_MAXABS_POW2", "measure_hooks_maxabs_MAXABS_HW"):
        Path(f"hqt_output/{name}.npz").write_text("loading this would fail")
    before = files()
    assert torch.equal(logits(quantize(model)), expected)
    assert files() == before
    MEASUREMENTS.unlink()
    assert "copy the .json files too" in refusal(model)


def test_new_measurements_retire_other_world_sizes_and_cached_scales(model, measured):
    as_ranks(2)
    for name in ("measure_hooks_maxabs_MAXABS_HW_0_2.npz", "measure_notes.txt", "measure_hooks_maxabs_old.json"):
        Path("hqt_output", name).write_text("kept")
    before = files()
    measure(model, PROMPTS[1:2])
    ours = {f"measure_hooks_maxabs{ending}" for ending in (".json", ".npz", "_mod_list.json")}
    others = {"measure_notes.txt", "measure_hooks_maxabs_old.json"}
    assert files().keys() == ours | others
    [backup] = Path("hqt_output").glob("backup_*")
    assert files(backup) == {name: data for name, data in before.items() if name not in others}


def test_the_newest_complete_set_is_used(model, measured):
    expected = logits(quantize(model, "maxabs_quant_arbitrary"))
    shutil.copy(MEASUREMENTS, "whole.json")
    as_ranks(2)
    shutil.copy("whole.json", MEASUREMENTS)
    edit_nodes(lambda stored: stored[Q_PROJ].update(inputs=[[[1000.0]]]))
    os.utime(MEASUREMENTS, (1, 1))
    shutil.copy(MEASUREMENTS, "hqt_output/measure_hooks_maxabs_0_4.json")
    with notices() as logged:
        assert torch.equal(logits(quantize(model, "maxabs_quant_arbitrary")), expected)
    assert "newest complete one: hqt_output/measure_hooks_maxabs_0_2.json" in logged()


def test_a_run_that_never_saves_keeps_its_measurements_beside_the_earlier_ones(model, measured):
    before = files()
    generator = Generator(model, quant_config="maxabs_measure")
    generator.save_measurements()  # before any text
    generator.generate(PROMPTS, PARAMS)
    assert files() == before
    with notices() as logged:
        del generator
        gc.collect()
    assert "ended before save_measurements()" in logged()
    assert files() == before == files("hqt_output/unsaved")
    MEASUREMENTS.unlink()
    assert "left some in hqt_output/unsaved" in refusal(model)


def test_a_failed_write_is_reported_and_leaves_earlier_measurements(model, measured, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = files()
    generator = Generator(model, quant_config="maxabs_measure")
    generator.generate(PROMPTS[1:2], PARAMS)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(store.os, "fsync", full)
        generator.save_measurements()
    assert files() == before
    generator.save_measurements()
    assert files() != before


def test_values_that_overflowed_do_not_replace_earlier_measurements(model, measured):
    before, broken = files(), tiny_model.__wrapped__("llama")
    broken.model.norm.weight[0] = float("inf")
    generator = Generator(broken, quant_config="maxabs_measure")
    with pytest.raises(GenerationError, match="NaN or infinite"):
        generator.generate(workflow.PROMPTS, workflow.PARAMS)
    with pytest.raises(InputError, match="lm_head has a value that is not a finite number"):
        generator.save_measurements()
    assert files() == before


def test_a_finished_run_frees_its_model(model, measured):
    for name in ("maxabs_quant", "maxabs_measure"):
        weight = weakref.ref(quantize(model, name).model.lm_head.weight)
        gc.collect()
        gc.collect()
        assert weight() is None


def test_quantizing_without_measurements_names_the_step_to_run(model):
    assert "QUANT_CONFIG=maxabs_measure" in refusal(model)
    assert 'MEASURE and dump_stats_path "mine/m"' in refusal(model, config(dump_stats_path="mine/m"))
    assert Q_PROJ in quantized_linears(quantize(model, "unit_scale_quant"))


def test_a_missing_rank_is_refused(model, measured):
    as_ranks(3)
    Path("hqt_output/measure_hooks_maxabs_1_3.json").unlink()
    assert "incomplete: measure_hooks_maxabs_1_3.json is missing" in refusal(model)


@pytest.mark.parametrize("value", [float("nan"), -1.0, "1.0", [], None])
def test_a_damaged_value_is_refused(model, measured, value):
    edit_nodes(lambda stored: stored[Q_PROJ].update(inputs=[[[value]]]))
    assert f"is damaged: {Q_PROJ}" in refusal(model)


def test_a_file_that_was_cut_short_is_refused(model, measured):
    MEASUREMENTS.write_bytes(MEASUREMENTS.read_bytes()[:500])
    assert "measure_hooks_maxabs.json is damaged" in refusal(model)


def test_a_missing_linear_is_an_error_unless_the_config_excuses_it(model, measured):
    edit_nodes(lambda stored: stored.pop(Q_PROJ))
    assert f"lack {Q_PROJ}," in refusal(model)
    for excuse in ({"blocklist": {"names": [r"0\.self_attn\.q"]}}, {"ignore_modules_wo_measures": True}):
        quantized = quantized_linears(quantize(model, config(**excuse)))
        assert Q_PROJ not in quantized and len(quantized) == 14


def test_another_models_measurements_are_refused(model, measured):
    assert "has no model.layers.1." in refusal(tiny_model("llama", num_hidden_layers=1))
    assert "lack model.layers.2." in refusal(tiny_model("llama", num_hidden_layers=3))
    assert "another model's" in refusal(tiny_model("gpt2"))
    assert "another model, revision or adapter" in refusal(tiny_model("llama", seed=1))
    tuned = tiny_model.__wrapped__("llama")
    tuned.lm_head.weight *= 1.05
    with pytest.raises(InputError, match="the weights of lm_head"):
        quantize(tuned)


def test_a_layer_of_zeros_stays_in_high_precision():
    model = tiny_model.__wrapped__("llama")
    model.model.layers[0].mlp.up_proj.weight.zero_()
    measure(model)
    generator = quantize(model, "pow2_quant")
    assert logits(generator).isfinite().all()
    assert "model.layers.0.mlp.up_proj" not in quantized_linears(generator)


def test_a_scale_method_may_be_an_object(model, measured):
    def method(**weight):
        parts = {"granularity": "PTS", "scale_value_type": "MAXABS", "rounding_method": "HW_ALIGNED"}
        return {"default": {"weight": parts | {"backoff": 0.5} | weight, "activation": parts | {"backoff": 0.25}}}

    assert torch.equal(logits(quantize(model, config(scale_method=method()))), logits(quantize(model)))
    assert "Neural Compressor rejects" in refusal(model, config(scale_method=method(granularity="PER_ROW")))


def test_lists_that_match_nothing_are_pointed_out(model, measured):
    with notices() as logged, pytest.raises(InputError, match="leaves no module"):
        quantize(model, config(allowlist={"names": ["lm_haed"]}))
    assert "'lm_haed', which matches no module" in logged()


def test_other_obstacles_are_found_before_the_model_loads(model, monkeypatch):
    Path("taken").touch()
    assert "Cannot write" in refusal(model, config("MEASURE", dump_stats_path="taken/measure"))
    unregistered = AutoModelForCausalLM.from_config(AutoConfig.for_model("olmo", **DIMENSIONS))
    assert "'olmo' has none" in refusal(unregistered, "maxabs_measure")
    monkeypatch.setitem(sys.modules, "neural_compressor.torch", None)
    assert "pip install 'neural-compressor-pt>=" in refusal(model, "maxabs_measure")


def test_calibrate_compares_on_text_that_it_did_not_measure(capsys):
    model = save_tiny("model")
    texts = ["The first line.", "A second one.", "Third in turn.", "Four is enough.", "Held out: zzz!"]
    Path("texts.txt").write_text("\n".join(texts + texts[:2]))
    assert main(["calibrate", "model", "--prompt_file", "texts.txt", "--quant_config", config(hp_dtype="FP32")]) == 0
    report = capsys.readouterr().out
    rows = {line[:24].strip(): line[24:].split() for line in report.splitlines()}
    calibrated = workflow.inputs()

    generator = Generator.from_pretrained("model", quant_config="maxabs_measure")
    ids = [generator.processor.encode(text) for text in texts]
    generator.score([(text[:1], text[1:]) for text in ids[:4]])
    generator.save_measurements()
    assert calibrated == workflow.inputs()
    held_out = torch.tensor(ids[4:])
    [score] = Generator.from_pretrained("model", quant_config="maxabs_quant").score([(ids[4][:1], ids[4][1:])])
    expected = [model(held_out, labels=held_out).loss.exp().item(), np.exp(-np.mean(score.token_logprobs))]
    assert list(map(float, rows["Perplexity"][:2])) == pytest.approx(expected, rel=1e-4)
    assert float(rows["Weights (MiB)"][0]) == pytest.approx(model.num_parameters() * 4 / 2**20, abs=1e-3)
    assert float(rows["Weights (MiB)"][1]) < float(rows["Weights (MiB)"][0]) / 2
    assert 0 < float(rows["Top-1 agreement"][0].rstrip("%")) <= 100

    pasted = json.loads("{" + report.splitlines()[-1] + "}")
    named = {line.split()[1] for line in report.splitlines() if line[:8].endswith("%")}
    generator = Generator.from_pretrained("model", quant_config=config(**pasted))
    assert workflow.linear_dtypes(generator).keys() - quantized_linears(generator) == named != set()


def test_calibrate_needs_two_texts(capsys):
    save_tiny("model")
    Path("texts.txt").write_text("The same.\nThe same.\n")
    assert main(["calibrate", "model", "--prompt_file", "texts.txt"]) == 2
    assert "at least two different texts" in capsys.readouterr().err
    assert not MEASUREMENTS.exists()


def test_adapters_mix_over_quantized_weights():
    workflow.check_adapters()


# Weights that are stored transposed, in stacks, and with their rows in another order than they are held in.
@pytest.mark.parametrize(
    ("model_type", "scale_method"),
    [
        ("gpt2", "maxabs_arbitrary"),
        ("granitemoe", "maxabs_arbitrary"),
        ("gpt_neox", "act_maxabs_pow2_weights_pcs_maxabs_pow2"),
    ],
)
def test_a_saved_model_gives_the_same_logits(model_type, scale_method):
    model = tiny_model(model_type)
    measure(model, [[7]])
    workflow.check_saved(model, config(scale_method=scale_method), "saved_fp8_config.json")


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen2_moe"])
def test_transformers_can_check_a_saved_mixture(model_type):
    tiny_model(model_type).save_pretrained("model")
    saving = config(scale_method="unit_scale", blocklist={"names": [r"experts\.0\."]})
    saved = "inc_quantized_model"
    Generator.from_pretrained("model", quant_config=saving, save_quantized_model_with_inc=True)
    before, after = (set(Source.from_pretrained(each).open_checkpoint().names()) for each in ("model", saved))
    assert all("_linear." in name for name in before - after)  # only a stack loses its name
    reference = Source.from_pretrained(saved).load_plain_model()
    check_generator(Generator.from_pretrained(saved), reference, (((7,), 2),))


def test_what_cannot_be_saved_or_quantized_is_refused(model, measured):
    for quant_config, message in (("", "needs a QUANT_CONFIG"), (config(fp8_config="E5M2"), "saves E4M3")):
        with pytest.raises(InputError, match=message):
            Generator(model, quant_config=quant_config, save_quantized_model_with_inc=True)
    with pytest.raises(InputError, match="quant_method fp8, and these are int8"):
        Generator(model, quant_config="maxabs_quant", quantize="int8")


def test_calibrate_finds_the_layer_that_does_the_harm(capsys):
    model = copy.deepcopy(save_tiny("model", num_hidden_layers=4))
    # The same function, but for one feature so large that it leaves the others no range.
    mlp = model.model.layers[2].mlp
    mlp.up_proj.weight[0] *= 2**20
    mlp.down_proj.weight[:, 0] /= 2**20
    model.save_pretrained("model")
    Path("texts.txt").write_text("The first line, which is measured.\nThe second, which is not.\n")
    command = ["calibrate", "model", "--prompt_file", "texts.txt", "--max_divergence"]
    assert main([*command, "0"]) == 2 and "above 0" in capsys.readouterr().err
    assert main([*command, "5", "--save_quantized_model_with_inc"]) == 0
    report = capsys.readouterr().out.splitlines()
    listed = [line[10:] for line in report if line[:8].endswith("%")]
    assert listed[0] == "layer 2" and len(listed) < 4  # random weights are sensitive, so another layer may follow
    generator = Generator.from_pretrained("model", quant_config=report[-1].partition("=")[2])
    left_out = workflow.linear_dtypes(generator).keys() - quantized_linears(generator)
    assert sorted(f"layer {path.split('.')[2]}" for path in left_out) == sorted(listed * 7)
    saved = Generator.from_pretrained("inc_quantized_model", quant_config="inc_quantized_model/saved_fp8_config.json")
    assert quantized_linears(saved) == quantized_linears(generator)


def test_new_measurements_are_as_private_as_those_that_they_replace(model, measured):
    MEASUREMENTS.chmod(0o600)
    generator = Generator(model, quant_config="maxabs_measure")
    generator.generate(PROMPTS[1:2], PARAMS)
    generator.save_measurements()
    assert {file.stat().st_mode & 0o777 for file in MEASUREMENTS.parent.glob("measure*")} == {0o600}
