"""What one record's fields mean: its prompt or chat, its id and its sampling settings."""

import dataclasses
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.jobs.openai_lines import ApiCall, CallReader, is_api_call
from optimum_gen.jobs.settings import USUAL_SETTINGS, Models, from_cell, is_setting, read_settings, without_constraint
from optimum_gen.params import SamplingParams

logger = logging.getLogger(__name__)

RESERVED = {"id", "messages", *USUAL_SETTINGS}
USUAL_NAMES = {stem + plural for stem in ("prompt", "text", "question", "input", "instruction") for plural in ("", "s")}
MOST_NOTICES = 20


@dataclass(frozen=True)
class Record:
    """One of `prompt`, `messages` and `call` is set. `settings` are keywords of `SamplingParams`."""

    line: int  # where it starts in its file; in a dataset, its row
    id: str | int
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    chat_options: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] | None = None  # to be copied to its result
    call: ApiCall | None = None

    def params(self, defaults: SamplingParams) -> SamplingParams:
        replaced = without_constraint(self.settings | self.chat_options)
        return defaults.updated(**replaced | self.settings)


@dataclass(frozen=True)
class Columns:
    """How a job reads the fields beside the prompt."""

    kept: Collection[str] | None = None  # these are data, and go to the result. If it is empty, all data does
    models: Models = field(default_factory=dict)
    setting_fields: Collection[str] | None = None  # if given, any other field is data, and no record is an API call


def normal_name(name: str) -> str:
    """`Max New Tokens` and `max_new_tokens` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(names)[:12]) or "none"


class RecordMaker:
    """Turns one file's rows into records, and says once which of their fields it has no use for."""

    def __init__(self, column_name: str | None, columns: Columns) -> None:
        self._column = normal_name(column_name) if column_name is not None else None
        self._is_chosen = column_name is not None
        self._noted: set[str] = set()
        self._kept, self._models = columns.kept, columns.models
        self._setting_fields = columns.setting_fields
        self._data = set(map(normal_name, columns.kept or ()))
        self._calls: CallReader | None = None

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
        if self._column is None and self._calls is None and self._setting_fields is None and is_api_call(fields):
            self._calls = CallReader()
        if self._calls is not None:
            custom_id, call = self._calls.read(line, fields)
            return Record(line, custom_id, call=call)
        column = self._prompt_column(fields)
        content = fields.pop(column)
        record = self._beside_prompt(line, _id(fields["id"]) if _is_set(fields.get("id")) else number, fields, row)
        if column == "messages" or isinstance(content, list):
            return dataclasses.replace(record, messages=_messages(content))
        if not _is_set(content):
            raise InputError(f"its {column!r} is empty")
        if not isinstance(content, str):
            raise InputError(f"its {column!r} must be text; got {content!r:.40}")
        return dataclasses.replace(record, prompt=content)

    def _beside_prompt(self, line: int, id: str | int, fields: Mapping[str, Any], row: Mapping[str, Any]) -> Record:
        data = {name for name in fields if not self._is_setting(name)}
        given = {name: value for name, value in fields.items() if name not in data and _is_set(value)}
        unusual = given.keys() - USUAL_SETTINGS
        self._note("These fields are read as settings, unless --keep_columns names them as data: %s", unusual)
        settings, chat_options = read_settings(given, self._models)
        data -= ({"id"} if self._is_chosen else {"id", "prompt", "messages"}) - self._data
        kept = set() if self._kept is None else data & self._data if self._data else data
        self._note("These fields are neither prompts nor settings, and are not used: %s", data - kept)
        columns = None if self._kept is None else {name: row[name] for name in row if normal_name(name) in kept}
        return Record(line, id, settings=settings, chat_options=chat_options, columns=columns)

    def _is_setting(self, name: str) -> bool:
        is_allowed = self._setting_fields is None or name in self._setting_fields
        return is_allowed and name not in self._data and is_setting(name, self._models)

    def _prompt_column(self, fields: Mapping[str, Any]) -> str:
        if not self._is_chosen:
            usual = [name for name in ("prompt", "messages") if _is_set(fields.get(name))]
            if len(usual) > 1:
                raise InputError("it has both a prompt and messages. Choose one with --column_name")
            if usual := usual or [name for name in ("prompt", "messages") if name in fields]:
                self._column = self._column or usual[0]
                return usual[0]
            if self._column not in ("prompt", "messages"):
                self._column = self._only_text_column(fields)
        assert self._column is not None
        if self._column not in fields:
            raise InputError(f"it has no {self._column!r} (see --column_name). Its fields are {listing(fields)}")
        return self._column

    def _only_text_column(self, fields: Mapping[str, Any]) -> str:
        """The column of prompts where none is named. Every record is checked, since the first may lack a field."""
        if len(fields) == 1 and self._column is None and isinstance(next(iter(fields.values())), list):
            raise InputError(
                f"it holds only the list {listing(fields)}. If those are the records, save that list alone; "
                "if it is a chat, name it with --column_name"
            )
        data = {name: value for name, value in fields.items() if name != "id" and not self._is_setting(name)}
        texts = {name for name, value in data.items() if isinstance(value, str) and name not in RESERVED}
        if self._column is not None:
            texts.add(self._column)
        if len(texts) > 1:
            texts -= self._data - {self._column}
        # Beside a chat or a list of turns, a lone text such as `category` is only a label.
        has_nested = any(isinstance(value, list | dict) for name, value in data.items() if name not in self._data)
        if len(texts) != 1 or (has_nested and not texts <= USUAL_NAMES):
            raise InputError(f"it has no 'prompt'. Name one of its fields with --column_name: {listing(fields)}")
        return texts.pop()

    def _note(self, notice: str, names: set[str]) -> None:
        new = sorted(names - self._noted)
        if new and (len(self._noted) < MOST_NOTICES or is_setting(new[0], self._models)):
            self._noted.update(new)
            logger.warning(notice, listing(new))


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
        value = from_cell(value)
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise InputError('its messages must be a list such as [{"role": "user", "content": "Hello"}]')
    # Most templates would write `User` into the prompt as it is, and the model knows only `user`.
    return [message | {"role": message["role"].strip().lower()} for message in value]


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or "tool_calls" in value
