"""Tokenizes a rendered chat so that only the template's markers become control tokens."""

import itertools
import secrets
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from optimum_gen.text.markers import ChatText

EncodeInside = Callable[[str], list[int]]  # tokenizes a text that follows another


def keep_as_text(tokenizer: Any, text: ChatText, tokens: list[int], framed: bool, inside: EncodeInside) -> list[int]:
    """Corrects `tokens`, the tokenizer's own for `text`. They are `framed` if it was told to add its special tokens."""
    bare = _encode(tokenizer, text) if framed else tokens
    cuts = _spelled_markers(text)
    controls = set(text.markers.ids.values())
    # A normalizer can make a marker of other characters, so the tokens are counted as well.
    if not cuts and sum(token in controls for token in bare) <= len(text.pieces) // 2:
        return tokens
    corrected = _without_markers(tokenizer, text) if hasattr(tokenizer, "backend_tokenizer") else None
    if corrected is None:
        plain = str(text)
        first, *rest = (plain[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)]))
        corrected = _encode(tokenizer, first) + [token for part in rest if part for token in inside(part)]
    start = next(at for at in range(len(tokens)) if tokens[at : at + len(bare)] == bare)
    return tokens[:start] + corrected + tokens[start + len(bare) :]


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(str(text), add_special_tokens=False, verbose=False)["input_ids"])


def _spelled_markers(text: ChatText) -> list[int]:
    """A position inside each marker that is only text. Any tokenizer can be kept from it by a cut there."""
    positions, offset = [], 0
    for number, piece in enumerate(text.pieces):
        if number % 2 == 0:
            positions += [offset + start + 1 for start in text.markers.starts(piece)]
        offset += len(piece)
    return positions


def _without_markers(tokenizer: Any, text: ChatText) -> list[int] | None:
    """Runs the tokenizer's own pipeline with the template's markers under other names, which no client can guess.

    So spaces around them are treated as ever. Returns None if the vocabulary itself makes a marker of plain text, as
    a Unigram model does.
    """
    own, ids = tokenizer.backend_tokenizer, text.markers.ids
    plain = Tokenizer(own.model)  # which it shares, and does not copy
    for stage in ("normalizer", "pre_tokenizer"):
        if getattr(own, stage) is not None:
            setattr(plain, stage, getattr(own, stage))

    secret = secrets.token_hex(8)
    aliases = {marker: f"<{secret}:{ids[marker]}>" for marker in text.pieces[1::2]}
    added = {}
    for number, token in own.get_added_tokens_decoder().items():
        if token.content in aliases:
            alias = aliases[token.content]
            added[number] = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        elif token.content not in ids:
            added[number] = token
    plain.add_tokens(list(added.values()))
    real_ids = {plain.token_to_id(token.content): number for number, token in added.items()}

    pieces = list(text.pieces)
    pieces[1::2] = [aliases[marker] for marker in pieces[1::2]]
    tokens = plain.encode("".join(pieces), add_special_tokens=False).ids
    forbidden = {number for marker, number in ids.items() if len(marker) > 1} - {tokenizer.unk_token_id}
    if any(token in forbidden and token not in real_ids for token in tokens):
        return None
    return [real_ids.get(token, token) for token in tokens]
