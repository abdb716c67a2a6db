"""The markers between which a model reasons."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    """A marker may be several tokens."""

    opener: str
    closer: str
    is_open: bool = False  # by the prompt
    history_key: str = "reasoning_content"  # where in an assistant's message the template looks for reasoning
    is_message: bool = False  # it is a message of its own, so the closer also stands before a turn's start


THINKING = (
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]", history_key="content"),
)


def find_thinking(template: str, added_tokens: Collection[str]) -> Thinking | None:
    """The markers that the template mentions, or else those that the tokenizer has."""
    return next((each for known in (template, added_tokens) for each in THINKING if each.closer in known), None)
