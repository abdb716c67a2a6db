"""How the server's log is written: as text or as JSON, and so that no message can pass for a line of its own."""

import datetime
import json
import logging
import re
from collections.abc import Mapping

FIELDS = "fields"  # the attribute of a request's log record that holds its values
PLAIN = re.compile(r"[\w.:/*@+-]+", re.ASCII)


def as_text(fields: Mapping[str, object]) -> str:
    """`name=value` pairs. A value with a space, a quote or any odd character is written as a JSON string."""
    return " ".join(
        f"{name}={value if PLAIN.fullmatch(str(value)) else json.dumps(value)}" for name, value in fields.items()
    )


class TextFormatter(logging.Formatter):
    """Indents every line of a record but its first, and escapes what a terminal would act on."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return "\n    ".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


class JsonFormatter(logging.Formatter):
    """One JSON object a record. That of a request has its fields in place of a message."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        entry = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname, "logger": record.name}
        entry |= getattr(record, FIELDS, None) or {"message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)
