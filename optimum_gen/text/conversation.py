"""Prepares a chat: its prompt, the settings that hold the answer to its form, and the parser of that answer."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optimum_gen.errors import InputError, first_line
from optimum_gen.files.text import read_text
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion, Delta, Reply, ReplyEnd, ToolCall
from optimum_gen.text import chat
from optimum_gen.text.answers import THINKING, AnswerParser, Parser, Thinking
from optimum_gen.text.detokenizer import SENTENCEPIECE_SPACE
from optimum_gen.text.formats import FORMATS, CallFormat, format_of
from optimum_gen.text.markers import ChatText
from optimum_gen.text.rendering import render
from optimum_gen.text.response_template import TemplateParser
from optimum_gen.text.tools import ChatError, Json, Tools, read_tools, response_schema

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Chat:
    text: ChatText  # the prompt, with its special tokens written out
    tools: Tools
    form: CallFormat
    thinking: Thinking | None
    constraint: dict[str, Any]
    kept: tuple[str, ...]  # the special tokens that the parser must see
    continues: bool  # whether the answer goes on with the last message
    own_parser: Callable[[], Parser] | None = None  # the tokenizer's

    def params(self, params: SamplingParams | None = None) -> SamplingParams:
        """`params`, with what this chat needs."""
        if not isinstance(params := SamplingParams() if params is None else params, SamplingParams):
            raise InputError(f"params must be SamplingParams; got {type(params).__name__}.")
        if (own := params.constraint) and self.constraint:
            raise InputError(f"{own} cannot join response_format, or a required, named or strict tool. Drop one.")
        kept = (*params.keep_tokens, *self.kept)
        if self.continues or own:  # a first space then parts two words, or is one that the constraint asked for
            kept += (SENTENCEPIECE_SPACE,)
        fields = {**self.constraint, "is_chat": True, "keep_tokens": kept}
        if self.thinking and (own or self.constraint) and params.reasoning_end is None:
            fields["reasoning_end"] = self.thinking.closer
            if not self.thinking.is_open:
                fields["reasoning_start"] = self.thinking.opener
        return params.updated(**fields)

    def parser(self) -> Parser:
        return self.own_parser() if self.own_parser else AnswerParser(self.tools, self.form, self.thinking)

    def reply(self, completion: Completion) -> Reply:
        whole = self.parser().feed(completion.text, last=True)
        content = whole.content or (None if whole.calls else "")
        return Reply(content, whole.reasoning or None, whole.calls, _reason(completion, whole.calls), completion)

    def last_delta(self, parser: Parser, completion: Completion) -> Delta:
        """For a parser that has been fed all of the text."""
        delta = parser.feed("", last=True)
        delta.finish_reason = _reason(completion, parser.calls)
        return delta


def _reason(completion: Completion, calls: list[ToolCall]) -> ReplyEnd:
    return "length" if completion.finish_reason == "length" else "tool_calls" if calls else "stop"


def prepare(
    tokenizer: Any,
    template: str | None,
    tool_format: str | None,
    messages: Sequence[chat.Message],
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool | None = None,
    response_format: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    reasoning_effort: str | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool | None = None,
    label: str = "The chat",
    is_constrained: bool = False,  # by its SamplingParams
    **unknown: Any,
) -> Chat:
    if unknown:
        homes = "Sampling settings go in SamplingParams, and the template's variables in chat_template_kwargs."
        raise InputError(f"A chat has no keyword {next(iter(unknown))!r}. {homes}")
    if tokenizer is None or not (template or getattr(tokenizer, "chat_template", None)):
        raise InputError("This model's tokenizer has no chat template. Give it plain prompts, or set chat_template.")
    offer, schema = read_tools(tools, tool_choice, parallel_tool_calls), response_schema(response_format)
    keywords = _keywords(tokenizer, chat_template_kwargs, reasoning_effort)
    ending = _ending(add_generation_prompt, continue_final_message)
    turns = _checked(messages, label)

    try:
        source = template or tokenizer.get_chat_template(None, offer.offered or None)
        form = FORMATS[tool_format or format_of(source) or "hermes"]
        text = render(tokenizer, source, turns, offer, form, keywords, ending)
    except Exception as error:  # templates raise whatever they like
        raise InputError(f"{label} does not fit the model's chat template: {first_line(error)}") from error

    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    thinking = next((each for each in THINKING if each.closer in source or each.closer in added), None)
    if thinking and continue_final_message:
        begun = chat.text_of(turns[-1])
        is_open = begun.lstrip().startswith(thinking.opener) and thinking.closer not in begun
        thinking = dataclasses.replace(thinking, is_open=is_open) if is_open or not begun else None
    elif thinking and ending["add_generation_prompt"]:
        is_open, is_over = (text.rstrip().endswith(marker) for marker in (thinking.opener, thinking.closer))
        thinking = None if is_over else dataclasses.replace(thinking, is_open=is_open)

    constraint: dict[str, Any] = {} if schema is None else {"json_schema": schema}
    if offer.constrained or (offer.callable and constraint):
        try:
            constraint = {"grammar": form.grammar(offer, schema, added)}
        except InputError as error:
            raise ChatError("tools", f"cannot be enforced: {error}") from error
        # Only what the grammar has checked counts as a call.
        form = dataclasses.replace(form, openers=form.openers[:1], bare="" if form.openers[0] else form.bare)
    continues = ending["continue_final_message"]
    has_own_form = not (constraint or is_constrained or template or tool_format)
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields")
    if fields and has_own_form and ("tool_calls" in fields or not offer.callable):
        patterns = repr(fields).replace("\\", "")
        own = functools.partial(TemplateParser, tokenizer, str(text), offer, form)
        kept = tuple(token for token in added if token in patterns)
        return Chat(text, offer, form, thinking, {}, kept, continues, own)
    markers = [*form.openers, form.closer, *form.after_name] if offer.callable else []
    markers += [thinking.opener, thinking.closer] if thinking else []
    kept = tuple(marker for marker in markers if marker in added)
    return Chat(text, offer, form, thinking, constraint, kept, continues)


def read_template(given: str | os.PathLike[str]) -> str:
    """A template's text, from a file or as it is given."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"chat_template must be a template or a file's path; got {given!r:.60}.")
    try:
        text = read_text(given)
    except (InputError, ValueError) as error:
        raise InputError(f"chat_template is neither a template nor a file that can be read: {error}") from error
    if "{{" not in text:
        raise InputError(f"chat_template: {given} holds no Jinja template.")
    return text


def _checked(messages: Any, label: str) -> list[Json]:
    if not (isinstance(messages, Sequence) and messages and all(isinstance(each, Mapping) for each in messages)):
        raise InputError(f"{label} must be a list of one or more messages, each with a role and its content.")
    turns = [dict(message) for message in messages]
    for turn in turns:
        if not turn.get("tool_calls"):  # templates ask whether the key is there
            turn.pop("tool_calls", None)
        if turn.get("reasoning"):  # and most know only this name
            turn.setdefault("reasoning_content", turn["reasoning"])
    return turns


def _keywords(tokenizer: Any, given: Any, effort: Any) -> Json:
    if not isinstance(given := {} if given is None else given, Mapping) or not all(isinstance(k, str) for k in given):
        raise ChatError("chat_template_kwargs", f"must be an object; got {given!r:.60}.")
    if given:
        own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "messages", "conversations"}
        if taken := sorted(own.intersection(given) - {"documents"}):
            raise ChatError("chat_template_kwargs", f"cannot set {taken[0]!r}, only the template's own variables.")
    if effort is None:
        return dict(given)
    if effort not in EFFORTS:
        raise ChatError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}; got {effort!r:.60}.")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **given}


def _ending(starts: Any, continues: Any) -> dict[str, bool]:
    for key, value in (("add_generation_prompt", starts), ("continue_final_message", continues)):
        if not isinstance(value, bool | None):
            raise ChatError(key, f"must be true or false; got {value!r:.60}.")
    if starts and continues:
        raise ChatError("continue_final_message", "and add_generation_prompt cannot both be true.")
    starts = not continues if starts is None else starts
    return {"add_generation_prompt": starts, "continue_final_message": bool(continues)}
