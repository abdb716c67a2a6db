"""Lets a model spell the characters of a JSON string as escapes, while the grammar checks what they stand for.

llguidance compares patterns, enums and property names with the text as it is spelled. Left alone, it would take
`"\\u0061"` for another key than `"a"`, and under a pattern it would turn `\\u00f6` into a control character. So the
matcher is never shown a `\\u` or `\\/` escape of the model's. It gets the character in its usual spelling instead.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator

from llguidance import LLMatcher, LLTokenizer

from optimum_gen.sampling.masks import has_bit, mask_bytes, set_bits

BACKSLASH = b"\\"
LEAD_BYTES = range(0xC2, 0xF5)  # each starts a character beyond ASCII in UTF-8
# An escape is one character, so a surrogate pair is one escape.
ESCAPE = re.compile(
    rb'\\(?:["\\/bfnrt]|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4})'
)
UNFINISHED = re.compile(rb"\\(?:u(?:[0-9a-fA-F]{0,3}|[dD][89abAB][0-9a-fA-F]{2}(?:\\(?:u[0-9a-fA-F]{0,3})?)?))?")
NEEDS_DECODING = re.compile(rb"\\(?:[u/]|\Z)")
NAMES_A_CHARACTER = re.compile(rb"\\u[0-9a-fA-F]{3}")
HEX_DIGITS = re.compile(rb"[0-9a-fA-F]+")
AFTER_BACKSLASH = re.compile(rb"/|u(?:[0-9a-fA-F]{4}|[0-9a-fA-F]*\Z)")
# Code points whose UTF-8 has one length. The gap is the surrogates.
UTF8_RANGES = ((0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, 0x10FFFF))


class TokenBytes:
    """The bytes of every token, and lists of the few tokens that can take part in an escape."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.of = [
            b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
            for token in range(tokenizer.vocab_size)
        ]
        self._single = {data[0]: token for token, data in enumerate(self.of) if len(data) == 1}
        self.string_signs = [self._single[byte] for byte in (*BACKSLASH, *LEAD_BYTES) if byte in self._single]
        self.with_backslash = [token for token, data in enumerate(self.of) if BACKSLASH in data]
        self.naming = [token for token in self.with_backslash if NAMES_A_CHARACTER.search(self.of[token])]
        self.opening = [
            token
            for token in self.with_backslash
            if self.of[token] in (BACKSLASH, b"\\/") or self.of[token].startswith(b"\\u")
        ]
        self.by_digits = functools.cache(self._by_digits)

    def spell(self, data: bytes) -> list[int] | None:
        """A token for each byte, or None if the vocabulary lacks one."""
        try:
            return [self._single[byte] for byte in data]
        except KeyError:
            return None

    @functools.cached_property
    def after_backslash(self) -> list[int]:
        return [token for token, data in enumerate(self.of) if AFTER_BACKSLASH.match(data)]

    def _by_digits(self, missing: int) -> dict[bytes, list[int]]:
        """The tokens that can go on with an escape that lacks so many hex digits, by the digits that they add."""
        groups = defaultdict(list)
        for token, data in enumerate(self.of):
            if HEX_DIGITS.fullmatch(data[:missing]):
                groups[data[:missing]].append(token)
        return groups


class EscapeDecoder:
    """A matcher, and the unfinished escape that is held back from it.

    It serves the grammars that are made of JSON and free text: schemas, tool calls, and the reasoning before them.
    """

    def __init__(self, matcher: LLMatcher, tokens: TokenBytes) -> None:
        self._matcher, self._tokens = matcher, tokens
        self.pending = b""
        self._has_quote = False  # before the first one, a letter beyond ASCII is part of reasoning_start

    def copy(self, matcher: LLMatcher) -> "EscapeDecoder":
        twin = EscapeDecoder(matcher, self._tokens)
        twin.pending, twin._has_quote = self.pending, self._has_quote
        return twin

    def consume(self, token: int) -> bool:
        """Returns whether the grammar accepts the token."""
        data = self._tokens.of[token]
        if self.pending or NEEDS_DECODING.search(data):
            return self._consume_bytes(data)
        self._has_quote = self._has_quote or b'"' in data
        return self._matcher.consume_tokens([token])

    def bitmask(self) -> bytearray:
        mask = self._mask_within_escape() if self.pending else self._mask_between_characters()
        misread = [token for token in self._tokens.naming if has_bit(mask, token) and not self._allows(token)]
        set_bits(mask, misread, allowed=False)
        return mask

    def _mask_between_characters(self) -> bytearray:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._has_quote and any(has_bit(mask, token) for token in self._tokens.string_signs):
            refused = [token for token in self._tokens.opening if not has_bit(mask, token)]
            if refused and not self._is_in_free_text():
                set_bits(mask, filter(self._allows, refused), allowed=True)
        return mask

    def _mask_within_escape(self) -> bytearray:
        as_spelled = self._mask_as_spelled()
        if self.pending == BACKSLASH:  # llguidance is right about the short escapes, such as that of a line break
            mask, doubtful = as_spelled, self._tokens.after_backslash
        elif self.pending.endswith(BACKSLASH):  # in the middle of a surrogate pair
            mask, doubtful = bytearray(len(as_spelled)), self._tokens.after_backslash
        elif len(self.pending) == len(b"\\ud83d"):
            mask, doubtful = bytearray(len(as_spelled)), self._tokens.opening
        else:
            mask = bytearray(len(as_spelled))
            set_bits(mask, self._allowed_digits(as_spelled), allowed=True)
            return mask
        set_bits(mask, doubtful, allowed=False)
        set_bits(mask, filter(self._allows, doubtful), allowed=True)
        return mask

    def _mask_as_spelled(self) -> bytearray:
        """What llguidance itself would allow after the unfinished escape."""
        if not self._accepts(self.pending):
            return bytearray(mask_bytes(len(self._tokens.of)))
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(self._tokens.spell(self.pending) or [])
        return bytearray(matcher.compute_bitmask())

    def _allowed_digits(self, as_spelled: bytearray) -> Iterator[int]:
        missing = 4 - len(self.pending.rpartition(b"u")[2])
        for digits, tokens in self._tokens.by_digits(missing).items():
            escape = self.pending + digits
            if not self._can_continue(escape):
                continue
            character = _usual_spelling(escape) if ESCAPE.fullmatch(escape) else None
            for token in tokens:
                rest = self._tokens.of[token][len(digits) :]
                if not rest:
                    yield token
                elif character and rest.isalpha():
                    # Thousands of words start with a hex digit. In a free string, llguidance has judged them already.
                    if has_bit(as_spelled, token) or self._accepts(character + rest):
                        yield token
                elif (character or rest.startswith(BACKSLASH)) and self._allows(token):
                    yield token

    def _allows(self, token: int) -> bool:
        """Whether `consume` would succeed. A copy of the matcher is made only for a token with several parts."""
        data = self.pending + self._tokens.of[token]
        if self.pending or (data.startswith(BACKSLASH) and self._is_in_string()):
            escape = ESCAPE.match(data)
            if escape is None:
                return self._can_continue(data)
            if BACKSLASH not in data[escape.end() :]:
                return self._accepts(_usual_spelling(escape[0]) + data[escape.end() :])
        return self.copy(self._matcher.deep_copy()).consume(token)

    def _consume_bytes(self, data: bytes) -> bool:
        data, self.pending = self.pending + data, b""
        while data:
            if not data.startswith(BACKSLASH):
                plain = data.partition(BACKSLASH)[0]
                length = len(plain)
            elif not self._is_in_string():
                plain, length = BACKSLASH, 1
            elif escape := ESCAPE.match(data):
                plain, length = _usual_spelling(escape[0]), escape.end()
            else:
                self.pending = data
                return self._can_continue(data)
            tokens = self._tokens.spell(plain)
            if tokens is None or not self._matcher.consume_tokens(tokens):
                return False
            self._has_quote = self._has_quote or b'"' in plain
            data = data[length:]
        return True

    def _is_in_free_text(self) -> bool:
        """A JSON string never holds a raw line break."""
        return self._accepts(b"\n")

    def _is_in_string(self) -> bool:
        """Only a string can take a backslash or a letter beyond ASCII. One that takes neither gets no escapes."""
        if not self._has_quote or self._is_in_free_text():
            return False
        return any(self._matcher.validate_tokens([token]) for token in self._tokens.string_signs)

    def _accepts(self, data: bytes) -> bool:
        tokens = self._tokens.spell(data)
        return tokens is not None and self._matcher.validate_tokens(tokens) == len(tokens)

    def _can_continue(self, escape: bytes) -> bool:
        """Whether the escape, whole or begun, can stand for a character that the grammar accepts."""
        if ESCAPE.fullmatch(escape):
            return self._accepts(_usual_spelling(escape))
        if not UNFINISHED.fullmatch(escape):
            return False
        return any(self._accepts_any(first, last) for first, last in _code_points(escape))

    def _accepts_any(self, first: int, last: int) -> bool:
        if any(self._accepts(_character(point)) for point in range(first, min(last, 0x7F) + 1)):
            return True
        ranges = ((max(first, low), min(last, high)) for low, high in UTF8_RANGES)
        return any(self._accepts_between(chr(low).encode(), chr(high).encode()) for low, high in ranges if low <= high)

    def _accepts_between(self, low: bytes, high: bytes, start: bytes = b"") -> bool:
        """Searches the UTF-8 from `low` to `high` a byte at a time: a refused byte rules out many characters."""
        at = len(start)
        if at == len(low):
            return True
        first = low[at] if low.startswith(start) else 0x80
        last = high[at] if high.startswith(start) else 0xBF
        longer = (start + bytes([byte]) for byte in range(first, last + 1))
        return any(self._accepts(each) and self._accepts_between(low, high, each) for each in longer)


def _usual_spelling(escape: bytes) -> bytes:
    return _character(ord(json.loads(b'"' + escape + b'"')))


@functools.lru_cache(maxsize=4096)
def _character(point: int) -> bytes:
    """As llguidance expects it: only a quote, a backslash and the control characters are escaped."""
    return json.dumps(chr(point), ensure_ascii=point <= 0x7F)[1:-1].encode()


def _code_points(unfinished: bytes) -> Iterator[tuple[int, int]]:
    """The ranges of characters that an unfinished escape may yet stand for."""
    first_digits, second_digits = unfinished[2:6], unfinished[8:]
    first, last = _hex_range(first_digits)
    yield first, last
    high_first, high_last = max(first, 0xD800), min(last, 0xDBFF)
    low_first, low_last = _hex_range(second_digits)
    low_first, low_last = max(low_first, 0xDC00), min(low_last, 0xDFFF)
    if high_first <= high_last and low_first <= low_last:
        yield _paired(high_first, low_first), _paired(high_last, low_last)


def _hex_range(digits: bytes) -> tuple[int, int]:
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)


def _paired(high: int, low: int) -> int:
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00)
