"""Small chat templates with the habits of real ones, and tools to offer them."""

from optimum_gen.text.prompts import PromptReader
from support.tokenizers import make_tokenizer

TURNS = (
    "{%% for m in messages %%}[{{ m.role }}]%s{%% endfor %%}{%% if add_generation_prompt %%}[assistant]%s{%% endif %%}"
)
OFFER = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALL = '{"name": {{ c.function.name | tojson }}, "arguments": {{ c.function.arguments | tojson }}}'
HERMES_TURN = "{{ m.content }}{% for c in m.tool_calls %}<tool_call>" + CALL + "</tool_call>{% endfor %}"
TEMPLATES = {
    "hermes": OFFER + TURNS % (HERMES_TURN, ""),
    "llama3": OFFER
    + TURNS
    % (
        "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('One call') }}{% endif %}"
        "{% set c = m.tool_calls[0] %}"
        + CALL.replace('"arguments"', '"parameters"')
        + "{% else %}{{ 'ipython ' if m.role == 'tool' }}{{ m.content }}{% endif %}",
        "",
    ),
    "mistral": OFFER
    + TURNS
    % (
        "{{ m.content }}{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('Id') }}{% endif %}"
        """[TOOL_CALLS][{"name": "{{ c.function.name }}", "arguments": {{ '' + c.function.arguments }}}]"""
        "#{{ c.id }}{% endfor %}"
        "{% if m.role == 'tool' %}#{{ m.tool_call_id }}{% endif %}",
        "",
    ),
    "granite": OFFER + "{{ 'Use <|tool_call|>' if tools }}" + TURNS % ("{{ '' + m.content }}", ""),
    "plain": TURNS % ("{{ m.content }}", ""),
    "alternating": TURNS
    % (
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Order') }}{% endif %}{{ m.content }}",
        "",
    ),
    "may think": OFFER + TURNS % (HERMES_TURN, "{{ '<think></think>' if enable_thinking is false }}"),
    "thinks": OFFER + TURNS % (HERMES_TURN + "{# </think> #}", "<think>\n"),
}
MARKERS = ["<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
ASK = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Köln", 'a"}]</tool_']}},
}
ODD_NAME = 'ti"me\\ | %json {}'


def tools(**extra):
    functions = [{"name": "weather", "parameters": WEATHER}, {"name": ODD_NAME}]
    return [{"type": "function", "function": function | extra} for function in functions]


def chat_tokenizer(template, markers=(), special=True, kind="byte_level"):
    tokenizer = make_tokenizer(kind)
    tokenizer.add_tokens(list(markers), special_tokens=special)
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def parsed(chat, *pieces):
    """The reasoning, the content and the calls of an answer. The pieces of its calls must join to them."""
    parser = chat.parser()
    deltas = [*map(parser.feed, pieces), parser.feed("", last=True)]
    calls = [(call.id, call.name, call.arguments) for delta in deltas for call in delta.calls]
    joined = []
    for piece in (piece for delta in deltas for piece in delta.call_pieces):
        if piece.name is not None:
            joined.append([piece.id, piece.name, ""])
        assert piece.index == len(joined) - 1
        joined[-1][2] += piece.arguments
    assert list(map(tuple, joined)) == calls
    texts = "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas)
    return *texts, [call[1:] for call in calls]


def chat_reader(template, markers=()):
    tokenizer = chat_tokenizer(template, markers)
    return PromptReader(tokenizer, len(tokenizer))
