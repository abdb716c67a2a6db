"""Turns texts and chats into checked token ids."""

import functools
import operator
from collections import abc
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.text.chat_tokens import keep_as_text
from optimum_gen.text.conversation import Chat, prepare, read_template
from optimum_gen.text.formats import FORMATS
from optimum_gen.text.markers import ChatText
from optimum_gen.text.template_probe import framing_format

Prompt = str | abc.Sequence[int]

LEADS = ("\n", "0", "=")  # texts that seldom share a token with what follows them


@dataclass
class PromptReader:
    tokenizer: Any
    vocab_size: int
    chat_template: str | None = None  # in place of the tokenizer's
    tool_format: str | None = None

    def encode(self, prompt: Prompt, label: str = "The prompt", add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text, or the given ids, checked."""
        if isinstance(prompt, str):
            tokens = self._tokenize(prompt, label, add_special_tokens) if prompt else []
        else:
            tokens = as_ids(prompt, label)
        if not tokens:
            raise InputError(f"{label} is empty.")
        if min(tokens) < 0 or max(tokens) >= self.vocab_size:
            # As a Decimal, since Python refuses to print a huge integer.
            stray = f"{Decimal(next(token for token in tokens if not 0 <= token < self.vocab_size)):.20g}"
            raise InputError(f"{label} has token id {stray}, outside the vocabulary of 0 to {self.vocab_size - 1}.")
        return tokens

    def encode_chat(self, messages: abc.Sequence[abc.Mapping[str, Any]], label: str = "The chat") -> list[int]:
        return self.encode(self.render_chat(messages, label), label, add_special_tokens=False)

    def render_chat(self, messages: abc.Sequence[abc.Mapping[str, Any]], label: str = "The chat") -> ChatText:
        """One conversation in the model's chat template, ready for the assistant's turn."""
        return self.chat(messages, label=label).text

    def chat(self, messages: abc.Sequence[abc.Mapping[str, Any]], **keywords: Any) -> Chat:
        """The keywords are those of `prepare`."""
        return prepare(self.tokenizer, self.chat_template, self.tool_format, messages, **keywords)

    @property
    def frames_answers(self) -> bool:
        """Whether the model puts markers around each answer, so that a chat's text needs its parser."""
        source = str(self.chat_template or getattr(self.tokenizer, "chat_template", ""))
        form = FORMATS[self.tool_format] if self.tool_format else framing_format(source)
        return form is not None and bool(form.answer_markers)

    def use_template(self, chat_template: str | None, tool_format: str | None) -> None:
        """The tokenizer may be the caller's, so it is left as it is."""
        if tool_format is not None and tool_format not in FORMATS:
            raise InputError(f"tool_format must be one of {', '.join(FORMATS)}; got {tool_format!r:.60}.")
        self.chat_template = None if chat_template is None else read_template(chat_template)
        self.tool_format = tool_format

    def encode_inside(self, text: Prompt, label: str) -> list[int]:
        """The tokens of a text that follows another: without the space that some tokenizers put at a text's start."""
        alone = self.encode(text, label, add_special_tokens=False)
        for lead in LEADS if isinstance(text, str) else ():
            before, joined = self._tokenize(lead, label, False), self._tokenize(f"{lead}{text}", label, False)
            if before and joined[: len(before)] == before and len(joined) > len(before):
                return self.encode(joined[len(before) :], label)
        return alone

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokenizer's own tokens, unchecked. In a rendered chat, only the template's markers are control tokens."""
        tokens = list(self.tokenizer(str(text), add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
        if not isinstance(text, ChatText):
            return tokens
        inside = functools.partial(self.encode_inside, label="The chat")
        return keep_as_text(self.tokenizer, text, tokens, add_special_tokens, inside)

    def _tokenize(self, text: str, label: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise InputError("This model came without a tokenizer, so its prompts must be lists of token ids.")
        require_unicode(text, label)
        tokens = self.tokenize(text, add_special_tokens)
        if add_special_tokens and tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            own = self._tokenize(text, label, add_special_tokens=False)
            if tokens[1 : len(own) + 1] == own:  # the text has a BOS of its own, as a rendered chat does
                return tokens[1:]
        return tokens


def require_unicode(text: str, label: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{label} is not valid Unicode, at character {error.start + 1}.") from error


def as_ids(prompt: Any, label: str) -> list[int]:
    try:
        if not isinstance(prompt, bytes | abc.Mapping | abc.Set):
            return [operator.index(token) for token in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        pass
    problem = f"{label} must be a string or a list of token ids; got {prompt!r:.60}."
    if isinstance(prompt, list) and any(isinstance(each, abc.Mapping) and "role" in each for each in prompt):
        problem += " For a chat, pass generator.processor.encode_chat(messages), and set is_chat=True in the params."
    raise InputError(problem)
