"""A transformers tokenizer as llguidance needs it: the bytes that each token stands for."""

import re
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from optimum_gen.errors import InputError

SPECIAL_MARK = b"\xff"  # llguidance takes a token that begins with it for a special one
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
SAMPLE = 'Say {"tide": [1.5, "caf\u00e9"]}'


def index_tokenizer(tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> LLTokenizer:
    size = max(vocab_size, 1 + max(tokenizer.get_vocab().values()))
    if hasattr(tokenizer, "backend_tokenizer"):
        from llguidance.hf import from_tokenizer

        return from_tokenizer(tokenizer, size, eos_ids)
    return LLTokenizer(TokenizerWrapper(_SlowVocabulary(tokenizer, size, eos_ids)), size, eos_ids)


class _SlowVocabulary:
    """A tokenizer that is written in Python, over byte-level BPE, tiktoken or SentencePiece."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int, eos_ids: list[int]) -> None:
        self.eos_token_id = eos_ids[0]
        added = tokenizer.added_tokens_decoder
        special = {*eos_ids, *tokenizer.all_special_ids, *(token for token, each in added.items() if each.special)}
        self.tokens = [SPECIAL_MARK + f"<[{token}]>".encode() for token in range(size)]  # where there is no piece
        for piece, token in tokenizer.get_vocab().items():
            if token in special:
                self.tokens[token] = SPECIAL_MARK + (piece if isinstance(piece, bytes) else piece.encode())
            elif token in added:
                self.tokens[token] = added[token].content.encode()
            else:
                self.tokens[token] = _piece_bytes(tokenizer, piece)
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

        sample = tokenizer.encode(SAMPLE, add_special_tokens=False)
        if b"".join(self.tokens[token] for token in sample).lstrip(b" ") != SAMPLE.encode():
            raise InputError("its pieces do not spell the text that they stand for")

    def __call__(self, text: bytes) -> list[int]:
        """Some spelling of `text`, the longest token first. The tokenizer's own may add a space in front."""
        tokens: list[int] = []
        while text:
            lengths = range(min(self._longest, len(text)), 0, -1)
            length = next((length for length in lengths if text[:length] in self._ids), None)
            if length is None:
                break
            tokens.append(self._ids[text[:length]])
            text = text[length:]
        return tokens


def _piece_bytes(tokenizer: Any, piece: str | bytes) -> bytes:
    if isinstance(piece, bytes):
        return piece
    if byte_of := getattr(tokenizer, "byte_decoder", None):
        if unknown := set(piece) - byte_of.keys():
            raise InputError(f"{min(unknown)!r} in its piece {piece!r} stands for no byte")
        return bytes(byte_of[character] for character in piece)
    if match := BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace("\u2581", " ").encode()
