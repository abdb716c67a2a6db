"""How each family of models writes a tool call.

One description gives a format's parser (`call_reader.py`), its grammar (`call_grammar.py`), its written form, and the
evidence by which a template is known to use it (`template_probe.py`).
"""

# ruff: noqa: RUF001  (DeepSeek writes its markers with wide bars)

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optimum_gen.text.reasoning import Thinking

PLACEHOLDER = re.compile(r"\$(?:object|name|index|id|arguments|key|is_text|value)")
# A placeholder, whitespace, a marker or a word. A model may put other whitespace between two of these.
ATOM = re.compile(rf"{PLACEHOLDER.pattern}|\s+|<[^<>\s$]*>?|\[[A-Z_]+\]|[^\s$<\[]+\[?|\[")


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    pair: str  # with $key and $value. $is_text stands for true or false
    separator: str = ""
    quote: str = ""  # around a string. With `"` it is a JSON string; with any other, or none, nothing is escaped

    @property
    def head(self) -> str:
        return self.pair.partition("$value")[0]

    @property
    def tail(self) -> str:
        return self.pair.partition("$value")[2]

    @property
    def padding(self) -> str:
        """The whitespace on each side of a value, which is no part of it."""
        return self.head[len(self.head.rstrip()) :]

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            fill(self.pair, key=key, value=self._value(value), is_text=_json(isinstance(value, str)))
            for key, value in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if self.quote != '"' and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote in ('"', "") or not isinstance(value, dict | list):
            return _json(value)
        if isinstance(value, dict):
            return "{" + self.write(value) + "}"
        return "[" + self.separator.join(map(self._value, value)) + "]"


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are `start`, each `call` with `separator` between them, and `end`."""

    call: str  # with $name and $arguments, and perhaps $id or $index; or with $object, which holds them as JSON
    start: str = ""
    separator: str = ""
    end: str = ""
    json_object: str = '{"name": "$name", "arguments": $arguments}'
    pairs: Pairs | None = None  # without it, the arguments are a JSON object
    single: bool = False  # a turn holds one call
    also: tuple["CallFormat", ...] = ()  # other spellings that these models use
    sign: str = ""  # tells the format in a prompt, for a template that does not write earlier calls in it
    history_id: str = ""  # the id that the template expects of an earlier call, with $name and $index
    short_ids: bool = False  # the template refuses all ids but those of nine letters and digits
    text: tuple[str, str] = ("", "")  # around an answer in words
    framing: tuple[str, ...] = ()  # other markers, which are no part of an answer
    thinking: Thinking | None = None  # where reasoning is a part of the format

    @property
    def spellings(self) -> tuple["CallFormat", ...]:
        return self, *self.also

    @property
    def answer_markers(self) -> tuple[str, ...]:
        """All markers that may stand around an answer in words."""
        return tuple(marker for marker in (*self.text, *self.framing) if marker)

    @property
    def whole_call(self) -> str:
        return self.call.replace("$object", self.json_object)

    @functools.cached_property
    def trigger(self) -> str:
        """The text that begins a turn's calls."""
        first = atoms(self.start + self.call)[0]
        return "{" if first == "$object" else first

    @property
    def is_bare(self) -> bool:
        """Whether no marker tells a call from text. Such a call must open the answer, and name a tool on offer."""
        return self.trigger in ("{", "[")

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], call_id: str = "call00000") -> str:
        written = [
            fill(
                self.whole_call,
                name=_json(name)[1:-1] if "$object" in self.call else name,
                arguments=self.pairs.write(arguments) if self.pairs else _json(arguments),
                id=call_id,
                index=str(index),
            )
            for index, (name, arguments) in enumerate(calls)
        ]
        return self.start + self.separator.join(written) + self.end

    def new_id(self) -> str:
        drawn = secrets.token_hex(12)
        return drawn[:9] if self.short_ids else f"call_{drawn}"

    def fit_id(self, given: str, name: str, index: int) -> str:
        """The id under which the template gets a chat's call number `index`."""
        if self.history_id:
            return fill(self.history_id, name=name, index=str(index))
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    def call_markup(self) -> list[str]:
        """Every text that the format puts around names and values."""
        texts = []
        for each in self.spellings:
            texts += [each.start, each.call, each.end]
            if each.pairs:
                texts += [each.pairs.pair, each.pairs.quote]
        return texts


def atoms(pattern: str) -> list[str]:
    """The parts of a pattern, without its whitespace."""
    return [atom for atom in ATOM.findall(pattern) if not atom.isspace()]


def fill(pattern: str, **values: str) -> str:
    """Replaces the placeholders that have a value. A value is never searched for more of them."""
    return PLACEHOLDER.sub(lambda found: values.get(found[0][1:], found[0]), pattern)


def tokens_in(texts: Iterable[str], added: Iterable[str]) -> list[str]:
    """The added tokens that are markup in these texts, longest first. Some tokenizers also add words and spaces."""
    joined = "\0".join(texts)
    found = (token for token in added if token in joined and len(token) > 2 and re.match(r"[^\w\s]", token))
    return sorted(found, key=len, reverse=True)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_list(marker: str, **more: Any) -> CallFormat:
    return CallFormat("$object", start=f"{marker}[", separator=", ", end="]", **more)


def _xml(tag: str, padding: str) -> CallFormat:
    function = f"<function=$name>\n$arguments</function>\n</{tag}>"
    pairs = Pairs(f"<parameter=$key>{padding}$value{padding}</parameter>\n")
    untagged = CallFormat(function, separator="\n", pairs=pairs)
    as_json = CallFormat(f"<{tag}>\n$object\n</{tag}>", separator="\n")
    return replace(untagged, call=f"<{tag}>\n{function}", also=(untagged, as_json))


def _deepseek(call: str, separator: str = "") -> CallFormat:
    start, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    return CallFormat(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", start, separator, end)


def _mistral(first: int) -> CallFormat:
    """Each generation has its own spelling, and slips into the others."""
    between = ("[ARGS]", "[CALL_ID]$id[ARGS]", "")
    spellings = [_json_list("[TOOL_CALLS] "), *(CallFormat(f"[TOOL_CALLS]$name{each}$arguments") for each in between)]
    return replace(spellings.pop(first), also=tuple(spellings), short_ids=True)


def _harmony() -> CallFormat:
    """The recipient stands before or behind the channel, and the type of the content is optional."""
    heads = (
        "<|channel|>commentary to=functions.$name",
        "<|channel|>analysis to=functions.$name",
        "to=functions.$name<|channel|>commentary",
    )
    kinds = (" <|constrain|>json", " json", " code", "")
    first, *others = (CallFormat(f"{head}{kind}<|message|>$arguments", single=True) for head in heads for kind in kinds)
    channels = ("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>")
    return replace(
        first,
        also=tuple(others),
        sign="<|channel|>final",
        text=("<|channel|>final<|message|>", ""),
        framing=(*channels, "<|start|>assistant", "<|end|>", "<|call|>", "<|return|>"),
        thinking=Thinking(
            "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", history_key="thinking", is_message=True
        ),
    )


_LLAMA = CallFormat("$object", separator="; ", json_object='{"name": "$name", "parameters": $arguments}', single=True)
_PYTHONIC = CallFormat("$name($arguments)", "[", ", ", "]", pairs=Pairs("$key=$value", ", ", '"'))

FORMATS = {
    "hermes": CallFormat("<tool_call>\n$object\n</tool_call>", separator="\n", sign="<tool_call>"),
    "llama3": replace(_LLAMA, also=(replace(_LLAMA, start="<|python_tag|>"), _PYTHONIC)),
    "pythonic": _PYTHONIC,
    "mistral": _mistral(0),
    "mistral_args": _mistral(1),
    "mistral_call_id": _mistral(2),
    "granite": _json_list("<|tool_call|>", also=(_json_list("<tool_call>"), _json_list("")), sign="<|tool_call|>"),
    "phi4": _json_list("functools", sign="functools["),
    "command": CallFormat(
        "$object",
        start="<|START_ACTION|>[\n",
        separator=",\n",
        end="\n]<|END_ACTION|>",
        json_object='{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}',
        sign="<|START_RESPONSE|>",
        text=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    "qwen3_xml": _xml("tool_call", padding="\n"),
    "seed": _xml("seed:tool_call", padding=""),
    "glm": CallFormat(
        "<tool_call>$name\n$arguments</tool_call>",
        separator="\n",
        pairs=Pairs("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    ),
    "minimax": CallFormat(
        '<invoke name="$name">\n$arguments</invoke>\n',
        start="<minimax:tool_call>\n",
        end="</minimax:tool_call>",
        pairs=Pairs('<parameter name="$key">$value</parameter>\n'),
    ),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```", separator="\n"),
    "deepseek_v31": _deepseek("$name<｜tool▁sep｜>$arguments"),
    "deepseek_v32": CallFormat(
        '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
        start="<｜DSML｜function_calls>\n",
        end="</｜DSML｜function_calls>",
        pairs=Pairs('<｜DSML｜parameter name="$key" string="$is_text">$value</｜DSML｜parameter>\n'),
    ),
    "kimi": CallFormat(
        "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        start="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
        history_id="functions.$name:$index",
    ),
    "gemma4": CallFormat("<|tool_call>call:$name{$arguments}<tool_call|>", pairs=Pairs("$key:$value", ",", '<|"|>')),
    "harmony": _harmony(),
}
