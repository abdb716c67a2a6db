"""OpenAI's `/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Iterator

from optimum_gen.request import Output
from optimum_gen.results import CallPiece, Delta, ToolCall
from optimum_gen.server.bodies import parse
from optimum_gen.server.chat_request import ChatGeneration, ChatRequest, ChatSettings
from optimum_gen.server.choices import ChoiceOutput
from optimum_gen.server.messages import Conversation
from optimum_gen.server.openai_format import OpenAiResponder, logprob_entries
from optimum_gen.server.request_parser import RequestParser
from optimum_gen.server.responder import Json, Route


class ChatBody(ChatSettings, Conversation):
    """The body of `/v1/chat/completions`."""

    def chat_request(self) -> ChatRequest:
        return ChatRequest(self.messages, self, self.tools, self.tool_choice, self.response_format)


class ChatResponder(OpenAiResponder):
    """Writes each choice's `Delta`s as a message, or as the chunks of one."""

    def __init__(self, parser: RequestParser, data: bytes) -> None:
        body = parse(ChatBody, data)
        self._generation = ChatGeneration(parser, body.chat_request())
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(self._generation, body, "chatcmpl-", kind)
        self.constrained_by = self._generation.constrained_by
        self._body = body.trimmed("messages", "tools", "tool_choice", "chat_template_kwargs", *body.FORMAT_KEYS)
        self._begun: set[int] = set()  # the choices whose first chunk has been written

    def _whole(self, outputs: list[ChoiceOutput]) -> Json:
        answer = super()._whole(outputs)
        if self._body.scores_prompt:
            answer["prompt_logprobs"] = self._prompt_logprobs(outputs[0], self._body.prompt_logprobs)
        return answer | self._prompt_ids()

    def _chunks(self, outputs: list[ChoiceOutput]) -> list[Json]:
        is_first = not self._begun
        chunks = super()._chunks(outputs)
        if is_first and chunks:
            chunks[0] |= self._prompt_ids()
        return chunks

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.choices[0].prompt} if self._body.return_token_ids else {}

    def _write_choices(self, choice_output: ChoiceOutput) -> Iterator[Json]:
        index = choice_output.choice
        delta = self._generation.delta(choice_output)
        fields = self._message_fields(delta)
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": logprob_entries(choice_output, self._spelling), "refusal": None}
        if not self._body.stream:
            message = {"role": "assistant", **fields, "refusal": None}
            yield self._choice_json(choice_output, logprobs, delta.finish_reason, message=message)
            return
        if index not in self._begun:
            self._begun.add(index)
            opening = {"role": "assistant", "content": None if self._generation.may_call_tools else ""}
            without_tokens = ChoiceOutput(index, Output(choice_output.output.id))
            yield self._choice_json(without_tokens, None, None, delta=opening)
        has_news = any(fields.values()) or delta.finish_reason
        if has_news or logprobs or self._body.return_token_ids:
            yield self._choice_json(choice_output, logprobs, delta.finish_reason, delta=fields)

    def _message_fields(self, delta: Delta) -> Json:
        fields: Json = {"content": delta.content}
        if delta.reasoning:  # clients read one name or the other
            fields["reasoning"] = delta.reasoning
            fields["reasoning_content"] = delta.reasoning
        if self._body.stream:
            calls = [_piece_json(piece) for piece in delta.call_pieces]
        else:
            calls = [_call_json(call) for call in delta.calls]
        if calls:
            fields["tool_calls"] = calls
        if calls or (self._body.stream and self._generation.may_call_tools):
            fields["content"] = delta.content or None
        return fields


def _call_json(call: ToolCall | CallPiece) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _piece_json(piece: CallPiece) -> Json:
    """Clients join the strings of a call's pieces, so only the first may have its id and name."""
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index, **_call_json(piece)}


ROUTE = Route("POST", "/v1/chat/completions", ChatResponder)
