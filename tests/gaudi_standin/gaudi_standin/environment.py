"""What the environment asks for at this moment. `settings` holds what it asked for when the bridge loaded."""

import os


def release():
    major, minor = os.environ.get("GAUDI_STANDIN_RELEASE", "1.24").split(".")[:2]
    return int(major), int(minor)


def lazy_mode():
    value = os.environ.get("PT_HPU_LAZY_MODE", "1" if release() <= (1, 20) else "0")
    if value not in ("0", "1"):
        raise RuntimeError(f"PT_HPU_LAZY_MODE must be 0 or 1, not {value!r}")
    return value == "1"


def modules():
    """The ids of the cards that this host or container holds."""
    if listed := os.environ.get("GAUDI_STANDIN_MODULES"):
        return [int(each) for each in listed.split(",")]
    return list(range(int(os.environ.get("GAUDI_STANDIN_CARDS", "8"))))


def enabled(name):
    return os.environ.get(name, "").lower() in ("1", "true")


def rank():
    return int(os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")))
