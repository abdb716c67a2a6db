"""`/v1/chat/completions`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from optimum_gen.request import Output
from optimum_gen.results import ToolCall
from optimum_gen.server.bodies import parse
from optimum_gen.server.chat_bodies import ChatBody
from optimum_gen.server.choices import Choice, ChoiceOutput, finite
from optimum_gen.server.errors import blaming
from optimum_gen.server.intake import Intake
from optimum_gen.server.openai import SPENT, Json, OpenAiExchange, generated


class ChatCompletion(OpenAiExchange):
    def __init__(self, intake: Intake, data: bytes) -> None:
        body = parse(ChatBody, data)
        self._body = body.trimmed(*SPENT)
        super().__init__(intake, body, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
        intake.require_few(body.n, "n")
        asked_by, constraint = body.constraint()
        chat = body.chat(intake, response_format=body.response_format, is_constrained=bool(constraint))
        self.constrained_by = "tools" if "grammar" in chat.constraint else asked_by
        key = next((key for key in ("max_new_tokens", "max_completion_tokens") if getattr(body, key)), "max_tokens")
        keep = self._kept_tokens(intake, getattr(body, key))
        prompt = intake.encode(chat.text, "messages", "messages", body.add_special_tokens, keep)
        budget = intake.budget(prompt, "messages", getattr(body, key), key)
        settings = self._settings(intake, {} if asked_by == "response_format" else constraint)
        with blaming(self.constrained_by):
            top_logprobs = body.top_logprobs if body.logprobs else None
            params = chat.params(body.params(intake.processor.defaults, budget, top_logprobs, settings))
        alternatives = body.prompt_logprobs if self._scores_prompt else None
        self._plan([Choice(prompt, params, body.stream, alternatives, adapter=self._adapter)])
        self.choices[1:] = [dataclasses.replace(task, prompt_alternatives=None) for task in self.choices[1:]]
        names = dataclasses.replace(chat.tools, offered=[], callable={name: {} for name in chat.tools.callable})
        self._parsers = [dataclasses.replace(chat, tools=names).parser() for _ in self.choices]  # they keep no schema
        self._may_call = bool(names.callable)
        self._begun: set[int] = set()

    def whole(self, results: list[ChoiceOutput]) -> Json:
        scores = {"prompt_logprobs": self._prompt_logprobs(results[0])} if self._scores_prompt else {}
        return super().whole(results) | scores | self._prompt_ids()

    def chunks(self, updates: list[ChoiceOutput]) -> list[Json]:
        is_first, chunks = not self._begun, super().chunks(updates)
        if is_first and chunks:
            chunks[0] |= self._prompt_ids()
        return chunks

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.choices[0].prompt} if self._body.return_token_ids else {}

    def _choices(self, update: ChoiceOutput) -> Iterator[Json]:
        logprobs, parser = self._logprobs(update) if self._body.logprobs else None, self._parsers[update.choice]
        known, new = len(parser.calls), parser.feed(update.output.text, last=update.output.finish_reason is not None)
        said: Json = {"content": new.content}
        if new.reasoning and self._body.include_reasoning:
            said |= {"reasoning": new.reasoning, "reasoning_content": new.reasoning}  # clients read one or the other
        if new.calls:
            places = [{"index": index} if self._body.stream else {} for index in range(known, len(parser.calls))]
            said["tool_calls"] = [place | _call(call) for place, call in zip(places, new.calls, strict=True)]
        if parser.calls or (self._may_call and self._body.stream):
            said["content"] = new.content or None
        reason = (
            {"finish_reason": "tool_calls"}
            if parser.calls and update.output.finish_reason not in (None, "length")
            else {}
        )
        if not self._body.stream:
            yield self._choice(update, logprobs, message={"role": "assistant", **said, "refusal": None}) | reason
            return
        if update.choice not in self._begun:
            self._begun.add(update.choice)
            opening = {"role": "assistant", "content": None if self._may_call else ""}
            yield self._choice(update._replace(output=Output(update.output.id)), None, delta=opening)
        if any(said.values()) or logprobs or update.output.finish_reason or self._body.return_token_ids:
            yield self._choice(update, logprobs, delta=said) | reason

    def _logprobs(self, update: ChoiceOutput) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in alternatives.items()]}
            for token, logprob, alternatives in generated(update)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._spelling
        return {"token": spelling.name(token), "logprob": finite(logprob), "bytes": list(spelling.bytes_of(token))}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
