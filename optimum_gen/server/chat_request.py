"""What lies under every chat protocol: it parses its body into a `ChatRequest`, and writes from `Delta`s."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from optimum_gen.inputs.images import TextWithImages
from optimum_gen.params import MAX_TOP_LOGPROBS
from optimum_gen.results import Delta
from optimum_gen.server.choices import Choice, ChoiceOutput
from optimum_gen.server.errors import ApiError, KeyNames, blaming
from optimum_gen.server.generation import Generation, shared_params, truncation
from optimum_gen.server.messages import Message, TemplateOptions, prepare_chat
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.sampling_body import SamplingBody
from optimum_gen.server.settings import MAX_LOGPROBS
from optimum_gen.text.conversation import Chat, reply_end


class ChatSettings(SamplingBody, TemplateOptions):
    """How a chat is rendered, and how its reply is sampled."""

    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = False
    include_reasoning: bool = True
    thinking_token_budget: int | None = Field(default=None, ge=0)

    @property
    def asked_tokens(self) -> int | None:
        return self.max_new_tokens or self.max_completion_tokens or self.max_tokens


@dataclass(frozen=True)
class ChatRequest:
    """A request for the assistant's next turn, whichever protocol brought it."""

    messages: list[Message]
    settings: ChatSettings
    tools: Any = None  # this and the next two have the shapes that `text/tools.py` checks
    tool_choice: Any = None
    output_format: Any = None
    key_names: KeyNames = field(default_factory=KeyNames)  # for errors


class ChatGeneration(Generation):
    """A `ChatRequest` that has been checked, rendered and tokenized. It turns its choices' outputs into `Delta`s.

    Besides the tools, it keeps nothing large of the request, which may wait long in the queue.
    """

    def __init__(self, parser: RequestParser, request: ChatRequest) -> None:
        settings, names = request.settings, request.key_names
        super().__init__(parser, settings)
        _require_supported(settings, names)
        parser.require_few(settings.n, names["n"])
        asked_by, constraint = settings.constraint(request.output_format, names)
        chat = prepare_chat(
            parser,
            request.messages,
            settings,
            names,
            tools=request.tools,
            tool_choice=request.tool_choice,
            response_format=request.output_format,
            is_constrained=bool(constraint),
        )
        self.constrained_by = names["tools"] if "grammar" in chat.constraint else asked_by
        if asked_by == names["response_format"]:
            constraint = {}  # the chat has it, joined with the tools' grammar if there is one
        self.plan(settings, [self._choice(parser, request, chat, constraint)])
        # The prompt is scored only once.
        self.choices[1:] = [dataclasses.replace(choice, prompt_alternatives=None) for choice in self.choices[1:]]

        self.may_call_tools = bool(chat.tools.callable)
        self._includes_reasoning = settings.include_reasoning
        self._reply_parsers = [chat.parser() for _ in self.choices]

    def delta(self, choice_output: ChoiceOutput) -> Delta:
        """What an output adds to its choice's reply. Call it once for each output, since it also counts the usage."""
        self.count(choice_output)
        output = choice_output.output
        reply_parser = self._reply_parsers[choice_output.choice]
        is_last = output.finish_reason is not None
        delta = reply_parser.feed(output.text, last=is_last, is_cut=is_last and output.finish_reason != "eos")
        if output.finish_reason is not None:
            delta.finish_reason = reply_end(output.finish_reason, reply_parser)
        if not self._includes_reasoning:
            delta.reasoning = ""
        return delta

    def _choice(self, parser: RequestParser, request: ChatRequest, chat: Chat, constraint: dict[str, Any]) -> Choice:
        settings, names = request.settings, request.key_names
        prompt_key = names["messages"]
        cut = truncation(parser, settings, settings.asked_tokens)
        if isinstance(chat.text, TextWithImages) and (cut is not None or settings.scores_prompt):
            key = "prompt_logprobs" if cut is None else "truncate_prompt_tokens"
            raise ApiError(f"{key} is not supported in a chat with images.", key, code="unsupported_parameter")
        prompt = parser.encode(chat.text, prompt_key, prompt_key, settings.add_special_tokens, cut)
        budget = parser.budget(prompt, prompt_key, settings.asked_tokens, _default_budget(settings))
        shared = shared_params(parser, settings, constraint, self.constrained_by)
        shared = shared.updated(thinking_token_budget=settings.thinking_token_budget)
        top_logprobs = settings.top_logprobs if settings.logprobs else None
        with blaming(self.constrained_by, names):
            params = chat.params(settings.params(parser.processor.defaults, budget, top_logprobs, shared))
            params = parser.processor.with_closing_tokens(params)  # here, on a thread that owns a tokenizer
        prompt_alternatives = settings.prompt_logprobs if settings.scores_prompt else None
        return Choice(prompt, params, settings.stream, prompt_alternatives, adapter=self.adapter)


def _require_supported(settings: ChatSettings, names: KeyNames) -> None:
    settings.require_supported()
    if settings.top_logprobs and not settings.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if len({settings.max_tokens, settings.max_completion_tokens} - {None}) > 1:
        key = names["max_tokens"]
        raise ApiError(f"{key} and max_completion_tokens differ. Give one of them.", key)


def _default_budget(settings: ChatSettings) -> int | None:
    """A long context holds more tokens than an answer may have log-probabilities. Half are left for the prompt's."""
    if not settings.logprobs:
        return None
    return max(MAX_LOGPROBS // (2 * settings.n * (1 + settings.top_logprobs)), 1)
