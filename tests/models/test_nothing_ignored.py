"""Whatever transformers acts on in a checkpoint is applied, named in a warning, or refused."""

import contextlib
import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.tiny import DIMENSIONS, tiny_model
from optimum_gen.loading.generation_config import APPLIED, SETTINGS
from optimum_gen.loading.source import Source
from optimum_gen.model import registry
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, read_rope
from support.checker import check_generator
from support.plain import Generator

# These choose transformers' speed, or the form of its result, or need an empty prompt.
SAME_TOKENS = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type", "use_mtp"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version"),
)
DECIDED_ELSEWHERE = (
    "do_sample",  # by the request
    "eos_token_id",  # by the vocabulary
    "remove_invalid_values",  # logits that are not finite always fail their request
    "assistant_ensemble_weight",  # a draft never changes a token here
)
CALLS = (((9,), 3),)
TOKENS = torch.arange(3, 40)[None]


def configure(folder, file="config.json", without=(), **fields):
    kept = {name: value for name, value in json.loads((folder / file).read_text()).items() if name not in without}
    (folder / file).write_text(json.dumps(kept | fields))


def store(folder, more):
    tensors = load_file(folder / "model.safetensors") | more
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def without_family(model_type="olmo", **fields):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy({**DIMENSIONS, "initializer_range": 0.2, **fields}))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def check_plain_model(folder, model):
    plain = Source.from_pretrained(str(folder)).load_plain_model()
    torch.testing.assert_close(plain(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("model_type", registry.model_types())
def test_a_stored_head_wins_over_a_config_that_ties_it(model_type, tmp_path, caplog):
    model = tiny_model(model_type, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    configure(tmp_path, tie_word_embeddings=True)
    check_generator(Generator.from_pretrained(tmp_path, device="cpu"), model, CALLS)
    assert "sets tie_word_embeddings, but" in caplog.text
    model.config.tie_word_embeddings = True
    check_generator(Generator(model, device="cpu"), model, CALLS)
    assert model.config.tie_word_embeddings


def test_a_stored_head_wins_without_a_family(tmp_path):
    model = without_family(tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    configure(tmp_path, tie_word_embeddings=True)
    check_plain_model(tmp_path, model)


@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_head_shares_memory_only_if_equal_to_its_last_row(change, tmp_path, caplog):
    model = tiny_model("llama", tie_word_embeddings=True, vocab_size=2500)
    model.save_pretrained(tmp_path)
    head = model.lm_head.weight.clone()
    head[-1, -1] += change
    store(tmp_path, {"lm_head.weight": head})
    loaded = Generator.from_pretrained(tmp_path, device="cpu").model
    assert torch.equal(loaded.lm_head.weight, head)
    is_shared = loaded.lm_head.weight.data_ptr() == loaded.model.embed_tokens.weight.data_ptr()
    assert is_shared == (change == 0) == ("tie_word_embeddings" not in caplog.text)


def test_every_generation_setting_is_classed_once():
    classed = [*SETTINGS, *SAME_TOKENS, *DECIDED_ELSEWHERE]
    assert len(classed) == len(set(classed))
    assert {name for name in vars(GenerationConfig()) if not name.startswith("_")} - set(classed) == set()


def test_settings_in_config_json_apply_unless_there_is_a_generation_config(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)

    def tokens(ignored=None, **settings):
        generator = Generator.from_pretrained(tmp_path, device="cpu", ignore_generation_config=ignored)
        return generator.generate([[5, 6]], SamplingParams(max_new_tokens=8, **settings))[0].token_ids

    plain = tokens()
    expected = tokens(repetition_penalty=3.0, bad_words=[[plain[1]]])
    configure(tmp_path, repetition_penalty=3.0, bad_words_ids=[[plain[1]]], typical_p=0.5, top_k=50)
    configure(tmp_path, "generation_config.json", _from_model_config=False)
    assert tokens() == plain != expected
    configure(tmp_path, "generation_config.json", _from_model_config=True)  # the two versions of transformers differ
    with pytest.raises(InputError, match=r"config sets repetition_penalty=3.0.*ignore_generation_config"):
        tokens()
    assert tokens("bad_words_ids", repetition_penalty=1.0) == plain
    (tmp_path / "generation_config.json").unlink()
    assert tokens() == expected


@pytest.mark.parametrize("name", [*APPLIED, "eos_token_id"])
def test_a_malformed_setting_works_or_is_refused_by_name(name, tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    for value in ("3", True, [7.5], [[]], [7, [9]], {"a": 1}, float("nan"), -1, 10**30, 10**400, [999], [[999]]):
        (tmp_path / "generation_config.json").write_text(json.dumps({name: value}))
        try:
            generator = Generator.from_pretrained(tmp_path, device="cpu")
            params = SamplingParams(do_sample=True, max_new_tokens=None if name == "max_new_tokens" else 2)
            assert generator.generate([[5] * 250], params)[0].finish_reason
        except InputError as error:
            assert name in str(error), value


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SAVED_BY_5 = {"rope_type": "default", "rope_theta": 50.0}
ROPE_FIELDS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")


@pytest.mark.parametrize(
    ("model_type", "fields", "saved"),
    [
        ("olmo", {}, {}),
        ("arcee", {"rope_scaling": YARN}, YARN),
        ("nemotron", {"partial_rotary_factor": 0.5}, {"partial_rotary_factor": 0.5}),
    ],
)
def test_rope_as_transformers_5_saves_it_without_a_family(model_type, fields, saved, tmp_path, caplog):
    model = without_family(model_type, rope_theta=50.0, **fields)
    model.save_pretrained(tmp_path)
    configure(tmp_path, without=ROPE_FIELDS, rope_parameters=SAVED_BY_5 | saved, max_position_embeddings=64)
    check_plain_model(tmp_path, model)
    assert "not applied" not in caplog.text


@pytest.mark.parametrize(
    ("mixed", "meant", "warning"),
    [
        ({"rope_theta": 50.0, "rope_scaling": None}, {}, None),
        ({"rope_theta": 10000.0, "rope_scaling": None}, {}, "rope_theta=10000.0, which is not applied"),
        ({"rope_theta": 50.0, "rope_scaling": YARN}, YARN, None),
        ({"rope_scaling": YARN | {"rope_theta": 50.0}, "max_position_embeddings": 64}, YARN, None),
        (
            {"rope_theta": 50.0, "rope_scaling": YARN, "rope_parameters": SAVED_BY_5 | YARN | {"factor": 2.0}},
            YARN,
            "rope_parameters.factor=2.0, which is not applied",
        ),
    ],
)
def test_mixed_rope_fields_read_as_in_transformers_5(mixed, meant, warning, tmp_path, caplog):
    model = tiny_model("llama", rope_theta=50.0, rope_scaling=meant or None)
    model.config.save_pretrained(tmp_path)
    configure(tmp_path, without=ROPE_FIELDS, **{"rope_parameters": SAVED_BY_5} | mixed)
    assert Source.from_pretrained(str(tmp_path)).architecture.layers[0].rope == read_rope(model.config)
    assert warning in caplog.text if warning else "not applied" not in caplog.text


def test_nested_rope_of_a_multimodal_model(tmp_path):
    text = DIMENSIONS | {
        "head_dim": 8,
        "initializer_range": 0.2,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    scaling = {"rope_type": "linear", "factor": 8.0}
    older = {"rope_theta": 70.0, "rope_local_base_freq": 50.0, "rope_scaling": scaling}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text | older, vision_config=vision)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    nested = {"full_attention": scaling | {"rope_theta": 70.0}, "sliding_attention": SAVED_BY_5}
    configure(tmp_path, text_config=text | {"rope_parameters": nested})
    check_plain_model(tmp_path, model)


def test_a_yarn_factor_that_transformers_4_overrules_is_refused(tmp_path):
    tiny_model("llama", rope_scaling=YARN, max_position_embeddings=64).config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="YaRN's factor") if IS_TRANSFORMERS_4 else contextlib.nullcontext():
        Source.from_pretrained(str(tmp_path))


def test_a_scaling_that_would_drop_theta_is_refused(tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path)
    configure(tmp_path, without=ROPE_FIELDS, rope_parameters=SAVED_BY_5, rope_scaling=YARN)
    with pytest.raises(InputError, match=r"would drop rope_parameters\.rope_theta=50"):
        Source.from_pretrained(str(tmp_path))
