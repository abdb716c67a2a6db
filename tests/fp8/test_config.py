"""Reading QUANT_CONFIG files, and fitting them to a run."""

import sys
from pathlib import Path

import pytest
from fp8.workflow import config, notices

from optimum_gen import InputError
from optimum_gen.fp8.adapt import compressor_settings
from optimum_gen.fp8.compressor import Compressor
from optimum_gen.fp8.config import named_config, read_config
from optimum_gen.options import Options
from optimum_gen.startup.defaults import fit_options
from support.checkpoints import ROOT

BUILT_IN = {
    "maxabs_measure": None,
    "maxabs_measure_include_outputs": None,
    "maxabs_quant": "maxabs_hw",
    "maxabs_quant_scalar_scales": "maxabs_hw",
    "maxabs_quant_arbitrary": "maxabs_arbitrary",
    "pow2_quant": "maxabs_pow2",
    "unit_scale_quant": "unit_scale",
    "weight_opt_quant": "maxabs_hw_opt_weight",
    "act_maxabs_pow2_weights_pcs_opt_pow2_quant": "act_maxabs_pow2_weights_pcs_opt_pow2",
    "maxabs_quant_gemma": "maxabs_hw",
    "maxabs_quant_phi": "maxabs_hw",
    "maxabs_quant_mixtral": "maxabs_hw",
    "maxabs_measure_deepseek_fp8": None,
    "maxabs_quant_deepseek_fp8": "maxabs_hw",
    "maxabs_quant_deepseek_bf16": "maxabs_hw",
}


@pytest.mark.parametrize(("name", "method"), BUILT_IN.items())
def test_a_built_in_config_is_found_by_name_or_path(name, method):
    with notices() as logged:
        found = [read_config(given) for given in (name, f"{name}.json", f"{ROOT}/quantization_config/{name}.json")]
    assert found[0].settings == found[1].settings == found[2].settings
    assert found[0].measures == (method is None)
    assert found[0].settings["scale_method"] == (method or "maxabs_hw")
    assert found[0].stem == Path("hqt_output/measure_hooks_maxabs")
    assert not logged()


def test_the_option_wins_over_the_variable_and_a_file_over_a_name(monkeypatch):
    monkeypatch.setenv("QUANT_CONFIG", "pow2_quant")
    assert [named_config(Options(quant_config=given)) for given in (None, Path("a"), "")] == ["pow2_quant", "a", ""]
    Path("pow2_quant.json").write_text('{"mode": "MEASURE"}')
    assert read_config("pow2_quant.json").measures


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_letter_case_byte_order_marks_and_line_ends_make_no_difference(encoding):
    text = (ROOT / "quantization_config/maxabs_quant_phi.json").read_text()
    text = text.replace("QUANTIZE", "Quantize").replace("maxabs_hw", "MAXABS_HW").replace("\n", "\r\n")
    Path("mine.json").write_bytes(text.encode(encoding))
    assert read_config("mine.json").settings == read_config("maxabs_quant_phi").settings


def test_older_spellings_are_understood():
    lists = {"whitelist": {"types": [], "names": []}, "blacklist": {"types": ["Matmul"], "names": "lm_head"}}
    with notices() as logged:
        found = read_config(config(**lists, method="HOOKS", quantize_weight=False, use_qdq="True"))
    assert not logged()
    assert found.settings["use_qdq"] is True
    modules = [("lm_head", "Linear"), ("a.matmul_qk", "Matmul"), ("a.q_proj", "Linear")]
    assert [found.selects(*module) for module in modules] == [False, False, True]


def test_a_misspelt_key_is_refused_and_a_foreign_one_is_named():
    with pytest.raises(InputError, match=r"'scale_metod' is not a known key. Did you mean scale_method\?"):
        read_config(config(scale_metod="maxabs_pow2"))
    with pytest.raises(InputError, match=r"Did you mean blocklist.names\?"):
        read_config(config(blocklist={"name": ["lm_head"]}))
    with notices() as logged:
        read_config(config(extra={"a": 1}))
    assert "'extra'" in logged()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"mode": "MEASURE",\n}', "not valid JSON.*line 2"),
        ("[]", "one JSON object"),
        ("{}", '"mode" is missing'),
        ('{"mode": "QUANTISE"}', "Did you mean QUANTIZE"),
        ('{"mode": "SHAPE"}', "one of: MEASURE, QUANTIZE"),
        ('{"mode": "QUANTIZE", "scale_method": "maxabs_pw2"}', "Did you mean maxabs_pow2"),
        ('{"mode": "QUANTIZE", "use_qdq": "maybe"}', "one of: true, false"),
        ('{"mode": "QUANTIZE", "dump_stats_path": 3}', "a folder and a file prefix"),
        ('{"mode": "QUANTIZE", "blocklist": ["lm_head"]}', "must be an object"),
        ('{"mode": "QUANTIZE", "blocklist": {"names": ["*head"]}}', "not a regular expression"),
        ('{"mode": "QUANTIZE", "blocklist": {"names": [""]}}', "none of them empty"),
    ],
)
def test_a_malformed_config_is_refused(text, message):
    Path("mine.json").write_text(text)
    with pytest.raises(InputError, match=f"mine.json.*{message}"):
        read_config("mine.json")


@pytest.mark.parametrize("given", ["maxabs_mesure", "./quantization_config/maxabs_measure.json"])
def test_a_missing_config_is_refused_with_the_nearest_name(given):
    with pytest.raises(InputError, match=r"Did you mean maxabs_measure\?"):
        read_config(given)


def test_only_measuring_gives_up_the_batch_and_only_a_cpu_its_graphs():
    asked = {"batch_size": 4, "flash_attention_causal_mask": True, "use_hpu_graphs": True}
    measuring, quantizing = read_config("maxabs_measure"), read_config("maxabs_quant")
    on_card = Options(device="hpu", dtype="bfloat16", use_hpu_graphs=True, use_flash_attention=False)
    assert fit_options(Options(device="hpu", **asked), measuring) == on_card
    assert fit_options(Options(device="cpu", **asked), quantizing) == Options(
        device="cpu", batch_size=4, flash_attention_causal_mask=True, use_hpu_graphs=False
    )


def test_a_cpu_says_what_it_adapted_and_a_card_adapts_nothing():
    with notices() as logged:
        assert compressor_settings(read_config("weight_opt_quant"), "hpu", "bfloat16") == {
            "mode": "QUANTIZE",
            "scale_method": "maxabs_hw_opt_weight",
            "hp_dtype": "BF16",
        }
        assert not logged()
        settings = compressor_settings(read_config("weight_opt_quant"), "cpu", "float32")
    assert (settings["scale_method"], settings["use_qdq"]) == ("maxabs_pow2", True)
    assert "maxabs_hw_opt_weight became maxabs_pow2" in logged()
    assert "the KV cache stay in high precision" in logged()


def test_what_a_device_cannot_do_is_refused():
    with pytest.raises(InputError, match="not on cuda"):
        compressor_settings(read_config("maxabs_quant"), "cuda", "float32")
    with pytest.raises(InputError, match="needs a Gaudi card"):
        compressor_settings(read_config(config(dynamic_quantization=True)), "cpu", "float32")
    with pytest.raises(InputError, match="not float16"):
        fit_options(Options(device="cpu", dtype="float16"), read_config("maxabs_quant"))


def test_a_neural_compressor_too_old_for_transformers_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "neural_compressor.py").write_text("import transformers.modeling_utils as utils\nutils.Conv1D\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "neural_compressor"]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(InputError, match=r"beside transformers 5.*Conv1D.*pip install 'transformers==4\.55"):
        Compressor("cpu", {})
