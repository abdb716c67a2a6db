"""Keywords that people bring from transformers and vLLM, and the ways to name a model's parts."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from optimum_gen import InputError
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from support.checkpoints import save_tiny
from support.plain import Generator


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("max_model_len", "Use max_length"),
        ("tensor_parallel_size", "gaudi_spawn.py"),
        ("revision", "model_revision"),
        ("device_map", "Use device"),
        ("cache_dir", "HF_HUB_CACHE"),
        ("use_hpu_graph", "Did you mean 'use_hpu_graphs'"),
        ("enable_prefix_caching", "Use prefix_caching"),
    ],
)
def test_a_foreign_keyword_gets_our_spelling(keyword, advice):
    with pytest.raises(InputError, match=advice):
        Options.from_keywords({keyword: 1})


def test_torch_dtype_is_dtype():
    assert Options.from_keywords({"torch_dtype": torch.bfloat16}) == Options(dtype="bfloat16")
    with pytest.raises(InputError, match="disagree"):
        Options.from_keywords({"torch_dtype": "bfloat16", "dtype": "float32"})


def test_auto_is_the_dtype_of_the_config_or_else_of_the_weights(tmp_path):
    model = save_tiny(tmp_path).bfloat16()
    assert Generator(model, device="cpu", torch_dtype="auto").options.dtype == "bfloat16"
    model.save_pretrained(tmp_path)
    fields = {
        key: value for key, value in json.loads((tmp_path / "config.json").read_text()).items() if "dtype" not in key
    }
    for named, expected in (
        ({}, "bfloat16"),
        ({"dtype": "float16"}, "float16"),
        ({"torch_dtype": "float16"}, "float16"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(fields | named))
        generator = Generator.from_pretrained(tmp_path, device="cpu", dtype="auto")
        assert generator.model.lm_head.weight.dtype == getattr(torch, expected)


def test_a_subfolder_and_another_tokenizer(tmp_path):
    model = save_tiny(tmp_path / "a/b")
    other = AutoTokenizer.from_pretrained(tmp_path / "a/b")
    size = len(other)
    other.add_tokens(["<new>"])
    other.save_pretrained(tmp_path / "other")
    for given, expected in ((None, size), (other, size + 1), (tmp_path / "other", size + 1)):
        assert len(Generator.from_pretrained(tmp_path, subfolder="a/b/", tokenizer=given).tokenizer) == expected
    plain = Source.from_pretrained(str(tmp_path), subfolder="a/b").load_plain_model()
    assert torch.equal(plain.lm_head.weight, model.lm_head.weight)
    for keywords, fault in (
        ({}, "--subfolder"),
        ({"subfolder": "../a"}, "a path inside"),
        ({"subfolder": "a/b", "tokenizer": tmp_path}, "holds no tokenizer"),
        ({"subfolder": "a/b", "tokenizer": 3}, "tokenizer must be"),
    ):
        with pytest.raises(InputError, match=fault):
            Generator.from_pretrained(tmp_path, **keywords)
