"""Small chat templates with the habits of real ones, and tools to offer them."""

from optimum_gen.text.prompts import PromptReader
from support.tokenizers import make_tokenizer

TURNS = (
    "{%% for m in messages %%}[{{ m.role }}]%s{%% endfor %%}{%% if add_generation_prompt %%}[assistant]%s{%% endif %%}"
)
OFFER = "{% if tools %}{{ tools | tojson }}{% endif %}"
HERMES_TURN = (
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} {{ c.function.arguments | tojson }}"
    "</tool_call>{% endfor %}"
)
TEMPLATES = {
    "hermes": OFFER + TURNS % (HERMES_TURN, ""),
    "llama3": OFFER
    + TURNS
    % (
        "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('One call') }}{% endif %}"
        "{{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}"
        "{% else %}{{ 'ipython ' if m.role == 'tool' }}{{ m.content }}{% endif %}",
        "",
    ),
    "mistral": OFFER
    + TURNS
    % (
        "{{ m.content }}{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('Id') }}{% endif %}"
        "[TOOL_CALLS]{{ c.function.name + ' ' + c.function.arguments }}#{{ c.id }}{% endfor %}"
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


def chat_reader(template, markers=()):
    tokenizer = chat_tokenizer(template, markers)
    return PromptReader(tokenizer, len(tokenizer))
