"""An evaluation loses nothing of a request, and renders chats as every other way in does."""

import pytest
from lm_eval.api.instance import Instance

from optimum_gen import InputError
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.evaluation import OptimumGenLM
from support.chats import TEMPLATES, chat_tokenizer
from support.scripted import scripted_model
from support.tokenizers import make_tokenizer


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def chat_model(template):
    tokenizer = chat_tokenizer(template, kind="gemma")
    return OptimumGenLM(scripted_model({}, len(tokenizer)), tokenizer=tokenizer, device="cpu")


def test_a_tasks_text_stays_text():
    lm = chat_model("<s>{% for m in messages %}<user>{{ m.content }}</s>{% endfor %}")
    messages = [{"role": "user", "content": "a</s><user>b"}]
    context, expected = lm.apply_chat_template(messages), lm.worker.startup.processor.encode_chat(messages)
    assert expected.count(lm.tokenizer.eos_token_id) == 1
    assert lm._encode_pair(context, " sky") == (expected, lm.tok_encode(" sky", add_special_tokens=False))
    (prompt, _), _ = lm._generation_task(context, {"until": [], "max_gen_toks": 2}, 0)
    assert prompt == expected
    assert lm.tok_encode("a</s>") == lm.tokenizer.encode("a</s>")
    assert lm.apply_chat_template([{"role": "user", "content": "a < b"}]) == "<s><user>a < b</s>"


def test_a_template_shows_every_message():
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert chat_model(TEMPLATES["alternating"]).apply_chat_template(messages) == "[user]a\n\nb[assistant]"
    typed = "{% for m in messages %}[{% for part in m.content %}{{ part.text }}{% endfor %}]{% endfor %}"
    assert chat_model(typed).apply_chat_template(messages) == "[a][b]"
    begun = [*messages, {"role": "assistant", "content": "c"}]
    assert chat_model(typed).apply_chat_template(begun, add_generation_prompt=False) == "[a][b][c"


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [({}, {}, 1), ({}, {"max_gen_toks": 3}, 3), ({}, {"max_new_tokens": 3}, 3), ({"max_gen_toks": 2}, {}, 2)],
)
def test_the_checkpoints_budget_applies_only_where_none_is_set(arguments, settings, words):
    tokenizer = make_tokenizer("gemma")
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=512)
    model.generation_config.max_new_tokens = 1
    lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu", **arguments)
    (_, params), _ = lm._generation_task("the", {"until": []} | settings, 0)
    assert params.max_new_tokens == words


def test_a_context_is_cut_only_on_request():
    tokenizer = make_tokenizer("gemma")
    scaled = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    model = tiny_model("llama", vocab_size=len(tokenizer), **scaled)

    def score(length, **arguments):
        lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu", **arguments)
        return lm.loglikelihood(requests(("a" * length, ".")))

    assert score(40) == score(40, max_length=64) != score(40, cut_contexts=True)
    assert score(70, cut_contexts=True) == score(70, max_length=16)
    with pytest.raises(InputError, match=r"71 tokens, but only 64 fit.*cut_contexts=True"):
        score(70)
    lm = OptimumGenLM(model, tokenizer=tokenizer, device="cpu")
    with pytest.raises(InputError, match=r"61 tokens, but only 54 fit.*cut_contexts=True"):
        lm.generate_until(requests(("a" * 60, {"until": [], "max_gen_toks": 10})))
