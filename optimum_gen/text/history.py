"""Fits tools, earlier calls and their results to a chat template. What it would drop is written into the messages."""

import functools
import itertools
import json
from typing import Any

from optimum_gen.text.chat import Message, text_of
from optimum_gen.text.formats import CallFormat
from optimum_gen.text.reasoning import Thinking
from optimum_gen.text.schema_view import SchemaView, properties
from optimum_gen.text.template_probe import TemplateProbe
from optimum_gen.text.tools import Json, Tools


def involves_tools(messages: list[Json], tools: Tools) -> bool:
    return bool(tools.offered) or any("tool_calls" in each or each.get("role") == "tool" for each in messages)


def fit(
    messages: list[Json], tools: Tools, form: CallFormat, thinking: Thinking | None, probe: TemplateProbe, teaches: bool
) -> tuple[list[Json], list[Json] | None]:
    """The messages and the tools to give the template.

    If the prompt `teaches` a format that is not the template's, the template gets no tools, calls or results, so that
    the model sees one format only.
    """
    if not involves_tools(messages, tools):
        return messages, None
    messages = _with_fitted_ids(messages, form)
    if thinking:
        messages = _with_reasoning(messages, thinking)
    if probe.shows_calls and not teaches:
        messages = _words_before_calls(messages, thinking, probe)
        if not probe.shows_several_calls:
            messages = _one_call_a_turn(messages)
        messages = [_with_openai_calls(message, probe.wants_text_arguments) for message in messages]
    else:
        messages = [_with_written_calls(message, form) for message in messages]
    if teaches or not probe.shows_results(form):
        messages = results_as_user(messages)
    listed = _readable_tools(tools.offered, probe) if tools.offered and probe.shows_tools and not teaches else None
    if tools.callable and listed is None:
        messages = _described(messages, tools, form)
    return messages, listed


def words_then_calls(message: Message) -> list[Json]:
    """An assistant's message as two turns, for a template that shows only one of its words and its calls."""
    return [{"role": message.get("role"), "content": message["content"]}, {**message, "content": ""}]


def results_as_user(messages: list[Json]) -> list[Json]:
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


def _with_fitted_ids(messages: list[Json], form: CallFormat) -> list[Json]:
    """Calls and results get the ids that the template expects, and a result gets the name of its call."""
    fitted: list[Json] = []
    known: dict[str, Json] = {}
    numbers = itertools.count()
    for message in messages:
        if "tool_calls" in message:
            given = message["tool_calls"]
            calls = [call | {"id": form.fit_id(call["id"], call["name"], next(numbers))} for call in given]
            known |= {before["id"]: call for before, call in zip(given, calls, strict=True)}
            message = message | {"tool_calls": calls}
        elif message.get("role") == "tool":
            given_id = str(message.get("tool_call_id", "call_0"))
            call = known.get(given_id, {"id": form.fit_id(given_id, "unknown", 0)})
            named = {"name": call["name"]} if "name" in call else {}
            message = named | message | {"tool_call_id": call["id"]}
        fitted.append(message)
    return fitted


def _with_reasoning(messages: list[Json], thinking: Thinking) -> list[Json]:
    """The reasoning before a call goes where the template looks for it."""

    def placed(message: Json) -> Json:
        reasoning = message.get("reasoning_content")
        if "tool_calls" not in message or not isinstance(reasoning, str):
            return message
        if thinking.history_key == "content":
            reasoning = thinking.opener + reasoning + thinking.closer + text_of(message)
        return message | {thinking.history_key: reasoning}

    return list(map(placed, messages))


def _words_before_calls(messages: list[Json], thinking: Thinking | None, probe: TemplateProbe) -> list[Json]:
    @functools.cache
    def hides_calls(has_reasoning: bool) -> bool:
        keys = ("reasoning_content", thinking.history_key if thinking else "content") if has_reasoning else ()
        return not probe.shows_calls_beside(dict.fromkeys(("content", *keys), "Words."))

    fitted: list[Json] = []
    for message in messages:
        is_split = "tool_calls" in message and text_of(message) and hides_calls("reasoning_content" in message)
        fitted += words_then_calls(message) if is_split else [message]
    return fitted


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call is followed by its own result, since such a template takes a result for that of the last call."""
    fitted: list[Json] = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if "tool_calls" not in message:
            fitted.append(message)
            continue
        results: dict[str, list[Json]] = {}
        while at < len(messages) and messages[at].get("role") == "tool":
            results.setdefault(messages[at]["tool_call_id"], []).append(messages[at])
            at += 1
        turn = message
        for call in message["tool_calls"]:
            own = results.get(call["id"], [])
            fitted += [turn | {"tool_calls": [call]}, *own[:1]]
            del own[:1]
            turn = {"role": message.get("role"), "content": ""}
        fitted += itertools.chain.from_iterable(results.values())
    return fitted


def _with_openai_calls(message: Json, as_text: bool) -> Json:
    def entry(call: Json) -> Json:
        arguments = json.dumps(call["arguments"], ensure_ascii=False) if as_text else call["arguments"]
        return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": arguments}}

    if "tool_calls" not in message:
        return message
    return message | {"content": message.get("content") or "", "tool_calls": list(map(entry, message["tool_calls"]))}


def _with_written_calls(message: Json, form: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    written = form.write([(call["name"], call["arguments"]) for call in message["tool_calls"]])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [text_of(message), written]))}


def _readable_tools(offered: list[Json], probe: TemplateProbe) -> list[Json] | None:
    """Templates trip over what OpenAI leaves optional, and over schemas that are not flat."""
    if probe.accepts(offered):
        return offered
    for is_flat in (False, True):
        filled = [tool | {"function": _filled_in(tool["function"], is_flat)} for tool in offered]
        if probe.accepts(filled):
            return filled
    return None


def _filled_in(function: Json, is_flat: bool) -> Json:
    """With `is_flat`, each argument has one plain type, and its schema is part of its description."""
    parameters = function.get("parameters", {})

    def argument(schema: Any) -> Json:
        given = schema if isinstance(schema, dict) else {}
        if not is_flat:
            return given | {"description": given.get("description", "")}
        kind = min(SchemaView(parameters, [schema]).types - {"null"}, default="string")
        return {"type": kind, "description": json.dumps(schema, ensure_ascii=False)}

    arguments = {key: argument(schema) for key, schema in properties(parameters).items()}
    parameters = {"type": "object", "required": []} | parameters | {"properties": arguments}
    return function | {"description": function.get("description", ""), "parameters": parameters}


def _described(messages: list[Json], tools: Tools, form: CallFormat) -> list[Json]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools.offered)
    example = form.write([("the function's name", {"an argument": "its value"})])
    text = f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, answer in this form:\n{example}"
    first, *rest = messages
    if first.get("role") == "system":
        return [first | {"content": f"{text_of(first)}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
