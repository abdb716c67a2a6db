"""The server's API keys: how they are read from a file or a variable, and how the one that a client sent is found.

No message here repeats what it refuses, since that may be a key.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from optimum_gen.errors import InputError

MAX_FILE_CHARACTERS = 1 << 20
MAX_KEYS = 4096  # every request is compared with all of them
MAX_NAME_LENGTH = 64
MIN_LISTED_LENGTH = 16  # so that a title or a heading in a file never becomes a key
BEARER_TOKEN = r"[A-Za-z0-9._~+/-]+=*"
ENTRY = re.compile(
    rf"""(?:(?P<name>\w[\w .@+'-]{{0,{MAX_NAME_LENGTH - 1}}})[ \t]*[:=][ \t]*)?"""
    rf"""(?P<quote>["']?)(?P<key>{BEARER_TOKEN})(?P=quote)"""
)
COMMENT = re.compile(r"(?:^|\s)#.*")
HOW_TO_MAKE = "`openssl rand -hex 24` makes one."


class ListedKey(NamedTuple):
    """A key as it was given."""

    place: str  # for messages
    name: str | None
    key: str


def single_key(key: str, place: str) -> ListedKey:
    """A key that is a whole flag or variable, and so needs no syntax."""
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError(f"{place} must be printable ASCII, and not empty or padded.")
    return ListedKey(place, None, key)


def keys_in_file(path: str) -> list[ListedKey]:
    """One key on each line."""
    source = f"the key file {path!r}"
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InputError(f"Cannot read {source}, which is not in UTF-8. Save it as UTF-8.") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"Cannot read {source}, which has more than {MAX_FILE_CHARACTERS:,} characters.")
    return _listed([COMMENT.sub("", line) for line in text.split("\n")], "Line", source)


def keys_in_text(text: str, source: str) -> list[ListedKey]:
    """Keys between commas or line breaks."""
    return _listed(re.split(r"[,\n]", text), "Entry", source)


def by_name(listed: Iterable[ListedKey]) -> dict[str, str]:
    """Each distinct key under its name. One that has none is called key-1, key-2 and so on, by its position."""
    distinct: dict[str, ListedKey] = {}
    for each in listed:
        earlier = distinct.setdefault(each.key, each)
        if earlier.name is None:
            distinct[each.key] = each
        elif each.name not in (None, earlier.name):
            raise InputError(f"{each.place} has the same key as {_lowered(earlier.place)}, under another name.")
    if len(distinct) > MAX_KEYS:
        raise InputError(f"There are {len(distinct):,} API keys, and the limit is {MAX_KEYS:,}.")
    named: dict[str, ListedKey] = {}
    for position, each in enumerate(distinct.values(), 1):
        earlier = named.setdefault(each.name or f"key-{position}", each)
        if earlier is not each:
            raise InputError(f"{each.place} has the same name as {_lowered(earlier.place)}. Give each key its own.")
        if each.name in distinct:
            raise InputError(f"{each.place} has a key as its name, and names are logged. Write NAME: KEY.")
    return {name: each.key for name, each in named.items()}


class Keyring:
    """Finds a key's name in a time that depends neither on which key it is, nor on how near a wrong one came."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        # Digests are all of one length, which hides the lengths of the keys.
        self._digests = {name: hashlib.sha256(key.encode()).digest() for name, key in keys.items()}

    def name_of(self, sent: bytes) -> str | None:
        digest = hashlib.sha256(sent).digest()
        matches = [name for name, known in self._digests.items() if hmac.compare_digest(digest, known)]
        return matches[0] if matches else None


def _listed(entries: list[str], unit: str, source: str) -> list[ListedKey]:
    listed = list(_parsed(entries, unit, source))
    if not listed:
        raise InputError(f"There is no API key in {source}. Add one: {HOW_TO_MAKE}")
    return listed


def _parsed(entries: list[str], unit: str, source: str) -> Iterator[ListedKey]:
    for number, entry in enumerate(entries, 1):
        if not entry.strip():
            continue
        place = f"{unit} {number} of {source}"
        match = ENTRY.fullmatch(entry.strip())
        if match is None or not any(map(str.isalnum, match["key"])):
            raise InputError(
                f"{place} is neither KEY nor NAME: KEY. A key has letters, digits and -._~+/, and may end in =. "
                f"A name has up to {MAX_NAME_LENGTH} letters, digits, spaces and .@+'-_. In a file, # starts a comment."
            )
        if match["name"] is None and _may_be_bare_name(match["key"]):
            raise InputError(f"{place} looks like NAME= without a key. If it is a key, write NAME: in front of it.")
        if len(match["key"]) < MIN_LISTED_LENGTH:
            raise InputError(f"{place} has a key of under {MIN_LISTED_LENGTH} characters. {HOW_TO_MAKE}")
        yield ListedKey(place, match["name"] and match["name"].strip(), match["key"])


def _may_be_bare_name(key: str) -> bool:
    """`NAME=$UNSET` must not become a key that anyone could guess. Base64 that ends in = is told by its form."""
    is_base64 = len(key) % 4 == 0 and not key.islower() and not key.isupper()
    return key.endswith("=") and not is_base64


def _lowered(place: str) -> str:
    return place[0].lower() + place[1:]
