"""What Linux says of this processor."""

from pathlib import Path


def field(*names: str) -> str | None:
    """The first of these fields in /proc/cpuinfo, if there is such a file."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(names)), None)
