"""The model that `optimum-gen check MODEL` builds."""

import pytest
from transformers import AutoConfig

from optimum_gen.diagnostics.few_layers import (
    BY_LAYER,
    WINDOW,
    WINDOW_FIELDS,
    few_layer_model,
    layer_kinds,
    with_few_layers,
)
from optimum_gen.diagnostics.tiny import DIMENSIONS
from optimum_gen.loading.files import ModelFiles
from optimum_gen.model import registry
from support.configs import default_config

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize("model_type", registry.model_types())
def test_a_full_size_config_keeps_its_widths_in_two_layers(model_type):
    config, family = default_config(model_type), registry.find_family(model_type)
    few = with_few_layers(config, family)
    assert len(layer_kinds(few, family)) == (4 if model_type == "nemotron_h" else 2)  # whose layers do one thing each
    assert len(set(layer_kinds(few, family))) == len(set(layer_kinds(config, family)))
    changed = {name for name, value in few.to_dict().items() if value != config.to_dict()[name]}
    counts = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "first_k_dense_replace")
    assert changed <= {*counts, "moe_layers", "per_layer_config", "index_topk", *BY_LAYER, *WINDOW_FIELDS}


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("gemma3_text", {"head_dim": 8}, [(WINDOW, False), (None, False)]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 39}, [(None, False), (WINDOW, False)]),
        ("qwen3_moe", {**EXPERTS, "mlp_only_layers": [37]}, [(None, True), (None, False)]),
        ("qwen3_moe", {**EXPERTS, "decoder_sparse_step": 20}, [(None, False), (None, True)]),
    ],
)
def test_a_kind_of_layer_that_comes_late_is_kept(tmp_path, model_type, fields, expected):
    AutoConfig.for_model(model_type, **DIMENSIONS | fields | {"num_hidden_layers": 40}).save_pretrained(tmp_path)
    model = few_layer_model(ModelFiles(str(tmp_path)))
    kinds = layer_kinds(model.config, registry.find_family(model_type))
    assert [(attention.window, has_experts) for attention, has_experts in kinds] == expected
    assert [hasattr(layer.mlp, "experts") for layer in model.model.layers] == [each for _, each in expected]


def test_layers_that_read_anothers_cache_are_kept_with_their_sources(tmp_path):
    fields = {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 131, "hidden_size_per_layer_input": 4}
    fields |= {"num_hidden_layers": 36, "num_kv_shared_layers": 18}
    AutoConfig.for_model("gemma4_text", **DIMENSIONS | fields).save_pretrained(tmp_path)
    model = few_layer_model(ModelFiles(str(tmp_path)))
    states = [kind.state for kind in registry.find_family("gemma4_text").architecture(model.config).layers]
    assert [(state.head_dim, state.source) for state in states] == [(8, None), (16, None), (8, 0), (16, 1)]
