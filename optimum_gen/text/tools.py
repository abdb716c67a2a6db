"""The tools that a chat offers, checked. The shapes are OpenAI's."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from optimum_gen.errors import InputError, first_line
from optimum_gen.keywords import values

MAX_TOOLS, MAX_TOOLS_SIZE, MAX_NAME = 128, 400_000, 128  # the size leaves room for their grammar
# A custom tool takes one free text. The model sees a function with that one argument.
CUSTOM_INPUT = "input"

Json = dict[str, Any]


class ChatError(InputError):
    """One keyword of a chat is wrong."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key = key

    def __str__(self) -> str:
        return " ".join(self.args)


class _Packed(Mapping[str, Json]):
    """Functions as JSON text, which takes a fraction of the memory of its objects."""

    def __init__(self, functions: Mapping[str, Json]) -> None:
        self._texts = {name: json.dumps(function | {"description": ""}) for name, function in functions.items()}

    def __getitem__(self, name: str) -> Json:
        return dict(json.loads(self._texts[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._texts

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


@dataclass(frozen=True)
class Tools:
    offered: list[Json]  # as templates read them
    callable: Mapping[str, Json]  # the functions that the answer may call, by name
    required: bool
    parallel: bool
    is_narrowed: bool = False  # the model is shown tools that it may not call
    drops_calls: bool = False  # it may call none of them, so a call that it writes anyway is read and dropped

    @functools.cached_property
    def for_parsing(self) -> "Tools":
        """The same with the schemas packed as text, since a parser may wait long in a queue, and few are needed."""
        shown = {tool["function"]["name"]: tool["function"] for tool in self.offered}
        return replace(self, offered=[], callable=_Packed(shown if self.drops_calls else self.callable))

    @property
    def constrained(self) -> bool:
        is_strict = any(function.get("strict") for function in self.callable.values())
        return self.required or is_strict or (self.is_narrowed and bool(self.callable))


def read_tools(tools: Any, choice: Any, parallel: Any) -> Tools:
    if not isinstance(tools, list | tuple | None):
        raise ChatError("tools", f"must be a list; got {tools!r:.60}.")
    if len(tools or ()) > MAX_TOOLS:
        raise ChatError("tools", f"has {len(tools or ())} entries, but the limit is {MAX_TOOLS}.")
    if not isinstance(parallel, bool | None):
        raise ChatError("parallel_tool_calls", f"must be true or false; got {parallel!r:.60}.")
    offered: list[Json] = [{"type": "function", "function": _function(tool)} for tool in tools or ()]
    _require_small_json({"tools": offered}, "tools", MAX_TOOLS_SIZE)
    functions: dict[str, Json] = {}
    for function in (tool["function"] for tool in offered):
        if functions.setdefault(function["name"], function) is not function:
            raise ChatError("tools", f"has two functions named {function['name']!r}.")
    if choice in (None, "auto", "none"):
        return Tools(offered, {} if choice == "none" else functions, False, parallel is not False)
    if choice == "required":
        if not functions:
            raise ChatError("tool_choice", "is 'required', but there are no tools.")
        return Tools(offered, functions, True, parallel is not False)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        mode, listed = (allowed.get(key) if isinstance(allowed, Mapping) else None for key in ("mode", "tools"))
        if mode not in ("auto", "required") or not isinstance(listed, list) or (mode == "required" and not listed):
            raise ChatError("tool_choice", "of the type 'allowed_tools' needs a mode, 'auto' or 'required', and tools.")
        names = [_chosen_name(each, functions) for each in listed]
        chosen = {name: functions[name] for name in names}
        return Tools(offered, chosen, mode == "required", parallel is not False, is_narrowed=True)
    name = _chosen_name(choice, functions)
    return Tools(offered, {name: functions[name]}, True, False)


def _chosen_name(choice: Any, functions: Json) -> str:
    named = choice.get("function", choice) if isinstance(choice, Mapping) else None
    if not isinstance(named, Mapping) or not isinstance(name := named.get("name"), str):
        form = '{"type": "function", "function": {"name": ...}}'
        raise ChatError("tool_choice", f"must be 'none', 'auto', 'required' or {form}; got {choice!r:.60}.")
    if name not in functions:
        raise ChatError("tool_choice", f"names {name!r:.60}, which is not among the tools.")
    return name


def response_schema(response_format: Any) -> Json | None:
    """The JSON schema that OpenAI's `response_format` asks for, if any."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format in (None, {}) or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        kinds = "'text', 'json_object' or 'json_schema'"
        raise ChatError("response_format", f"must have the type {kinds}; got {response_format!r:.60}.")
    holder = response_format.get("json_schema", response_format)
    if not isinstance(holder, Mapping) or not isinstance(holder.get("schema"), Mapping):
        raise ChatError("response_format", "needs an object in json_schema.schema.")
    _require_small_json(schema := dict(holder["schema"]), "response_format")
    return schema


def _function(tool: Any) -> Json:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:  # its errors have no common class
            raise ChatError("tools", f"has a function that cannot be described: {first_line(error)}") from error
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    if not is_function or not isinstance(given := tool.get("function", tool), Mapping):
        raise ChatError("tools", f"must each have the type 'function', and a function; got {tool!r:.60}.")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    name = function.get("name")
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise ChatError("tools", f"must each have a name of 1 to {MAX_NAME} printable characters; got {name!r:.60}.")
    for key, kind, word in (
        ("description", str, "text"),
        ("parameters", dict, "an object"),
        ("strict", bool, "a flag"),
    ):
        if not isinstance(function.get(key, kind()), kind):
            raise ChatError("tools", f"has a function, {name!r}, whose {key!r} is not {word}.")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise ChatError("tools", f"has a function, {name!r}, whose parameters are not of the type 'object'.")
    return function


def _require_small_json(value: Json, key: str, most: int = values.MAX_CONSTRAINT) -> None:
    try:
        values.text("json_schema", values.schema(value), most)
    except InputError as error:
        cause = str(error).removeprefix("json_schema ")
        raise ChatError(key, cause.replace(f"{values.MAX_CONSTRAINT:,}", f"{most:,}")) from error
