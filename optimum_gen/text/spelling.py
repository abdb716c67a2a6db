"""Single tokens as bytes and text, for log-probabilities. It holds no tokenizer, so any thread may use it."""

import codecs
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from optimum_gen.text.detokenizer import BYTE_TOKEN, SENTENCEPIECE_SPACE, UNFINISHED

BYTE_LEVEL_SPACE = "\u0120"
LONGEST_CHARACTER = 4  # in bytes
CONTINUATION_BYTES = range(0x80, 0xC0)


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
        self.has_dummy_space = tokenizer.convert_tokens_to_string([SENTENCEPIECE_SPACE + "a"]) == "a"

    def bytes_of(self, token: int) -> bytes:
        if token in self.special_ids:
            return self._added.get(token, "").encode()
        piece = self._pieces[token] if token < len(self._pieces) else self._added.get(token)
        if piece is None:  # a model may have spare ids
            return b""
        if isinstance(piece, bytes):
            return piece
        if all(character in self._alphabet for character in piece):
            return bytes(self._alphabet[character] for character in piece)
        if byte := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return (piece if self._alphabet else piece.replace(SENTENCEPIECE_SPACE, " ")).encode()

    def name(self, token: int) -> str:
        """The token's text. Part of a character is written `bytes:\\xe2\\x80`, so that such tokens stay distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Offsets:
    """Where each token starts in a choice's text, in characters, as the tokens arrive."""

    def __init__(self, spelling: Spelling, prompt: Sequence[int] = ()) -> None:
        self._spelling, self._position = spelling, 0
        self._decoder = _utf8_decoder()
        spelled = (spelling.bytes_of(token) for token in reversed(prompt) if token not in spelling.special_ids)
        tail = b"".join(list(itertools.islice(filter(None, spelled), LONGEST_CHARACTER))[::-1])
        self._decoder.decode(tail)
        # What the new tokens may begin with, though the text lacks it.
        starts_text = bool(prompt) and not tail and spelling.has_dummy_space
        self._unshown = UNFINISHED if self._decoder.getstate()[0] else " " * starts_text

    def of_prompt(self, tokens: list[int], text: str) -> list[int]:
        """A tokenizer may add a first token or a leading space that `text` lacks."""
        offsets, decoder = [], _utf8_decoder()
        for token in tokens:
            offsets.append(self._position)
            piece = decoder.decode(self._spelling.bytes_of(token))
            if not text.startswith(piece, self._position):
                piece = "" if token in self._spelling.special_ids else piece.removeprefix(" ")
            self._position = min(self._position + len(piece), len(text))
        self._position = len(text)
        return offsets

    def of_generated(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            data = b"" if token in self._spelling.special_ids else self._spelling.bytes_of(token)
            if data and data[0] not in CONTINUATION_BYTES:  # a character that is still open stays broken
                self._advance(self._decoder.decode(b"", final=True))
            offsets.append(self._position)
            self._advance(self._decoder.decode(data))
        return offsets

    def _advance(self, piece: str) -> None:
        if piece:
            self._position += len(piece.removeprefix(self._unshown))
            self._unshown = ""


def _utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")
