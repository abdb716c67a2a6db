"""How each family of models writes a tool call, and the grammar that holds a model to it."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optimum_gen.text.patterns import PatternRewriter
from optimum_gen.text.schemas import enforceable
from optimum_gen.text.tools import Json, Tools

ANY_TEXT = "/(?s:.*)/"
TOOL_GRAMMAR = "// Tool calls\n"  # opens a grammar that is only JSON and free text
NO_ARGUMENTS = {"additionalProperties": False}


@dataclass(frozen=True)
class CallFormat:
    openers: tuple[str, ...]  # the first is the one that we write
    closer: str = ""
    padding: str = ""  # around the JSON
    is_list: bool = False  # all calls stand in one JSON list
    bare: str = ""  # an answer that starts with this needs no opener
    arguments_key: str = "arguments"
    after_name: tuple[str, ...] = ()  # with these, a name (and an id) may stand before JSON that is the arguments alone
    single: bool = False  # a turn holds one call
    short_ids: bool = False

    def write(self, calls: list[tuple[str, Any]]) -> str:
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        values = (json.dumps(value, ensure_ascii=False) for value in ([objects] if self.is_list else objects))
        return "\n".join(self.padding.join([self.openers[0], value, self.closer]) for value in values)

    def new_id(self) -> str:
        return self.fit_id("call_" + secrets.token_hex(12))

    def fit_id(self, given: str) -> str:
        """Mistral's templates refuse all but nine letters and digits."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    def grammar(self, tools: Tools, answer: Json | None, added: Mapping[str, int]) -> str:
        """llguidance's Lark. Unless a call is required, the model may give text or, with a schema, that `answer`."""

        def literal(text: str) -> str:
            return f"<[{added[text]}]>" if text in added else json.dumps(text, ensure_ascii=False) if text else ""

        patterns = PatternRewriter()
        opener, pad, several = self.openers[0], literal(self.padding), tools.parallel and not self.single
        rules = {"call": " | ".join(f"call_{number}" for number in range(len(tools.callable)))}
        for number, (name, function) in enumerate(tools.callable.items()):
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
            schema = (function.get("parameters") or NO_ARGUMENTS) if tools.required or function.get("strict") else {}
            rules[f"call_{number}"] = f'{literal(head)} arguments_{number} "}}"'
            rules[f"arguments_{number}"] = _json_rule({**schema, "type": "object"}, patterns)
        if self.is_list:
            rules["body"] = '" "? "[" call (", " call)* "]"' if several else '" "? "[" call "]"'
        else:
            rules["body"] = f"{pad} call {pad} {literal(self.closer)}"
        if several and not self.is_list:
            rules["rest"] = f'body ("\\n" {literal(opener)} body)*'
        else:
            rules["rest"] = "body"
        rules["start"] = f"{literal(opener)} rest"
        if tools.required:
            pass
        elif answer is not None:
            rules |= {"start": rules["start"] + " | answer", "answer": _json_rule(answer, patterns)}
        elif not opener:
            rules |= {"start": "rest | TEXT", "TEXT": r"/\s*[^\s{](?s:.*)/"}
        elif opener in added:  # the text must not spell it out
            text = f"{ANY_TEXT} & ~({ANY_TEXT} {json.dumps(opener)} {ANY_TEXT})"
            rules |= {"start": f"TEXT? ({rules['start']})?", "TEXT": text}
        else:
            rules |= {"start": "TEXT | lead rest", "lead[lazy]": f"TEXT {literal(opener)}", "TEXT": ANY_TEXT}
        return TOOL_GRAMMAR + "".join(f"{name}: {rule}\n" for name, rule in {"start": "", **rules}.items())


FORMATS = {
    "hermes": CallFormat(("<tool_call>",), "</tool_call>", padding="\n"),
    "llama3": CallFormat(("", "<|python_tag|>"), bare="{", arguments_key="parameters", single=True),
    "mistral": CallFormat(("[TOOL_CALLS]",), is_list=True, after_name=("[CALL_ID]", "[ARGS]"), short_ids=True),
    "granite": CallFormat(("<|tool_call|>", "<tool_call>"), is_list=True, bare="["),
}
SIGNS = {"[TOOL_CALLS]": "mistral", "<|tool_call|>": "granite", "<tool_call>": "hermes", "ipython": "llama3"}


def format_of(template: str) -> str | None:
    return next((name for sign, name in SIGNS.items() if sign in template), None)


def _json_rule(schema: Json, patterns: PatternRewriter) -> str:
    return "%json " + json.dumps(enforceable(schema, patterns), ensure_ascii=False, separators=(",", ":"))
