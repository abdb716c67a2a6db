"""The messages of a chat, and the request for its next answer."""

import bisect
from dataclasses import dataclass

from optimum_gen.errors import InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.request import Request
from optimum_gen.text.chat import Message
from optimum_gen.text.conversation import Chat

ANSWER_ROOM = 2048  # tokens that are kept free for an answer, or a quarter of the context if that is less


@dataclass(frozen=True)
class Turn:
    """A user's message, ready to be answered. The model no longer sees the first `skipped` exchanges."""

    message: str
    chat: Chat
    request: Request
    skipped: int


class History:
    """A system prompt and the exchanges so far. Once the context is full, the oldest are left out of the prompt."""

    def __init__(
        self, processor: InputProcessor, params: SamplingParams, system_prompt: str | None, reasoning_effort: str | None
    ) -> None:
        self.system_prompt = system_prompt
        self.exchanges: list[tuple[Message, Message]] = []  # the user's message, and the answer
        self.skipped = 0
        self._processor, self._params = processor, params
        self._keywords = {"reasoning_effort": reasoning_effort}
        self._answers = 0

    def messages(self, skipped: int = 0) -> list[Message]:
        system: list[Message] = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return system + [message for exchange in self.exchanges[skipped:] for message in exchange]

    def check(self, message: str) -> None:
        """Raise what `next_turn` would."""
        self.next_turn(message)

    def next_turn(self, message: str) -> Turn:
        """It changes nothing, so a message that is refused leaves the chat as it was."""
        skipped = self._exchanges_to_skip(message)
        # Each answer has a seed of its own, or a second try at one would repeat it.
        params = self._params.updated(seed=(self._params.seed or 0) + self._answers)
        if (length := self._length(message, skipped)) >= self._processor.max_length:
            raise InputError(
                f"This message makes a prompt of {length:,} tokens, and the context holds "
                f"{self._processor.max_length:,}. Shorten it."
            )
        chat, request = self._processor.single_chat(self._with(message, skipped), params, True, self._keywords)
        return Turn(message, chat, request, skipped)

    def add(self, turn: Turn, content: str, reasoning: str) -> None:
        answer = {"role": "assistant", "content": content} | ({"reasoning": reasoning} if reasoning else {})
        self.exchanges.append(({"role": "user", "content": turn.message}, answer))
        self.skipped = turn.skipped
        self._answers += 1

    def take_back(self) -> str:
        """Remove the last exchange, and return the user's message."""
        if not self.exchanges:
            raise InputError("The chat is empty.")
        question, _ = self.exchanges.pop()
        self.skipped = min(self.skipped, len(self.exchanges))
        return str(question["content"])

    def clear(self) -> None:
        self.exchanges, self.skipped = [], 0

    def _exchanges_to_skip(self, message: str) -> int:
        context = self._processor.max_length
        limit = context - (self._params.max_new_tokens or min(ANSWER_ROOM, context // 4))
        if self._length(message, self.skipped) <= limit:
            return self.skipped
        # The model must read a prompt with a new start all over again, so make room for several turns at once.
        counts = range(len(self.exchanges))
        roomy = bisect.bisect_left(counts, True, self.skipped, key=lambda n: self._length(message, n) <= limit // 2)
        if roomy == len(counts) > self.skipped and self._length(message, roomy - 1) <= limit:
            return roomy - 1  # the message probably refers to the last answer
        return roomy

    def _length(self, message: str, skipped: int) -> int:
        chat = self._processor.chat(self._with(message, skipped), **self._keywords)
        return len(self._processor.encode(chat.text, "The chat", add_special_tokens=False))

    def _with(self, message: str, skipped: int) -> list[Message]:
        return [*self.messages(skipped), {"role": "user", "content": message}]
