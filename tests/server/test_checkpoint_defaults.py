"""Every route takes what a request leaves unset from the checkpoint, and so answers as the Python API does."""

import pytest
from server.in_process import serving
from server.running import CHAT, COMPLETIONS, GENERATE

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator

STORED = {"temperature": 0.6, "top_k": 7, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.5, "max_new_tokens": 21}
ASKED = [{"role": "user", "content": "hi"}]


def generator_with(ignored=None, **settings):
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    vars(model.generation_config).update(settings, _from_model_config=False)
    return Generator(model, tokenizer, device="cpu", ignore_generation_config=ignored)


def token_ids(server, path, **body):
    return server.answer(path, body | {"return_token_ids": True})["choices"][0]["token_ids"]


@pytest.mark.parametrize("own", [{}, {"temperature": 1.4, "top_k": 0, "repetition_penalty": 1.0}], ids=["unset", "set"])
def test_each_route_samples_as_python_does(own):
    generator = generator_with(**STORED, min_length=40)
    params = SamplingParams(do_sample=True, seed=3, **own)
    [text], reply = generator.generate("hi", params), generator.chat(ASKED, params)
    assert len(text.token_ids) == len(reply.completion.token_ids) == STORED["max_new_tokens"]
    with serving(generator) as server:
        assert token_ids(server, COMPLETIONS, prompt="hi", seed=3, **own) == text.token_ids
        assert token_ids(server, CHAT, messages=ASKED, seed=3, **own) == reply.completion.token_ids
        [row] = server.answer(GENERATE, {"sentences": ["hi"], "random_seed": 3, **own})["token_ids"]
        assert row == text.prompt_token_ids + text.token_ids
        response = server.answer("/v1/responses", {"input": ASKED, "seed": 3, **own})
        assert response["output"][0]["content"][0]["text"] == reply.content
        assert (response["temperature"], response["top_p"]) == ((STORED | own)["temperature"], STORED["top_p"])


def test_a_checkpoints_temperature_of_zero_is_greedy():
    generator = generator_with(temperature=0.0, top_k=-1, max_new_tokens=5)
    [greedy] = generator.generate("hi")
    with serving(generator) as server:
        assert token_ids(server, COMPLETIONS, prompt="hi") == greedy.token_ids
        assert server.answer(GENERATE, {"sentences": ["hi"]})["token_ids"][0][2:] == greedy.token_ids


def test_an_unsupported_sampling_setting_refuses_only_requests_that_sample():
    with serving(generator_with(typical_p=0.5)) as server:
        for path, body in [(COMPLETIONS, {"prompt": "hi"}), (GENERATE, {"sentences": ["hi"]})]:
            status, answer = server.ask(path, body)
            assert status == 400 and "--ignore_generation_config typical_p" in answer["error"]["message"]
        assert token_ids(server, COMPLETIONS, prompt="hi", temperature=0)


def test_a_checkpoints_beams_stop_the_start_unless_they_are_ignored():
    with pytest.raises(InputError, match="--ignore_generation_config num_beams"), serving(generator_with(num_beams=2)):
        pass
    with serving(generator_with("num_beams", num_beams=2)) as server:
        assert token_ids(server, COMPLETIONS, prompt="hi")
