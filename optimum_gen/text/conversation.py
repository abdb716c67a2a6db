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
from optimum_gen.results import Completion, Delta, Reply, ReplyEnd
from optimum_gen.text import chat, history
from optimum_gen.text.answers import AnswerParser, Parser
from optimum_gen.text.call_grammar import call_grammar
from optimum_gen.text.detokenizer import SENTENCEPIECE_SPACE
from optimum_gen.text.formats import FORMATS, CallFormat, tokens_in
from optimum_gen.text.markers import ChatText
from optimum_gen.text.messages import read_messages
from optimum_gen.text.reasoning import Thinking, find_thinking
from optimum_gen.text.rendering import probe_template, render
from optimum_gen.text.response_template import TemplateParser, described_thinking
from optimum_gen.text.template_probe import framing_format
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
    is_json: bool = False  # an answer that is no call is JSON

    def params(self, params: SamplingParams | None = None) -> SamplingParams:
        """`params`, with what this chat needs."""
        if not isinstance(params := SamplingParams() if params is None else params, SamplingParams):
            raise InputError(f"params must be SamplingParams; got {type(params).__name__}.")
        if (own := params.constraint) and self.constraint:
            raise InputError(f"{own} cannot join response_format, or a required, named or strict tool. Drop one.")
        kept = (*params.keep_tokens, *self.kept)
        if self.continues or own:  # a first space then parts two words, or is one that the constraint asked for
            kept += (SENTENCEPIECE_SPACE,)
        return self.with_reasoning(params.updated(**self.constraint, is_chat=True, keep_tokens=kept))

    def with_reasoning(self, params: SamplingParams) -> SamplingParams:
        """`params` with the markers of this answer's reasoning, unless they have their own, and of its framing."""
        params = params.updated(framing=self.form.answer_markers)
        if params.reasoning_end is not None:
            return params
        if self.thinking is None:
            return params.updated(thinking_token_budget=None)  # there is nothing to limit
        closer = self.thinking.closer
        if self.form.thinking and params.constraint and "grammar" not in self.constraint:
            closer += self.form.text[0]  # the answer's own marker must be written too
        opener = None if self.thinking.is_open else self.thinking.opener
        return params.updated(reasoning_start=opener, reasoning_end=closer)

    def parser(self) -> Parser:
        if self.own_parser:
            return self.own_parser()
        return AnswerParser(self.tools.for_parsing, self.form, self.thinking, self.is_json)

    def reply(self, completion: Completion) -> Reply:
        parser = self.parser()
        whole = parser.feed(completion.text, last=True, is_cut=completion.finish_reason != "eos")
        content = whole.content or (None if whole.calls else "")
        return Reply(
            content, whole.reasoning or None, whole.calls, reply_end(completion.finish_reason, parser), completion
        )

    def last_delta(self, parser: Parser, completion: Completion) -> Delta:
        """For a parser that has been fed all of the text."""
        delta = parser.feed("", last=True, is_cut=completion.finish_reason != "eos")
        delta.finish_reason = reply_end(completion.finish_reason, parser)
        return delta


def reply_end(finish_reason: str, parser: Parser) -> ReplyEnd:
    """Why a reply has ended, once its parser has all of the text. A call that was cut counts as a lack of room."""
    if finish_reason == "length" or parser.log.is_open:
        return "length"
    return "tool_calls" if parser.calls else "stop"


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
    turns = read_messages(messages, label)
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    is_enforced = offer.constrained or schema is not None
    described = (
        {} if template or tool_format else (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    )

    try:
        source = template or tokenizer.get_chat_template(None, offer.offered or None)
        probe = probe_template(tokenizer, source, offer, keywords)
        known = FORMATS[tool_format] if tool_format else framing_format(source)
        if known is None and history.involves_tools(turns, offer):
            known = probe.call_format()
        form = known or FORMATS["hermes"]
        thinking = form.thinking or find_thinking(source, added)
        # transformers' parser serves where we know neither the format nor, in a chat without tools, the reasoning.
        is_described = "tool_calls" in described if offer.callable else bool(described) and thinking is None
        uses_own_parser = is_described and known is None and not (is_enforced or is_constrained)
        teaches = known is None and bool(offer.callable) and not uses_own_parser
        fit = functools.partial(history.fit, form=form, thinking=thinking, probe=probe, teaches=teaches)
        text = render(tokenizer, source, turns, offer, keywords, ending, fit)
    except Exception as error:  # templates raise whatever they like
        raise InputError(f"{label} does not fit the model's chat template: {first_line(error)}") from error

    thinking = _as_prompted(thinking or described_thinking(described), text, turns[-1], ending)
    continues = ending["continue_final_message"]
    if uses_own_parser:
        own = functools.partial(TemplateParser, tokenizer, str(text), offer, form)
        kept = tokens_in([repr(described).replace("\\", "")], added)
        return Chat(text, offer, form, thinking, {}, tuple(kept), continues, own)

    if offer.offered and not offer.callable and not (is_enforced or is_constrained):
        offer = dataclasses.replace(offer, drops_calls=True)
    markers = list(form.answer_markers)
    markers += form.call_markup() if offer.callable or offer.drops_calls else []
    markers += [thinking.opener, thinking.closer] if thinking else []
    constraint = _constraint(form, offer, schema, added) if is_enforced else {}
    if offer.required or schema is not None:  # only what the grammar has checked counts as a call
        form = dataclasses.replace(form, also=())
    kept = tokens_in(markers, added)
    return Chat(text, offer, form, thinking, constraint, tuple(kept), continues, is_json=schema is not None)


def _as_prompted(thinking: Thinking | None, prompt: str, last: Json, ending: Mapping[str, bool]) -> Thinking | None:
    """The prompt may have opened the reasoning, or have closed it already."""
    if thinking and ending["continue_final_message"]:
        begun = chat.text_of(last)
        is_open = begun.lstrip().startswith(thinking.opener) and thinking.closer not in begun
        return dataclasses.replace(thinking, is_open=is_open) if is_open or not begun else None
    if thinking and ending["add_generation_prompt"]:
        is_open, is_over = (prompt.rstrip().endswith(marker) for marker in (thinking.opener, thinking.closer))
        return None if is_over and not thinking.is_message else dataclasses.replace(thinking, is_open=is_open)
    return thinking


def _constraint(form: CallFormat, tools: Tools, schema: Json | None, added: Mapping[str, int]) -> Json:
    if not tools.callable and not form.text[1]:
        return {"json_schema": schema}
    try:
        return {"grammar": call_grammar(form, tools, schema, added)}
    except InputError as error:
        raise ChatError("tools" if tools.callable else "response_format", f"cannot be enforced: {error}") from error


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
