"""Turns tokens into text as they arrive."""

from collections.abc import Sequence
from typing import Any

UNFINISHED = "\ufffd"  # what a tokenizer shows for the first bytes of a character
CONTEXT_TOKENS = 4
LONGEST_CHARACTER = 4  # in byte tokens


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, which decide such things as a leading space."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer, self._shown = tokenizer, 0
        self._window: list[int] = []
        self._restart(list(prompt[-CONTEXT_TOKENS - LONGEST_CHARACTER :]))

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens add. An unfinished character waits for the rest of its bytes."""
        self._window = [*self._window, *tokens]  # a new list, since beams share the old one
        text = self._decode(self._window)
        piece = text.rstrip(UNFINISHED)[self._shown :]
        self._shown += len(piece)
        if piece and not text.endswith(UNFINISHED):
            self._restart(self._window[-CONTEXT_TOKENS - LONGEST_CHARACTER :])
        return piece

    def flush(self) -> str:
        """Whatever still waits, once no more tokens will come."""
        return self._decode(self._window)[self._shown :]

    def _restart(self, window: list[int]) -> None:
        text = self._decode(window)
        # Begin on a whole character: some tokenizers blank a whole run of bytes that starts in the middle of one.
        while text.startswith(UNFINISHED) and len(window) > CONTEXT_TOKENS:
            window = window[1:]
            text = self._decode(window)
        self._window, self._shown = window, len(text.rstrip(UNFINISHED))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
