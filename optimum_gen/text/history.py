"""Fits tools, earlier calls and their results to a chat template. What it would drop is written into the messages."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.text.chat import Message, text_of
from optimum_gen.text.formats import CallFormat
from optimum_gen.text.tools import MAX_NAME, Json, Tools

Render = Callable[[Sequence[Message], list[Json] | None], str]

PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": [],
}
PROBE_TOOL = {"name": "probed_tool", "description": "A tool.", "parameters": PROBE_PARAMETERS}
QUESTION = {"role": "user", "content": "A question."}


def fit(messages: list[Json], tools: Tools, form: CallFormat, render: Render) -> tuple[list[Json], list[Json] | None]:
    """The messages and the tools to give the template. It says nothing of what it reads, so it is tried on samples."""
    if not tools.offered and not any("tool_calls" in each or each.get("role") == "tool" for each in messages):
        return messages, None

    def shown(*sample: Message) -> str:
        try:
            return render(sample, [{"type": "function", "function": PROBE_TOOL}] if tools.offered else None)
        except Exception:  # templates raise whatever they like
            return ""

    def turn(*each: Any) -> Json:
        functions = ({"name": "probed_call", "arguments": arguments} for arguments in each)
        calls = [{"id": "probed123", "type": "function", "function": function} for function in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    result = {"role": "tool", "tool_call_id": "probed123", "name": "probed_tool", "content": "probed_result"}
    sample = {"key": "probed_value"}
    as_object, as_text = (shown(QUESTION, turn(each), result) for each in (sample, json.dumps(sample)))
    reads_text = "probed_value" in as_text and ("probed_value" not in as_object or "{'key'" in as_object)
    reads_calls, reads_tools = reads_text or "probed_value" in as_object, "probed_tool" in shown(QUESTION)
    if reads_calls:
        reads_results = "probed_result" in (as_text if reads_text else as_object)
    else:  # one that knows nothing of tools may print any role, but its model has never seen this one
        knows_tools = reads_tools or form.is_list
        reads_results = knows_tools and "probed_result" in shown(
            QUESTION, {"role": "assistant", "content": "A"}, result
        )

    pair = turn(*[json.dumps(sample) if reads_text else sample] * 2)
    reads_several = shown(QUESTION, pair, result).count("probed_value") > 1
    messages = _with_calls(messages, form, reads_calls, reads_text, reads_several)
    if not reads_results:
        messages = _results_as_user(messages)
    if tools.callable and not reads_tools:
        has_system = "probed_system" in shown({"role": "system", "content": "probed_system"}, QUESTION)
        messages = _described(messages, tools, form, has_system)
    return messages, tools.offered if reads_tools else None


def _with_calls(
    messages: list[Json], form: CallFormat, reads_calls: bool, reads_text: bool, several: bool
) -> list[Json]:
    fitted: list[Json] = []
    names: dict[str, str] = {}
    for message in messages:
        if message.get("role") == "tool" and isinstance(given := message.get("tool_call_id"), str):
            named = {"name": names[given]} if given in names else {}
            message = {**named, **message, "tool_call_id": form.fit_id(given)}
        if "tool_calls" not in message:
            fitted.append(message)
            continue
        if not isinstance(message["tool_calls"], list | tuple):
            raise InputError("tool_calls must be a list.")
        calls = [_read_call(call, number) for number, call in enumerate(message["tool_calls"])]
        names |= {given: name for given, name, _ in calls}
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if not reads_calls:
            written = form.write([(name, arguments) for _, name, arguments in calls])
            fitted.append(rest | {"content": "\n".join(filter(None, [text_of(message), written]))})
            continue
        entries = [
            {"id": form.fit_id(given), "type": "function", "function": {"name": name, "arguments": value}}
            for given, name, arguments in calls
            for value in [json.dumps(arguments, ensure_ascii=False) if reads_text else arguments]
        ]
        for group in [entries] if several else [[entry] for entry in entries]:
            fitted.append(rest | {"content": rest.get("content") or "", "tool_calls": group})
            rest = {"role": message["role"]}
    return fitted


def _read_call(call: Any, number: int) -> tuple[str, str, Json]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise InputError(f"each of tool_calls needs a function with a name; got {call!r:.60}.")
    if len(name) > MAX_NAME:  # each of its results repeats it
        raise InputError(f"a name in tool_calls is longer than the limit of {MAX_NAME} characters.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of a call to {name:.60} are not a JSON object.")
    return str(call.get("id") or f"call_{number}"), name, dict(arguments)


def _results_as_user(messages: list[Json]) -> list[Json]:
    """Results and the user's next words make one turn, since many templates insist that roles alternate."""
    fitted: list[Json] = []
    for _, run in itertools.groupby(messages, lambda message: message.get("role") in ("tool", "user")):
        group = list(run)
        if any(message.get("role") == "tool" for message in group):
            wrapping = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
            texts = [wrapping[message["role"]].format(text_of(message)) for message in group]
            group = [{"role": "user", "content": "\n".join(texts)}]
        fitted += group
    return fitted


def _described(messages: list[Json], tools: Tools, form: CallFormat, has_system: bool) -> list[Json]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools.offered)
    example = form.write([("the function's name", {"an argument": "its value"})])
    text = f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, answer in this form:\n{example}"
    first, *rest = messages
    if first.get("role") == "system":
        return [first | {"content": f"{text_of(first)}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{text_of(first)}"}, *rest]
