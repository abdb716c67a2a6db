"""What the blocking and the asynchronous interface do alike, before and after the steps."""

from collections import abc
from typing import Any

from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.state import RequestState
from optimum_gen.errors import GenerationError, InputError
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion
from optimum_gen.text.chat import Message
from optimum_gen.text.conversation import Chat
from optimum_gen.text.prompts import Prompt

Params = SamplingParams | abc.Iterable[SamplingParams] | None


def single(
    processor: InputProcessor, prompt: Prompt, params: SamplingParams | None, streams: bool, label: str = "The prompt"
) -> Sequence:
    sequence = processor.sequence(prompt, params, label, streams)
    processor.warn_if_greedy([params])
    if sequence.params.num_return_sequences > 1:
        raise InputError(
            f"A {'stream' if streams else 'reply'} is one sequence. Drop num_return_sequences, or use generate."
        )
    return sequence


def chat_sequence(
    processor: InputProcessor,
    messages: abc.Sequence[Message],
    params: SamplingParams | None,
    streams: bool,
    keywords: dict[str, Any],
) -> tuple[Chat, Sequence]:
    chat = processor.chat(messages, is_constrained=bool(getattr(params, "constraint", None)), **keywords)
    tokens = processor.encode(chat.text, "The chat", add_special_tokens=False)
    return chat, single(processor, tokens, chat.params(params), streams, "The chat")


def raise_failure(requests: abc.Iterable[RequestState]) -> None:
    if failure := next((request.failure for request in requests if request.failure), None):
        if isinstance(failure, GenerationError):
            raise failure
        raise RuntimeError("The request was dropped, because a step that it shared failed.") from failure


def completions(sequences: abc.Sequence[Sequence]) -> list[Completion]:
    try:
        raise_failure(sequences)
    except GenerationError as error:
        for sequence in sequences:
            lacking = [None] * (sequence.params.num_return_sequences if sequence.is_beam else 1)
            error.completions += lacking if sequence.failure else sequence.completions()
        raise
    return [completion for sequence in sequences for completion in sequence.completions()]
