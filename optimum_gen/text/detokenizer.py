"""Turns tokens into text as they arrive."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from optimum_gen.params import SamplingParams

SENTENCEPIECE_SPACE = "\u2581"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
UNFINISHED = "\ufffd"  # what stands for the first bytes of a character, and for bytes that make none
CONTEXT_TOKENS = 8  # more than a character has bytes


def decode(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
    """The tokenizer's text, except that a broken character costs only itself.

    With byte fallback, a tokenizer blanks every byte of a run that has one bad byte. So such runs are read here.
    """
    own = functools.partial(
        tokenizer.decode, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )
    if UNFINISHED not in (text := own(tokens)):
        return text
    values = [BYTE_TOKEN.fullmatch(str(piece)) for piece in tokenizer.convert_ids_to_tokens(list(tokens))]
    pieces, start = [], 0
    for are_bytes, run in itertools.groupby(values, key=bool):
        stop = start + len(list(run))
        if are_bytes:
            data = bytes(int(value[1], 16) for value in values[start:stop] if value)
            is_dummy_space = start == 0 and not own(tokens[:1])
            pieces.append(data[is_dummy_space:].decode(errors="replace"))
        else:
            before = max(start - 1, 0)  # behind a token, the run keeps its leading space
            pieces.append(own(tokens[before:stop])[len(own(tokens[before:start])) :])
        start = stop
    return "".join(pieces)


def text_before(prompt: Sequence[int], params: SamplingParams) -> Sequence[int]:
    """The tokens whose text the output continues.

    A chat's reply is a text of its own, so it has no SentencePiece space at its start, unless `keep_tokens` lists that.
    """
    return () if params.is_chat and SENTENCEPIECE_SPACE not in params.keep_tokens else prompt


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, which decide such things as a leading space.

    The pieces join to the same text however the tokens are handed in.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], has_text: Callable[[int], bool], skips: bool = True):
        """Unless it `skips` them, special tokens are spelled out if `has_text` says so."""
        self._tokenizer, self._has_text, self._skips = tokenizer, has_text, skips
        self._window: list[int] = []
        self._shown, self._waiting = 0, ""
        self._restart(list(itertools.islice(filter(has_text, reversed(prompt)), CONTEXT_TOKENS))[::-1])
        self._prompts_own = self._waiting  # it is new text only if the next bytes make a character of it

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens add. An unfinished character waits for the rest of its bytes."""
        self._window = [*self._window, *filter(self._has_text, tokens)]  # a new list, since beams share the old one
        shown = self._shown
        piece = self._read()[shown:]
        if len(self._window) > 2 * CONTEXT_TOKENS:
            self._restart(self._window[-CONTEXT_TOKENS:])
        return self._new_text(piece)

    def flush(self) -> str:
        """Whatever still waits, once no more tokens will come."""
        return self._new_text(self._waiting)

    def _new_text(self, piece: str) -> str:
        if piece:
            piece, self._prompts_own = piece.removeprefix(self._prompts_own), ""
        return piece

    def _restart(self, window: list[int]) -> None:
        self._window = window
        self._read()

    def _read(self) -> str:
        text = decode(self._tokenizer, self._window, skip_special_tokens=self._skips)
        settled = text.removesuffix(UNFINISHED)
        self._shown, self._waiting = len(settled), text[len(settled) :]
        return settled
