"""Each template gets the form of content that it reads."""

import pytest

from optimum_gen import InputError
from support.plain import Generator
from support.scripted import scripted_model
from support.tokenizers import make_tokenizer

PARTS = "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
TEMPLATES = {
    "prints a string": "{{ m.content }}",
    "adds a string": "{{ '' + m.content }}",
    "trims a string": "{{ m.content | trim }}",
    "ignores a list": "{% if m.content is string %}{{ m.content }}{% endif %}",
    "selects parts": PARTS,
    "takes the first part": "{{ m.content[0].text }}",
    "refuses a string": "{% if m.content is string %}{{ raise_exception('no') }}{% endif %}" + PARTS,
    "differs by role": "{% if m.role == 'system' %}{{ m.content }}{% else %}" + PARTS + "{% endif %}",
    "reads both": "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}",
}


@pytest.fixture(scope="module")
def render():
    tokenizer = make_tokenizer("llama_legacy")
    processor = Generator(scripted_model({}, len(tokenizer)), tokenizer).processor

    def render(template, *contents):
        whole = "{% for m in messages %}[" + template + "]{% endfor %}"
        tokenizer.chat_template = {"default": whole, "tool_use": "unused"}
        roles = ["system", "user", "assistant"]
        return processor.render_chat([{"role": role, "content": contents[at]} for at, role in enumerate(roles)])

    return render


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_arrives_in_whichever_form_it_is_given(render, name):
    for contents in [("a", "@@1.0@@", "c"), (parts("a"), parts("@@1.0@@"), parts("c")), ("a", parts("@@1.0@@"), "c")]:
        assert render(TEMPLATES[name], *contents) == "[a][@@1.0@@][c]"


def test_parts_are_joined_only_for_a_template_that_reads_strings(render):
    assert render(TEMPLATES["prints a string"], "a", parts("b", "c"), []) == "[a][b\nc][]"
    assert render(TEMPLATES["takes the first part"], "a", parts("b", "c"), "d") == "[a][b\nc][d]"
    assert render(TEMPLATES["reads both"], "a", parts("b", "c"), []) == "[a][bc][]"


@pytest.mark.parametrize(
    ("template", "content", "message"),
    [
        ("{{ m.value }}", "b", "leaves out a message of the role 'user'"),
        (PARTS, [{"type": "input_audio"}], "list of text parts"),
        (PARTS, [{"type": "image_url"}], "takes no images"),
        ("{{ raise_exception('No system role') }}", "b", "No system role"),
    ],
)
def test_a_chat_that_cannot_be_shown_is_refused(render, template, content, message):
    with pytest.raises(InputError, match=message):
        render(template, "a", content, "c")
