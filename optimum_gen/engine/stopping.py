"""End strings: where generated text stops, and how much of it is safe to show before that is known."""

from collections.abc import Mapping, Sequence

EOS_ALIAS = "<|endoftext|>"


class EndStrings:
    """Collects generated text until it contains an end string.

    Special tokens are left out of the text, but an end string may name them. Such strings are matched against a
    second copy of the text, in which special tokens are spelled out.
    """

    def __init__(self, strings: Sequence[str], include: bool, special_tokens: Mapping[int, str]) -> None:
        self._strings, self._include = strings, include
        self._with_specials = [end for end in strings if any(special in end for special in special_tokens.values())]
        self._spelled = ""
        self._text_length_at: tuple[int, ...] = (0,)  # for each position in the spelled copy
        self.text = ""
        self.found = False

    def add(self, piece: str, is_special: bool = False) -> None:
        matches = []  # (end, start, string), as positions in the text
        if self._with_specials:
            known, visible = len(self._spelled), len(self.text)
            self._spelled += piece
            self._text_length_at += tuple(visible if is_special else visible + at + 1 for at in range(len(piece)))
            for start, end in _find(self._spelled, known, self._with_specials):
                matches.append((self._text_length_at[start + len(end)], self._text_length_at[start], end))
        if not is_special:
            known = len(self.text)
            self.text += piece
            matches += [(start + len(end), start, end) for start, end in _find(self.text, known, self._strings)]
        if matches:
            # The one that is complete first, so that the result does not depend on how text was cut into tokens.
            _, start, end = min(matches)
            self.text = self.text[:start] + (end if self._include else "")
            self.found = True

    def settled_length(self) -> int:
        """How much of the text cannot turn out to be part of an end string."""
        if self.found:
            return len(self.text)
        settled = _open_start(self.text, self._strings)
        if self._with_specials:
            settled = min(settled, self._text_length_at[_open_start(self._spelled, self._with_specials)])
        return settled


def _find(text: str, known: int, strings: Sequence[str]) -> list[tuple[int, str]]:
    """The first match of each string that reaches beyond the `known` characters, which held none."""
    starts = ((text.find(end, max(known - len(end) + 1, 0)), end) for end in strings)
    return [(start, end) for start, end in starts if start >= 0]


def _open_start(text: str, strings: Sequence[str]) -> int:
    """Where the longest tail of `text` that could grow into one of `strings` begins."""
    longest = max(map(len, strings), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        if any(end.startswith(text[start:]) for end in strings):
            return start
    return len(text)
