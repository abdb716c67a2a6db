"""Every registered family against plain transformers, on the CPU."""

import copy
import importlib
import json
import re

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig

from optimum_gen import InputError
from optimum_gen.diagnostics.few_layers import WINDOW_FIELDS
from optimum_gen.diagnostics.tiny import tiny_variants
from optimum_gen.model import registry
from support.checker import TOLERANCE, check_family, random_prompts, tiny_model
from support.checkpoints import ROOT
from support.configs import default_config
from support.plain import Generator

LENGTH = 12  # longer than the window of any tiny variant
FLASH = {"use_flash_attention": True}
SETTINGS = {
    "plain": {},
    "growing_cache": {"batch_size": 2, "bucket_size": 8, "prefill_chunk": 8},
    "internal_buckets_flash": {"batch_size": 3, "bucket_size": 8, "bucket_internal": True, **FLASH},
    "reused_cache_causal_flash": {"batch_size": 4, "reuse_cache": True, "flash_attention_causal_mask": True, **FLASH},
    "tuned": {"use_hpu_graphs": True},
    "tuned_chunks": {
        "use_hpu_graphs": True,
        "batch_size": 3,
        "bucket_size": 8,
        "bucket_internal": True,
        "prefill_chunk": 5,
    },
}


def if_installed(*rows):
    return [row for row in rows if row[0] in registry.model_types()]


def architecture_of(model_type, variant):
    return registry.find_family(model_type).architecture(tiny_model(model_type, variant).config)


@pytest.mark.parametrize(
    "setting", [pytest.param(name, marks=pytest.mark.quick if name == "plain" else ()) for name in SETTINGS]
)
@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_logits_match_transformers(model_type, variant, setting):
    generator = check_family(model_type, variant, device="cpu", **SETTINGS[setting])
    assert generator.device.is_tuned == setting.startswith("tuned")


@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_bfloat16_is_as_near_float32_as_transformers_is(model_type, variant):
    model, tokens = tiny_model(model_type, variant), torch.tensor(random_prompts([12, 12]))
    exact = model(tokens).logits

    def error(logits):
        return (logits - exact).abs().median()  # a median, since rounding may send a token to another expert

    allowed = 2 * error(copy.deepcopy(model).bfloat16()(tokens).logits)
    for graphs in (False, True):
        assert (
            error(Generator(model, device="cpu", dtype="bfloat16", use_hpu_graphs=graphs).model(tokens).logits)
            < allowed
        )


def windows_of(model_type, variant):
    """The fields with which a tiny variant sets a window."""
    fields = registry.find_family(model_type).variants[variant]
    return {name: fields[name] for name in WINDOW_FIELDS if name in fields}


def test_only_a_variant_that_sets_a_window_has_one():
    for label in tiny_variants():
        shortest = min(kind.window or LENGTH for kind in architecture_of(*label).layers)
        assert (shortest < LENGTH) == bool(windows_of(*label)), label


@pytest.mark.parametrize(("model_type", "variant"), [label for label in tiny_variants() if windows_of(*label)])
def test_a_window_hides_exactly_the_keys_beyond_it(model_type, variant):
    """Both references are transformers' own: with the window, and with one that holds the whole text."""
    windows = windows_of(model_type, variant)
    model = tiny_model(model_type, variant)
    unlimited = tiny_model(model_type, variant, **dict.fromkeys(windows, 2 * LENGTH))
    tokens = torch.tensor(random_prompts([LENGTH]))

    logits = Generator(model, device="cpu").model(tokens).logits
    torch.testing.assert_close(logits, model(tokens, use_cache=False).logits, atol=TOLERANCE, rtol=0)
    gaps = (logits - unlimited(tokens, use_cache=False).logits)[0].abs().amax(-1)
    assert (gaps > TOLERANCE).tolist() == [position >= min(windows.values()) for position in range(LENGTH)]


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt_bigcode", {"add_cross_attention": True}, "add_cross_attention"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ("qwen2_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("falcon", {"new_decoder_architecture": True, "parallel_attn": False}, "parallel_attn"),
        ("falcon", {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("mpt", {"attn_config": {"alibi": False}}, "attn_config.alibi=False"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm"),
        ("mpt", {"no_bias": False}, "no_bias"),
        ("mpt", {"logit_scale": 0.5}, "logit_scale"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type"),
        ("mixtral", {"num_experts_per_tok": 9}, "9 experts"),
        ("deepseek_v2", {}, "num_experts_per_tok"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "num_experts_per_tok": 6}, "n_group"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 7}, "n_group=7"),
        ("deepseek_v3", {"n_group": 128, "topk_group": 3}, "topk_group=3"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("xglm", {"add_cross_attention": True}, "add_cross_attention"),
        ("xglm", {"pad_token_id": 7}, "pad_token_id"),
        ("codegen", {"n_head": 2}, "n_head=2"),
        ("smollm3", {"num_hidden_layers": 1, "sliding_window": 4, "layer_types": ["sliding_attention"]}, "use_sliding"),
        *if_installed(
            ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
            ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
            ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers"),
            ("hunyuan_v1_dense", {"use_cla": True}, "use_cla"),
            ("hunyuan_v1_dense", {"use_qk_norm": False}, "use_qk_norm"),
            ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "llama_4_scaling_beta"),
        ),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(model_type, fields, named):
    with pytest.raises(InputError, match=named):
        registry.find_family(model_type).architecture(AutoConfig.for_model(model_type, **fields))


@pytest.mark.parametrize("model_type", registry.model_types())
def test_the_default_config_is_accepted(model_type):
    config = default_config(model_type)
    assert len(registry.find_family(model_type).architecture(config).layers) == config.num_hidden_layers


@pytest.mark.parametrize("model_type", registry.built_in_types())
def test_a_family_that_transformers_lacks_names_the_version(model_type, tmp_path, monkeypatch):
    needed = getattr(importlib.import_module(f"{registry.PACKAGE}.{model_type}"), "NEEDS_TRANSFORMERS", "4.55")
    if Version(transformers.__version__) >= Version(needed):
        check_family(model_type, calls=[((5,), 2)], device="cpu")  # the release that it asks for is enough
        monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, model_type)

    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for refused in (lambda: registry.find_family(model_type), lambda: Generator.from_pretrained(tmp_path)):
        with pytest.raises(InputError, match=f"'{model_type}' needs transformers {needed} or later"):
            refused()


def test_common_code_names_no_family():
    names = "|".join(name for name in registry.built_in_types() if name != "opt")  # also part of FP8's method names
    quoted = re.compile(rf"""["'](?:{names})["']|models(?:\.| import )(?:{names}|opt)\b|model_type.*["']opt["']""")
    found = {
        f"{path.relative_to(ROOT)}: {match}"
        for path in (ROOT / "optimum_gen").rglob("*.py")
        for match in quoted.findall(path.read_text())
    }
    # Formats of tool calls bear vLLM's names for them. A template chooses one, never a model's type.
    call_formats = ("granite", "mistral", "glm", "deepseek_v3", "deepseek_v32")
    assert found == {f'optimum_gen/text/formats.py: "{name}"' for name in call_formats}
