"""What counts as a break: anything released that is gone, changed or moved. Additions at the end are none."""

import json
import math
from pathlib import Path

DATA = Path(__file__).with_name("data")


def stored(name):
    return json.loads((DATA / name).read_text())


def breaks(old, new, where="", *, varying=(), ordered=False):
    """A line for each break. Under the keys in `varying`, only a value's type counts. `ordered` is about keys."""
    settings = {"varying": varying, "ordered": ordered}
    if isinstance(old, dict) and isinstance(new, dict):
        if ordered and old.keys() <= new.keys() and list(new)[: len(old)] != list(old):
            yield f"{where} began with the keys {list(old)}, and now has {list(new)}"
        for key, value in old.items():
            if key not in new:
                yield f"{where}/{key} is gone"
            elif key not in varying or type(value) is not type(new[key]):
                yield from breaks(value, new[key], f"{where}/{key}", **settings)
    elif isinstance(old, list) and isinstance(new, list) and len(new) >= len(old):
        for index, value in enumerate(old):
            yield from breaks(value, new[index], f"{where}/{index}", **settings)
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=1e-4, abs_tol=1e-4):
            yield f"{where} was {old}, and is {new}"
    elif old != new:
        yield f"{where} was {old!r}, and is {new!r}"


def assert_kept(old, new, **settings):
    found = list(breaks(old, new, **settings))
    assert not found, "\n".join(found)
