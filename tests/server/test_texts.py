"""The server's text, with tokenizers, templates and weights unlike the usual test model's."""

import random

import pytest
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, GENERATE, read_events, read_json, streamed_text
from server.traffic import params

from optimum_gen.diagnostics.tiny import tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator
from support.scripted import POSITIONS, scripted_model
from support.tokenizers import KINDS, SAMPLES, make_tokenizer, random_tokens

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
PARTS_TEMPLATE = (
    "{% for message in messages %}[{% for part in message.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }}.{% endfor %}]{% endfor %}"
)
GREEDY = {"temperature": 0}


def scripted(tokenizer, scripts, **config):
    return Generator(scripted_model(scripts, len(tokenizer), **config), tokenizer, device="cpu")


def user(content):
    return {"messages": [{"role": "user", "content": content}], **GREEDY}


def texts_of(server, path, body):
    """Whole, and streamed."""
    [choice], events = server.answer(path, body)["choices"], read_events(server.send(path, body | {"stream": True}))
    if path == COMPLETIONS:
        return [choice["text"], streamed_text(events)]
    return [choice["message"]["content"], "".join(event["choices"][0]["delta"]["content"] for event in events[:-1])]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_every_route_gives_the_text_of_generate_for_any_prompt_tokens_and_cut(kind, seed):
    rng, tokenizer = random.Random(f"{kind} {seed}"), make_tokenizer(kind, chat_template=PLAIN_TEMPLATE)
    generator = scripted(tokenizer, {1: random_tokens(rng, tokenizer, POSITIONS)})  # a prompt's length picks the start

    def expected(prompt, budget, stop, **fields):
        return generator.generate([prompt], params(budget, end_strings=stop, **fields))[0].text

    cases, nemo_cases = [], []
    for _ in range(8):
        budget, stop = rng.randint(1, 14), rng.sample(SAMPLES, rng.choice([0, 0, 2]))
        text = "".join(rng.choices(SAMPLES, k=rng.randint(1, 10)))
        ids, bare = random_tokens(rng, tokenizer, rng.randint(1, 50)), tokenizer.encode(text, add_special_tokens=False)
        shared = GREEDY | {"max_tokens": budget, "stop": stop}
        cases += [
            (COMPLETIONS, shared | {"prompt": ids}, expected(ids, budget, stop)),
            (COMPLETIONS, shared | {"prompt": text, "echo": True}, text + expected(text, budget, stop)),
            (CHAT, shared | user(text), expected(bare, budget, stop, is_chat=True)),
        ]
        body = {"sentences": [text], "tokens_to_generate": budget, "end_strings": stop, "greedy": True}
        nemo_cases.append((body, text + expected(bare, budget, stop, include_end_string=True)))
    with serving(generator) as server:
        for path, body, text in cases:
            assert texts_of(server, path, body) == [text] * 2, body
        for body, text in nemo_cases:
            assert server.answer(GENERATE, body)["sentences"] == [text], body


def test_an_echo_of_ids_that_cut_a_character_keeps_the_whole_ones_and_bos_is_not_doubled():
    tokenizer = make_tokenizer("llama_legacy")
    with serving(scripted(tokenizer, {})) as server:
        body = {"prompt": tokenizer.encode("日本", add_special_tokens=False)[:-1], "echo": True, "max_tokens": 0}
        assert texts_of(server, COMPLETIONS, body) == ["日\ufffd"] * 2
        rows = server.answer(GENERATE, {"sentences": ["a", "<s>a"], "add_BOS": True, "greedy": True})["token_ids"]
        assert [(row[0], row.count(1)) for row in rows] == [(1, 1)] * 2


def test_offsets_skip_the_dummy_space_that_a_new_document_loses():
    tokenizer = make_tokenizer("llama_legacy")
    with serving(scripted(tokenizer, {1: tokenizer.encode("the sky", add_special_tokens=False)})) as server:
        [choice] = server.answer(COMPLETIONS, GREEDY | {"prompt": "", "max_tokens": 2, "logprobs": 0})["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("the sky", [0, 3])


def test_endoftext_is_a_name_for_eos_only_on_nemos_route():
    tokenizer = byte_tokenizer()
    generator = scripted(tokenizer, {1: tokenizer.encode("a</s>b<|endoftext|>c")})
    with serving(generator) as server:
        body = GREEDY | {"prompt": "x", "stop": "<|endoftext|>", "ignore_eos": True, "max_tokens": 30}
        assert texts_of(server, COMPLETIONS, body) == ["ab"] * 2
        answer = server.answer(GENERATE, {"sentences": ["x", "xyz"], "greedy": True})
        assert answer["sentences"] == ["xa", "xyzb<|endoftext|>"]


def test_a_chat_ends_at_the_tokenizers_eos_and_min_tokens_holds_back_stop():
    tokenizer = make_tokenizer("byte_level", chat_template=PLAIN_TEMPLATE)
    with serving(scripted(tokenizer, {1: tokenizer.encode("1,2,</s>3,4")}, eos_token_id=0)) as server:
        assert texts_of(server, CHAT, user("x")) == ["1,2,"] * 2
        body = GREEDY | {"prompt": "x", "max_tokens": 8}
        assert texts_of(server, COMPLETIONS, body) == ["1,2,3,4"] * 2
        assert texts_of(server, COMPLETIONS, body | {"stop": ",", "min_tokens": 3}) == ["1,2"] * 2


def test_a_template_that_reads_parts_gets_parts():
    tokenizer = make_tokenizer("byte_level", chat_template=PARTS_TEMPLATE)
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    with serving(scripted(tokenizer, {})) as server:
        for content, prompt in (("one", "[one.]"), (parts, "[one.two.]")):
            usage = server.answer(CHAT, user(content) | {"max_tokens": 1})["usage"]
            assert usage["prompt_tokens"] == len(tokenizer.encode(prompt))


def test_nemo_picks_no_id_beyond_the_tokenizer():
    tokenizer = byte_tokenizer()
    spare = len(tokenizer)
    with serving(Generator(scripted_model({1: [spare]}, spare + 3), tokenizer, device="cpu")) as server:
        [row] = server.answer(GENERATE, {"sentences": ["x"], "greedy": True, "tokens_to_generate": 1})["token_ids"]
        assert row[1] < spare


def failures(server, body, expected_status):
    """The error of a whole answer, and that of a stream."""
    status, answer = server.ask(COMPLETIONS, body)
    assert status == expected_status
    return answer["error"], read_events(server.send(COMPLETIONS, body | {"stream": True}))[-1]["error"]


def test_nan_logits_fail_their_request_alone():
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=False)
    model.model.embed_tokens.weight[tokenizer.encode("#")] = float("nan")
    model.generation_config.suppress_tokens = tokenizer.encode("#")
    generator = Generator(model, tokenizer, device="cpu", batch_size=4)
    [expected] = generator.generate(["fine"], params(150, ignore_eos=True))
    with serving(generator) as server:
        sound = server.send(COMPLETIONS, GREEDY | {"prompt": "fine", "max_tokens": 150, "ignore_eos": True})
        scored = {"prompt": "a#b", "echo": True, "logprobs": 1}
        for body in ({"prompt": "#"}, GREEDY | {"prompt": ["a", "#", "b"], "n": 2}, scored, scored | {"max_tokens": 0}):
            for error in failures(server, body, 500):
                assert error["code"] == "generation_failed" and "NaN" in error["message"]
        assert server.ask(GENERATE, {"sentences": ["#"], "all_probs": True})[0] == 500
        assert read_json(sound)[1]["choices"][0]["text"] == expected.text
        server.await_idle()
        assert server.metrics()["abandoned_requests_total"] == 0


def test_nan_in_a_distribution_that_nothing_is_picked_from_fails_too():
    tokenizer = byte_tokenizer()
    model = scripted_model({}, len(tokenizer))
    # Only the first position overflows, and only after the last attention.
    model.transformer.h[0].ln_2.weight[0] = 1
    model.transformer.h[0].mlp.c_fc.weight[0, 0] = 1000
    model.transformer.h[0].mlp.c_proj.weight[0, 0] = 1e38
    with serving(Generator(model, tokenizer, device="cpu")) as server:
        body = {"sentences": ["ab"], "tokens_to_generate": 1, "greedy": True}
        status, answer = server.ask(GENERATE, body | {"all_probs": True})
        assert (status, answer["error"]["code"]) == (500, "generation_failed")
        server.answer(GENERATE, body)


def test_a_request_whose_every_token_is_banned_fails():
    tokenizer = byte_tokenizer()
    model = scripted_model({}, len(tokenizer))
    model.generation_config.suppress_tokens = [token for token in range(len(tokenizer)) if token != 2]
    with serving(Generator(model, tokenizer, device="cpu")) as server:
        for error in failures(server, {"prompt": "a", "min_tokens": 1}, 400):
            assert error["code"] == "generation_failed" and "banned" in error["message"]
        assert texts_of(server, COMPLETIONS, {"prompt": "a"}) == [""] * 2
