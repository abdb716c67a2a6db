"""What began a file of results, and whether this run may continue it."""

import json
import logging
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.jobs.fields import Record

logger = logging.getLogger(__name__)

# These settings only name things. They are compared where there is no fingerprint of the things themselves.
NAMES = ("model", "model_revision", "subfolder", "tokenizer", "chat_template", "peft_model", "quant_config", "bf16")
# Another release of transformers may read the same files into other fields.
READ_BY_TRANSFORMERS = ("config", "generation config", "tokenizer")
DIGITS = 8


@dataclass
class Origin:
    """Each field is empty where an earlier version, or a lost file, left it unknown."""

    settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    own_settings: str = ""  # a checksum of each record's, end to end
    unchecked: int = 0  # results that were there before there was a fingerprint


def checksums(records: Iterable[Record]) -> str:
    """Those of records without settings are zero, and are left out at the end, so most jobs have none."""
    digits = bytearray()
    for count, record in enumerate(records):
        if record.settings or record.chat_options:
            digits += b"0" * (count * DIGITS - len(digits)) + _checksum(record).encode()
    return digits.decode()


def check_settings(path: Path, before: Origin, now: Origin, defaults: Mapping[str, Any]) -> None:
    """A setting that did not exist when the file was begun had its default then."""
    for name, value in ({**defaults, **before.settings} if before.settings else {}).items():
        if now.settings.get(name, value) != value and not (before.fingerprint and name in NAMES):
            raise _mismatch(path, f"{name} {value!r}, and this run has {now.settings[name]!r}")


def check_own_settings(path: Path, before: Origin, records: Iterable[Record], is_done: Callable[[int], bool]) -> None:
    is_first_release = before.settings and not before.fingerprint
    if is_first_release and (later := {name for record in records for name in record.later_settings}):
        advice = f"To go on as it began, add --keep_columns {' '.join(sorted(later))}"
        raise InputError(f"{path} was begun by a version that took some of these settings for data. {advice}")
    for index, record in enumerate(records if before.fingerprint else ()):
        stored = before.own_settings[index * DIGITS : (index + 1) * DIGITS]
        if is_done(index) and _checksum(record) != stored.zfill(DIGITS):
            raise _mismatch(path, f"other settings in the record of prompt {index + 1} (id {record.id!r})")


def check_model(path: Path, before: Origin, now: Origin) -> None:
    parts = [name for name, value in before.fingerprint.items() if now.fingerprint.get(name, value) != value]
    doubtful = [name for name in parts if name in READ_BY_TRANSFORMERS and "transformers" in parts]
    if changed := [name for name in parts if name not in (*doubtful, "transformers")]:
        raise _mismatch(path, f"another model. What differs: {', '.join(changed)}")
    if doubtful:
        logger.warning(
            "%s was begun under transformers %s, so it cannot be known whether these are the same: %s.",
            *(path, before.fingerprint["transformers"], ", ".join(doubtful)),
        )
    if now.unchecked:
        logger.warning(
            "It cannot be known whether this run's %s made %d of the results in %s: no record of them was kept.",
            *("weights" if before.settings and not before.fingerprint else "weights and settings", now.unchecked, path),
        )


def _checksum(record: Record) -> str:
    own = record.settings | record.chat_options
    settings = json.dumps(own, sort_keys=True) if own else ""
    return f"{zlib.crc32(settings.encode()):0{DIGITS}x}"


def _mismatch(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} was begun with {what}. Resume with the same model and settings, or choose another --output_file."
    )
