"""What one record's fields mean: its prompt or chat, its id and its sampling settings."""

import dataclasses
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import BOOLEANS, declared
from optimum_gen.params import SamplingParams

logger = logging.getLogger(__name__)

RESERVED = {"id", "messages", *declared(SamplingParams)}
MOST_NOTICES = 20


@dataclass(frozen=True)
class Record:
    """Either `prompt` or `messages` is set. `settings` are keywords of `SamplingParams`."""

    line: int  # where it starts in its file; in a dataset, its row
    id: str | int
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def params(self, defaults: SamplingParams) -> SamplingParams:
        return dataclasses.replace(defaults, **self.settings)


def normal_name(name: str) -> str:
    """`Max New Tokens` and `max_new_tokens` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(names)[:12]) or "none"


class RecordMaker:
    """Turns one file's rows into records, and says once which of their fields it has no use for."""

    def __init__(self, column_name: str | None) -> None:
        self._column = normal_name(column_name) if column_name is not None else None
        self._is_chosen = column_name is not None
        self._unused: set[str] = set()

    def make(self, line: int, number: int, row: object) -> Record:
        """`number` is the id of a record that has none."""
        if isinstance(row, str):
            follows_chat = self._column == "messages" and not self._is_chosen
            row = {"prompt" if follows_chat else self._column or "prompt": row}
        if not isinstance(row, Mapping):
            raise InputError(f"a record must be a JSON object or a string; got {json.dumps(row):.40}")
        fields = {normal_name(name): value for name, value in row.items()}
        if len(fields) < len(row):
            raise InputError(f"two of its fields have the same name: {listing(row)}")
        column = self._prompt_column(fields)
        content = fields.pop(column)
        given = [name for name in fields if name in declared(SamplingParams) and _is_set(fields[name])]
        settings = {name: _setting(name, fields[name]) for name in given}
        SamplingParams(**settings)
        self._note_unused(fields.keys() - RESERVED)
        record_id = _id(fields["id"]) if _is_set(fields.get("id")) else number
        if column == "messages" or isinstance(content, list):
            return Record(line, record_id, messages=_messages(content), settings=settings)
        if not _is_set(content):
            raise InputError(f"its {column!r} is empty")
        if not isinstance(content, str):
            raise InputError(f"its {column!r} must be text; got {content!r:.40}")
        return Record(line, record_id, prompt=content, settings=settings)

    def _prompt_column(self, fields: Mapping[str, Any]) -> str:
        if not self._is_chosen:
            usual = [name for name in ("prompt", "messages") if _is_set(fields.get(name))]
            if len(usual) > 1:
                raise InputError("it has both a prompt and messages. Choose one with --column_name")
            if usual := usual or [name for name in ("prompt", "messages") if name in fields]:
                self._column = self._column or usual[0]
                return usual[0]
        if self._column is None:
            texts = [name for name, value in fields.items() if isinstance(value, str) and name not in RESERVED]
            if len(fields) == 1 and isinstance(next(iter(fields.values())), list):
                raise InputError(
                    f"it holds only the list {listing(fields)}. If those are the records, save that list alone; "
                    "if it is a chat, name it with --column_name"
                )
            if len(texts) != 1:
                raise InputError(f"it has no 'prompt'. Name one of its fields with --column_name: {listing(fields)}")
            self._column = texts[0]
        if self._column not in fields:
            raise InputError(f"it has no {self._column!r} (see --column_name). Its fields are {listing(fields)}")
        return self._column

    def _note_unused(self, names: set[str]) -> None:
        new = sorted(names - self._unused - {"prompt"})
        if new and len(self._unused) < MOST_NOTICES:
            self._unused.update(new)
            logger.warning("These fields are neither prompts nor settings, and are not used: %s", listing(new))


def _is_set(value: object) -> bool:
    return value is not None and value != ""


def _id(value: object) -> str | int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"its id must be text or a whole number; got {value!r:.40}")
    return value


def _messages(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):  # a table's cell
        value = _json_list(value)
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise InputError('its messages must be a list such as [{"role": "user", "content": "Hello"}]')
    # Most templates would write `User` into the prompt as it is, and the model knows only `user`.
    return [message | {"role": message["role"].strip().lower()} for message in value]


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or "tool_calls" in value


def _json_list(text: str) -> Any:
    """The list that a cell spells in JSON, or else the cell."""
    try:
        return json.loads(text) if text.lstrip().startswith("[") else text
    except (ValueError, RecursionError):
        return text


def _setting(name: str, value: Any) -> Any:
    """Tables hold only text, and spreadsheets write 20 as 20.0. `SamplingParams` refuses what stays wrong."""
    types = declared(SamplingParams)[name].types
    if bool in types:
        switch = BOOLEANS.get(str(value).strip().lower())
        if switch is None and len(types) == 1:
            raise InputError(f"{name} must be true or false; got {value!r:.40}")
        return value if switch is None else switch
    if int not in types and float not in types:
        return _json_list(value) if isinstance(value, str) else value
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[+-]?\d{1,30}", text):
            return int(text)
        if float not in types and re.fullmatch(r"\d+[.,]\d{3}", text):
            raise InputError(f"{name} is {text}, which has two readings. Write it without a separator")
        if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
            value = float(text.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value
