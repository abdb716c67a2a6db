"""Single tokens as bytes and text, for log-probabilities. It holds no tokenizer, so any thread may use it."""

import codecs
import re
from collections.abc import Iterable
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SENTENCEPIECE_SPACE = "\u2581"
BYTE_LEVEL_SPACE = "\u0120"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE shows a visible Latin-1 byte as itself, and the others as the characters from 256 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(hidden)}


class Spelling:
    def __init__(self, tokenizer: Any, special_ids: Iterable[int]) -> None:
        self.special_ids = frozenset(special_ids)
        self._pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        self._added = {index: token.content for index, token in getattr(tokenizer, "added_tokens_decoder", {}).items()}
        is_byte_level = tokenizer.convert_tokens_to_string(["a", BYTE_LEVEL_SPACE + "b"]) == "a b"
        self._alphabet = _byte_level_alphabet() if is_byte_level else {}

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = (self._pieces[token] if token < len(self._pieces) else None) or ""  # a model may have spare ids
        if isinstance(piece, bytes):
            return piece
        if all(character in self._alphabet for character in piece):
            return bytes(self._alphabet[character] for character in piece)
        if byte := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace(SENTENCEPIECE_SPACE, " ").encode()

    def name(self, token: int) -> str:
        """The token's text. Part of a character is written `bytes:\\xe2\\x80`, so that such tokens stay distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Offsets:
    """Where each token starts in a choice's text, in characters, as the tokens arrive."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self._position = spelling, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, tokens: list[int], text: str) -> list[int]:
        """A tokenizer may add a first token or a leading space that `text` lacks."""
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            piece = self._decoder.decode(self._spelling.bytes_of(token))
            if not text.startswith(piece, self._position):
                piece = "" if token in self._spelling.special_ids else piece.removeprefix(" ")
            self._position = min(self._position + len(piece), len(text))
        self._position = len(text)
        self._decoder.reset()
        return offsets

    def of_generated(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            if token not in self._spelling.special_ids:
                self._position += len(self._decoder.decode(self._spelling.bytes_of(token)))
        return offsets
