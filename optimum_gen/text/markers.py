"""Tells the control tokens that a chat template writes from those that a client's text only spells.

Before the template runs, a quote sign is put inside each marker in the client's text. The markers that come out whole
are then the template's own. The signs are taken out again before anything is tokenized.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

# Two rare characters. They are printable and have no case, so that a template's filters and `repr` leave them alone.
QUOTE = "\u2e3d\ua4fe"
ESCAPED_QUOTE = json.dumps(QUOTE).strip('"')
BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")  # such as <|user|>, also with DeepSeek's wide bars
BRACKETS = "<>[]|\uff5c/"
LEADING_NAME = re.compile(r"\s*[|\uff5c/]*([^\s<>\[\]|\uff5c]{1,64})(?:[>\]|\uff5c]|\s*$)")  # as in "|im_end|"
ROLES = ("system", "developer", "user", "assistant", "tool")
# Templates look for these words, so they are never taken for a fragment of a marker.
STRUCTURE = {"type", "text", "function", "name", "arguments", "description", "parameters", "properties"}
NEVER = "(?!)"


class Markers:
    """The added tokens that steer a chat, by their text."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = dict(ids)
        marker = _any_of(ids)
        self._whole = re.compile(f"({marker})(?!{QUOTE})")
        self._first_character = re.compile(f"(?={marker}|{QUOTE}).", re.DOTALL)
        self._names = frozenset(text.strip(BRACKETS) for text in ids) - STRUCTURE
        self._openers = sorted({text[0] for text in ids if not text[0].isalnum()})

    def starts(self, text: str) -> list[int]:
        """Where markers start, including those that overlap."""
        return [found.start() for found in self._first_character.finditer(text) if found[0] != QUOTE[0]]

    def quote(self, text: str, spared: Collection[str] = ()) -> str:
        """Breaks each marker but the `spared` ones. A quote sign is broken too, so that it comes back as it was."""
        kept = tuple(spared)
        return self._first_character.sub(
            lambda found: found[0] if text.startswith(kept, found.start()) else found[0] + QUOTE, text
        )

    def quote_fragments(self, text: str) -> str:
        """Breaks what a template could complete to a marker: an opening bracket, or a name without its brackets."""
        if (name := LEADING_NAME.match(text)) and name[1] in self._names:
            text = text[: name.start(1) + 1] + QUOTE + text[name.start(1) + 1 :]
        pieces = self._whole.split(text)
        for opener in self._openers:
            pieces[::2] = [piece.replace(opener, opener + QUOTE) for piece in pieces[::2]]
        return "".join(pieces)

    def count_broken(self, quoted: str) -> int:
        """How many markers have a quote sign in them."""
        quoted = quoted.replace(ESCAPED_QUOTE, QUOTE)
        return len(self._whole.findall(quoted.replace(QUOTE, ""))) - len(self._whole.findall(quoted))

    def read(self, quoted: str) -> "ChatText":
        """The text without its quote signs, which knows the markers that were whole."""
        pieces = self._whole.split(quoted.replace(ESCAPED_QUOTE, QUOTE))
        return ChatText([piece.replace(QUOTE, "") for piece in pieces], self)


class ChatText(str):
    """A rendered chat. Its `pieces` are text and control tokens by turns, with text at both ends."""

    pieces: list[str]
    markers: Markers

    def __new__(cls, pieces: list[str], markers: Markers) -> "ChatText":
        text = super().__new__(cls, "".join(pieces))
        text.pieces, text.markers = pieces, markers
        return text

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.pieces, self.markers

    def __getitem__(self, key: Any) -> str:
        """A slice is a chat's text too, so that a prompt can be cut on either side. A control token is not cut."""
        if not isinstance(key, slice) or key.step is not None:
            return super().__getitem__(key)
        start, stop, _ = key.indices(len(self))
        kept = [""]
        offset = 0
        for number, piece in enumerate(self.pieces):
            part = piece[max(start - offset, 0) : max(stop - offset, 0)]
            offset += len(piece)
            if number % 2 == 0:
                kept[-1] += part
            elif part:
                kept += [piece, ""]
        return ChatText(kept, self.markers)

    def quoted(self) -> str:
        """A plain string from which `Markers.read` makes this text again."""
        pieces = list(self.pieces)
        pieces[::2] = map(self.markers.quote, pieces[::2])
        return "".join(pieces)


def markers_of(added: Mapping[int, Any], template: str, known: Iterable[str] = ()) -> Markers:
    """`added` is a tokenizer's `added_tokens_decoder`, and `known` names markers that the template may not mention."""
    tokens = tuple((number, token.content, token.special) for number, token in added.items())
    return _markers_of(tokens, template, frozenset(known))


@functools.lru_cache(maxsize=16)
def _markers_of(tokens: tuple[tuple[int, str, bool], ...], template: str, known: frozenset[str]) -> Markers:
    """Many tokenizers do not flag their turn markers as special. Others add plain text, such as spaces or HTML tags."""

    def steers(text: str) -> bool:
        is_markup = re.search(r"[^\W_]", text) and re.search(r"[^\w\s]", text)
        if is_markup and (text in template or text.strip(BRACKETS).lower() in ROLES):
            return True
        return text in known or bool(BARRED.fullmatch(text))

    return Markers({text: number for number, text, special in tokens if text.strip() and (special or steers(text))})


def each_string(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data, with every string in it changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {each_string(key, change): each_string(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [each_string(item, change) for item in value]
    if isinstance(value, tuple):
        return tuple(each_string(item, change) for item in value)
    return value


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. It is a trie, since a tokenizer may have thousands of markers."""
    ordered = sorted(texts)
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else NEVER
    groups = itertools.groupby(filter(None, ordered), key=lambda text: text[0])
    branches = [re.escape(first) + _any_of(text[1:] for text in group) for first, group in groups]
    return f"(?:{'|'.join(branches)})" + ("" if ordered[0] else "?")
