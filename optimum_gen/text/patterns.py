"""Rewrites a schema's `pattern` so that llguidance lets no quote or backslash in that the pattern excludes.

When llguidance turns a character class into JSON, it has a shortcut for a class that holds all control characters,
such as `[^"]`. The shortcut also allows the escapes of a quote and a backslash. Taking NUL out of the class avoids it.

Validators also differ on the shorthands: `\\W` matches "ö" in JavaScript, but not in Python. A value must satisfy both.
"""

import functools
import re
from collections.abc import Iterator

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from optimum_gen.errors import InputError

MAX_CLASS_TEXT = 5_000  # characters in the distinct classes that must be tried, each of which takes a moment
ESCAPE = r"\\(?:[pPxuU]\{[^}]{0,99}\}|[pP].|x..|u....|U........|.)"
PIECE = re.compile(rf"{ESCAPE}|\[\^?\]?|.", re.DOTALL)
# What a class must mention to hold NUL but not both a quote and a backslash.
MAY_HOLD_NUL = re.compile(r"\^|\x00|\\[xuU]\{?00|\{0\}|\\[pPDSW]|\[:")
# The widest reading of each shorthand, which makes the narrowest one of its negation.
WIDEST = {r"\d": r"\p{Nd}", r"\w": r"\p{L}\p{N}\p{M}\p{Pc}", r"\s": r"\s\x1c-\x1f\x{feff}"}
SHORTHANDS = {name: f"[{wide}]" for name, wide in WIDEST.items()}
SHORTHANDS |= {name.upper(): f"[^{wide}]" for name, wide in WIDEST.items()}
NEGATES = re.compile(r"\[\^|\\[DSW]")


class PatternRewriter:
    """For the patterns of one request, which share the limit."""

    def __init__(self) -> None:
        self._rewritten = {"^": "^"}
        self._room = MAX_CLASS_TEXT

    def for_value(self, pattern: str) -> str:
        return "".join(_in_every_dialect(self._exact_atom(atom), atom) for atom in _atoms(pattern))

    def for_key(self, pattern: str) -> str:
        """It is narrowed no more than it must be, since a key that it misses counts as an additional one."""
        return "".join(map(self._exact_atom, _atoms(pattern)))

    def _exact_atom(self, atom: str) -> str:
        if not MAY_HOLD_NUL.search(atom):
            return atom
        if atom not in self._rewritten:
            self._room -= len(atom)
            if self._room < 0:
                raise InputError(f"its patterns have over {MAX_CLASS_TEXT:,} characters of distinct negated classes.")
            self._rewritten[atom] = rf"[{atom}&&[^\x00]]" if _is_misread(atom) else atom
        return self._rewritten[atom]


def _atoms(pattern: str) -> Iterator[str]:
    """The pattern's characters, with each escape and each class in one piece. Classes may nest."""
    atom, depth = "", 0
    for piece in PIECE.findall(pattern):
        atom += piece
        if piece.startswith("["):
            depth += 1
        elif piece == "]" and depth:
            depth -= 1
        if not depth:
            yield atom
            atom = ""
    yield atom


def _in_every_dialect(rewritten: str, atom: str) -> str:
    if not NEGATES.search(atom):
        return rewritten
    in_unicode = "".join(SHORTHANDS.get(piece, piece) for piece in PIECE.findall(atom))
    return rewritten if in_unicode == atom else f"[{rewritten}&&{in_unicode}]"


def _is_misread(atom: str) -> bool:
    # Only these three characters are kept, so that the matcher stays tiny whatever the class holds.
    three = regex_to_lark(rf'[{atom}&&[\x00"\\]]', "dw")
    matcher = LLMatcher(_byte_tokenizer(), f"start: /{three}/", log_level=0)
    if matcher.is_error():  # it holds none of them, or is wrong and will be refused with the whole schema
        return False
    nul, quote, backslash = (matcher.validate_tokens([byte]) == 1 for byte in b'\x00"\\')
    return nul and not (quote and backslash)


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
