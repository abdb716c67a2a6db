"""What `Generator` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["eos", "end_string", "length"]
ReplyEnd = Literal["stop", "tool_calls", "length"]


@dataclass(frozen=True)
class Completion:
    """One prompt's continuation. Log-probabilities are the model's own, before penalties and temperature."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not read again
    reasoning_tokens: int = field(default=0, compare=False)  # the first of `token_ids`, with both markers


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after its context. The lists have one entry per token of the continuation."""

    logprob: float
    is_greedy: bool
    token_logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str = field(compare=False)  # drawn at random
    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True)
class Reply:
    """The assistant's turn in a chat. `content` is None where it holds calls and no text."""

    content: str | None
    reasoning: str | None
    tool_calls: list[ToolCall]
    finish_reason: ReplyEnd
    completion: Completion  # the text before it was split, and its tokens

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to append to the chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}


@dataclass(frozen=True)
class CallPiece:
    """A part of a tool call that is being written. A call's first piece has its id and name, and no other has."""

    index: int  # of the call in its reply
    id: str | None = field(default=None, compare=False)
    name: str | None = None
    arguments: str = ""  # those of a call's pieces join to its arguments


@dataclass
class Delta:
    """What a piece of text adds to a reply. A call comes in `call_pieces` as it is written, then whole in `calls`."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    finish_reason: ReplyEnd | None = None
    call_pieces: list[CallPiece] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls or self.call_pieces or self.finish_reason)
