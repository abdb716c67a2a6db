"""The harness's cache gives a model only its own answers."""

import pytest
from jobs.test_resume import change_one_weight
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from sqlitedict import SqliteDict

from optimum_gen import Generator
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.evaluation import OptimumGenLM
from support.checkpoints import byte_tokenizer, save_tiny

PAIR = ("The sky above us is", " blue")
REQUESTS = [Instance("loglikelihood", {}, PAIR, 0)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "model")


def score(model="model", cached=True, **keywords):
    lm = OptimumGenLM(model, device="cpu", use_hpu_graphs=False, **keywords)
    return (CachingLM(lm, "cache.db") if cached else lm).loglikelihood(REQUESTS)


@pytest.mark.parametrize("keywords", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"max_length": 8}])
def test_other_settings_get_their_own_answers_and_the_first_are_kept(keywords, monkeypatch):
    first = score()
    assert score(**keywords) == score(cached=False, **keywords) != first
    monkeypatch.setattr(Generator, "from_startup", lambda _: pytest.fail("the weights were loaded"))
    assert score() == first


def test_one_changed_weight_is_another_model():
    first = score()
    change_one_weight(by=1.0)
    assert score() == score(cached=False) != first


def test_models_in_memory_are_told_apart():
    tokenizer = byte_tokenizer()
    models = [tiny_model("llama", seed=seed, vocab_size=len(tokenizer)) for seed in (0, 1)]
    assert score(models[0], tokenizer=tokenizer) != score(models[1], tokenizer=tokenizer)


def test_loaded_weights_do_not_answer_for_the_model_that_was_trained_since():
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu", use_hpu_graphs=False)
    first = CachingLM(lm, "cache.db").loglikelihood(REQUESTS)
    model.lm_head.weight.data *= 2
    assert CachingLM(lm, "cache.db").loglikelihood(REQUESTS) == first
    assert score(model, tokenizer=tokenizer) != first


def test_answers_of_an_unknown_model_are_neither_used_nor_lost():
    key, answer = hash_args("loglikelihood", PAIR), (-1.0, True)
    with SqliteDict("cache.db", autocommit=True) as others:
        others[key] = answer
        assert score() == score(cached=False)
        assert others[key] == answer


def test_chats_that_another_template_rendered_are_not_reused():
    templates = ("{{ messages[0].content }}", "User: {{ messages[0].content }}")
    assert len({OptimumGenLM("model", device="cpu", chat_template=each).tokenizer_name for each in templates}) == 2
