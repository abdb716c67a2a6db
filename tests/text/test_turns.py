"""No template drops a message."""

import random

import pytest

from optimum_gen import InputError
from support.chats import TEMPLATES, chat_reader

TURN = "[{{ m.role }}]{{ m.content }}"
LATE_SYSTEM = "m.role == 'system' and not loop.first"
HABITS = {
    "first system only": f"{{% for m in messages %}}{{% if not ({LATE_SYSTEM}) %}}{TURN}{{% endif %}}{{% endfor %}}",
    "rejects a later system": (
        f"{{% for m in messages %}}{{{{ raise_exception('Late') if {LATE_SYSTEM} }}}}{TURN}{{% endfor %}}"
    ),
    "no system": f"{{% for m in messages if m.role in ('user', 'assistant') %}}{TURN}{{% endfor %}}",
    "names developer": f"{{% for m in messages if m.role != 'developer' %}}{TURN}{{% endfor %}}",
    "users only": f"{{% for m in messages if m.role == 'user' %}}{TURN}{{% endfor %}}",
    "alternating": TEMPLATES["alternating"],
}
CALLS_ONLY = "[{{ m.role }}]{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content }}"


def chat(*turns):
    return [{"role": role, "content": text} for role, text in map(str.split, turns)]


@pytest.mark.parametrize("habit", HABITS)
def test_every_message_is_shown_once(habit):
    processor, rng = chat_reader(HABITS[habit]), random.Random(habit)
    for _ in range(30):
        roles = ["user", "assistant"] * rng.randint(0, 3) + ["user"]
        for _ in range(rng.randint(0, 3)):
            roles.insert(rng.randint(0, len(roles)), rng.choice(["system", "developer"]))
        text = processor.render_chat([{"role": role, "content": f"({number})"} for number, role in enumerate(roles)])
        assert [text.count(f"({number})") for number in range(len(roles))] == [1] * len(roles)


@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        ("first system only", "[system]A\n\nD[user]B[assistant]C[user]E"),
        ("rejects a later system", "[system]A\n\nD[user]B[assistant]C[user]E"),
        ("names developer", "[system]A[user]B[assistant]C[system]D[user]E"),
        ("no system", "[user]A\n\nD\n\nB[assistant]C[user]E"),
        ("alternating", "[user]A\n\nD\n\nB[assistant]C[user]E[assistant]"),
    ],
)
def test_instructions_move_no_further_than_they_must(habit, expected):
    messages = chat("system A", "user B", "assistant C", "developer D", "user E")
    assert chat_reader(HABITS[habit]).render_chat(messages) == expected


def test_an_unknown_role_speaks_as_the_user_and_never_as_the_system():
    template = f"{{% for m in messages if m.role in ('system', 'user') %}}{TURN}{{% endfor %}}"
    assert chat_reader(template).render_chat(chat("system A", "critic B")) == "[system]A[user]critic: B"
    with pytest.raises(InputError, match="leaves out a message of the role 'user'"):
        chat_reader(template.replace(", 'user'", ",")).render_chat(chat("system A", "user B"))


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("", '[user]A[assistant]B[assistant]{"x": 1}[tool]C'),
        (
            "{{ raise_exception('Twice') if not loop.first and loop.previtem.role == m.role }}",
            '[user]A\n\nassistant: B[assistant]{"x": 1}[tool]C',
        ),
    ],
)
def test_words_beside_a_call_are_kept(check, expected):
    messages = chat("user A", "assistant B", "tool C")
    messages[1]["tool_calls"] = [{"name": "f", "arguments": {"x": 1}}]
    assert (
        chat_reader("{% for m in messages %}" + check + CALLS_ONLY + "{% endfor %}").render_chat(messages) == expected
    )


def test_a_call_beside_words_is_kept():
    messages = chat("user A", "assistant B", "tool C")
    messages[1]["tool_calls"] = [{"name": "f", "arguments": {"x": 1}}]
    words_first = CALLS_ONLY.replace("if m.tool_calls", "if not m.content")
    text = chat_reader("{% for m in messages %}" + words_first + "{% endfor %}").render_chat(messages)
    assert text == '[user]A[assistant]B[assistant]{"x": 1}[tool]C'


def test_the_number_of_renders_does_not_grow_with_the_chat(monkeypatch):
    processor, renders = chat_reader(HABITS["no system"]), []
    apply = processor.tokenizer.apply_chat_template

    def counted(*arguments, **keywords):
        renders[-1] += 1
        return apply(*arguments, **keywords)

    monkeypatch.setattr(processor.tokenizer, "apply_chat_template", counted)
    for messages in (chat("user A"), *(chat("system A", "user B", "assistant C") * count for count in (2, 100))):
        renders.append(0)
        processor.render_chat(messages)
    assert renders[0] == 2
    assert renders[1] == renders[2]
