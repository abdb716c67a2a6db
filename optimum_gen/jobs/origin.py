"""What began a file of results, and whether this run may continue it."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.inputs.image_access import ImageAccess
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.migration import FORMAT_VERSION, SAMPLED, migrate
from optimum_gen.text.image_parts import take_images

# These settings only name things. They are compared where there is no fingerprint of the things themselves.
NAMES = ("model", "model_revision", "subfolder", "tokenizer", "chat_template", "peft_model", "quant_config", "dtype")
# Another release of transformers may read the same files into other fields.
READ_BY_TRANSFORMERS = ("config", "generation config", "tokenizer")
SHOWN_PARTS = ("--dtype", "--quantize", "approximating flags")  # the others are digests
DIGITS = 8
MOST_IMAGE_BYTES = 1 << 30  # that are read for a checksum


@dataclass
class Origin:
    """Each field is empty where an earlier version, or a lost file, left it unknown."""

    settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    own_settings: str | None = None  # a checksum of each record's, with its image files, end to end
    # A job keeps the defaults that it began with. These are the ones that have changed since.
    default_options: dict[str, Any] = field(default_factory=dict)
    default_flags: dict[str, Any] = field(default_factory=dict)
    setting_fields: list[str] | None = None  # the only fields of a record that it reads as settings

    @classmethod
    def from_header(cls, header: dict[str, Any], has_calls: bool) -> "Origin | None":
        """From a journal's first line, or an origin file. None if that is damaged, or from a later version."""
        header = migrate(header, has_calls)
        if header.get("format_version") != FORMAT_VERSION or "settings" not in header:
            return None
        origin = cls(**{each.name: header[each.name] for each in fields(cls) if each.name in header})
        tables = (origin.settings, origin.fingerprint, origin.default_options, origin.default_flags)
        is_whole = (
            all(isinstance(table, dict) for table in tables)
            and isinstance(origin.own_settings, str | None)
            and isinstance(origin.setting_fields, list | None)
        )
        return origin if is_whole else None

    def to_header(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | asdict(self)

    @property
    def has_sampled_weights(self) -> bool:
        return SAMPLED + "weights" in self.fingerprint


def checksums(records: Iterable[Record]) -> str:
    """Those of records without settings or images are zero, and are left out at the end, so most jobs have none."""
    digits = bytearray()
    for count, record in enumerate(records):
        if record.settings or record.chat_options or _image_paths(record):
            digits += b"0" * (count * DIGITS - len(digits)) + _checksum(record).encode()
    return digits.decode()


def check_settings(path: Path, before: Origin, now: Origin) -> None:
    for name, value in before.settings.items():
        if now.settings.get(name, value) != value and not (before.fingerprint and name in NAMES):
            raise _mismatch(path, f"{name} {value!r}, and this run has {now.settings[name]!r}")


def check_own_settings(path: Path, before: Origin, records: Iterable[Record], is_done: Callable[[int], bool]) -> None:
    if before.own_settings is None:
        return
    for index, record in enumerate(records):
        stored = before.own_settings[index * DIGITS : (index + 1) * DIGITS]
        if is_done(index) and _checksum(record) != stored.zfill(DIGITS):
            what = "image files or settings" if _image_paths(record) else "settings"
            raise _mismatch(path, f"other {what} in the record of prompt {index + 1} (id {record.id!r})")


def check_model(path: Path, before: Origin, now: Mapping[str, Any], is_vouched: bool) -> None:
    """Refuse a model that differs. One that cannot be compared passes only if the user vouches for it."""
    then = before.fingerprint
    parts = [name for name, value in then.items() if now.get(name, value) != value]
    doubtful = [name for name in parts if name in READ_BY_TRANSFORMERS and "transformers" in parts]
    changed = [
        f"{name} (then {then[name] or 'none'}, now {now[name] or 'none'})" if name in SHOWN_PARTS else name
        for name in parts
        if name not in (*doubtful, "transformers")
    ]
    if changed:
        raise _mismatch(path, f"another model. What differs: {', '.join(changed)}")
    if is_vouched:
        return
    if doubtful:
        cause = f"{path} was begun under transformers {then['transformers']}, which read these differently"
        raise _unknown(f"{cause}: {', '.join(doubtful)}", "their files")
    if not then and before.settings:
        raise _unknown(f"The journal of {path} names the model, but does not record its weights", "the weights")
    if not then:
        cause = f"Nothing records the model that began {path}: {path.name}.origin is missing, or is not its own"
        raise _unknown(cause, "the model, its precision and the settings")


def _checksum(record: Record) -> str:
    own = record.settings | record.chat_options
    settings = json.dumps(own, sort_keys=True) if own else ""
    checksum = zlib.crc32(settings.encode())
    for name in _image_paths(record):
        with contextlib.suppress(InputError):  # the planner says why it cannot be read
            checksum = zlib.crc32(ImageAccess().read(name, MOST_IMAGE_BYTES), checksum)
    return f"{checksum:0{DIGITS}x}"


def _image_paths(record: Record) -> list[str]:
    """The files that a chat names. A data URL is compared as a part of its message."""
    try:
        _, parts = take_images(record.messages)
    except InputError:  # the planner refuses it, and names its line
        return []
    return [part.source for part in parts if isinstance(part.source, str) and not part.source.startswith("data:")]


def _unknown(cause: str, what: str) -> InputError:
    return InputError(f"{cause}. If {what} are the same, add --same_model. If not, choose another --output_file.")


def _mismatch(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} was begun with {what}. Resume with the same model and settings, or choose another --output_file."
    )
