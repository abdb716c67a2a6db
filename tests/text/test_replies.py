"""A chat's reply is a text of its own, whole or streamed."""

import pytest

from optimum_gen import Generator, SamplingParams
from support.chats import ASK, chat_tokenizer
from support.scripted import scripted_model

BEGUN = [*ASK, {"role": "assistant", "content": "the"}]


@pytest.mark.parametrize(
    ("kind", "messages", "settings", "expected"),
    [
        ("llama_metaspace", ASK, {}, "blue sky"),
        ("llama_legacy", ASK, {}, "blue sky"),
        ("llama_metaspace", BEGUN, {}, " blue sky"),
        ("llama_metaspace", ASK, {"choices": [" blue sky"]}, " blue sky"),
        ("byte_level", ASK, {}, " blue sky"),  # this space is the model's own
    ],
)
def test_a_reply_has_no_sentencepiece_space_at_its_start(kind, messages, settings, expected):
    tokenizer, continues = chat_tokenizer("plain", kind=kind), messages is BEGUN
    ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(messages, tokenize=False, **ending), add_special_tokens=False
    )
    said = [tokenizer.encode(f"a {word}", add_special_tokens=False)[-1] for word in ("blue", "sky")]
    generator = Generator(scripted_model({len(prompt): [*said, 2]}, len(tokenizer)), tokenizer)
    params = SamplingParams(max_new_tokens=12, **settings)
    reply = generator.chat(messages, params, **ending)
    assert reply.content == reply.completion.text == expected
    assert "".join(delta.content for delta in generator.stream_chat(messages, params, **ending)) == expected
    assert generator.generate([prompt], params)[0].text == " blue sky"
