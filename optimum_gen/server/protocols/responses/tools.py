"""The tools of a request, as the plain functions that a chat template can show."""

from typing import Any, NamedTuple

from optimum_gen.server.responder import Json
from optimum_gen.server.translating import labelled_objects, refusal, string_in, unsupported_type
from optimum_gen.text.tools import CUSTOM_INPUT

NAMED_TYPES = ("function", "custom")
FUNCTION_KEYS = ("description", "parameters", "strict")
CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


class ToolName(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str = ""
    is_custom: bool = False

    @property
    def for_model(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def tool_name(holder: Json, label: str) -> ToolName:
    """The tool that a call or a `tool_choice` names."""
    return ToolName(string_in(holder, "name", label), string_in(holder, "namespace", label, default=""))


class OfferedTools:
    """The tools that the model is shown. Those that OpenAI defines or runs, such as `web_search`, are left out."""

    def __init__(self, tools: list[Json]) -> None:
        self.accepted: list[Json] = []  # as the request has them
        self.functions: list[Json] = []  # in a chat's shape
        self.names: dict[str, ToolName] = {}  # by the name that the model sees
        for label, tool in labelled_objects(tools, "tools"):
            kind = string_in(tool, "type", label)
            if kind == "namespace":
                for inner_label, inner in labelled_objects(tool.get("tools"), f"{label}.tools"):
                    self._add(inner, inner_label, string_in(tool, "name", label))
            elif kind in NAMED_TYPES:
                self._add(tool, label)
            else:
                continue
            self.accepted.append(tool)

    def chat_choice(self, choice: Any) -> Any:
        """A `tool_choice` in a chat's shape."""
        if not isinstance(choice, dict):
            return choice or None
        if choice.get("type") != "allowed_tools":
            return _chosen(choice, "tool_choice")
        allowed = []
        for label, tool in labelled_objects(choice.get("tools"), "tool_choice.tools"):
            if tool.get("type") == "namespace":
                namespace = string_in(tool, "name", label)
                allowed += [_function(name) for name in self.names.values() if name.namespace == namespace]
            elif tool.get("type") in NAMED_TYPES:
                allowed.append(_chosen(tool, label))
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}

    def _add(self, tool: Json, label: str, namespace: str = "") -> None:
        if tool.get("type") not in NAMED_TYPES:
            raise unsupported_type(label, tool.get("type"), "A namespace holds functions and custom tools.")
        name = ToolName(string_in(tool, "name", label), namespace, is_custom=tool["type"] == "custom")
        self.names[name.for_model] = name
        if name.is_custom:
            fields = {"description": _custom_description(tool, label), "parameters": CUSTOM_PARAMETERS}
        else:
            fields = {key: value for key, value in tool.items() if key in FUNCTION_KEYS}
        self.functions.append(_function(name, **fields))


def _function(name: ToolName, **fields: Any) -> Json:
    return {"type": "function", "function": {"name": name.for_model, **fields}}


def _chosen(choice: Json, label: str) -> Json:
    if choice.get("type") not in NAMED_TYPES:
        raise unsupported_type(label, choice.get("type"), "Choose a function or a custom tool.")
    return _function(tool_name(choice, label))


def _custom_description(tool: Json, label: str) -> str:
    """The model is told of a custom tool's grammar, as of the schema of a function that is not strict."""
    description = string_in(tool, "description", label, default="")
    input_format = tool.get("format") or {}
    if not isinstance(input_format, dict):
        raise refusal(f"{label}.format", "must be an object.")
    if input_format.get("type") != "grammar":
        return description
    syntax, definition = (string_in(input_format, key, f"{label}.format") for key in ("syntax", "definition"))
    return f"{description}\nIts {CUSTOM_INPUT} must match this {syntax} grammar:\n{definition}".lstrip()
