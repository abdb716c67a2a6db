"""Reads a DeepSpeed hostfile: one `HOST slots=N` a line."""

import re
from pathlib import Path

from optimum_gen.errors import InputError
from optimum_gen.files.text import read_text
from optimum_gen.parallel.launch.job import MOST_RANKS

# A host never starts with a dash, which ssh would take for an option. Open MPI's max_slots means nothing here.
_ENTRY = re.compile(r"(\w[\w.@:%-]*)\s+slots\s*=\s*(\d+)(?:\s+max[_-]slots\s*=\s*\d+)?", re.IGNORECASE)
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def read_hostfile(path: str) -> dict[str, int]:
    """The number of ranks on each host, in the file's order."""
    slots: dict[str, int] = {}
    first_lines: dict[str, int] = {}
    text = read_text(Path(path).expanduser(), name=f"hostfile {path}")
    for number, line in enumerate(_INVISIBLE.sub("", text).splitlines(), start=1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        place = f"hostfile {path}, line {number}"
        match = _ENTRY.fullmatch(entry)
        if match is None:
            raise InputError(f"{place}: expected `HOST slots=N`, such as `node-1 slots=8`, but found {entry[:80]!r}")
        host, count = match[1], int(match[2].lstrip("0")[:9] or 0)
        if count > MOST_RANKS:
            raise InputError(f"{place}: {host} has more than {MOST_RANKS} slots, the limit for one host")
        if count == 0:
            raise InputError(f"{place}: {host} has no slots; give it at least one, or remove the line")
        if first_lines.setdefault(host.lower(), number) != number:
            raise InputError(f"{place}: {host} is already listed on line {first_lines[host.lower()]}")
        slots[host] = count
    if not slots:
        raise InputError(f"hostfile {path} lists no hosts; write one `HOST slots=N` a line")
    return slots
