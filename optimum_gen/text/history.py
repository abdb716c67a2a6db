"""Fits tools, earlier calls and their results to a chat template. What it would drop is written into the messages."""

import functools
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

    @functools.cache
    def words_hide_calls(has_reasoning: bool) -> bool:
        fields = {"content": "Words."} | ({"reasoning_content": "Thoughts."} if has_reasoning else {})
        return "probed_value" not in shown(
            QUESTION, turn(json.dumps(sample) if reads_text else sample) | fields, result
        )

    if reads_calls:
        messages = _words_before_calls(messages, words_hide_calls)
    messages = _with_calls(messages, form, reads_calls, reads_text, reads_several)
    if not reads_results:
        messages = _results_as_user(messages)
    if tools.callable and not reads_tools:
        messages = _described(messages, tools, form)
    return messages, tools.offered if reads_tools else None


def words_then_calls(message: Message) -> list[Json]:
    """An assistant's message as two turns, for a template that shows only one of its words and its calls."""
    return [{"role": message.get("role"), "content": message["content"]}, {**message, "content": ""}]


def _words_before_calls(messages: list[Json], words_hide_calls: Callable[[bool], bool]) -> list[Json]:
    fitted: list[Json] = []
    for message in messages:
        has_both = "tool_calls" in message and text_of(message)
        is_split = has_both and words_hide_calls(bool(message.get("reasoning_content")))
        fitted += words_then_calls(message) if is_split else [message]
    return fitted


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
        calls = [(call["id"], call["name"], call["arguments"]) for call in message["tool_calls"]]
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


def with_parsed_calls(message: Message) -> Message:
    """The message with each call as its id, its name and an object of arguments. `fit` takes this form."""
    if "tool_calls" not in message:
        return message
    if not isinstance(calls := message["tool_calls"], list | tuple):
        raise InputError("tool_calls must be a list.")
    return {**message, "tool_calls": [_read_call(call, number) for number, call in enumerate(calls)]}


def _read_call(call: Any, number: int) -> Json:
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
    return {"id": str(call.get("id") or f"call_{number}"), "name": name, "arguments": dict(arguments)}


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


def _described(messages: list[Json], tools: Tools, form: CallFormat) -> list[Json]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools.offered)
    example = form.write([("the function's name", {"an argument": "its value"})])
    text = f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, answer in this form:\n{example}"
    first, *rest = messages
    if first.get("role") == "system":
        return [first | {"content": f"{text_of(first)}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
