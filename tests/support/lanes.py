"""Which tests are `slow`, and so run in `make test-slow` and not in `make test`.

A test is slow if it starts a process, or if it sweeps over every family and this family is not one of the eight
that stand for all. `pytest.mark.slow` adds a test that neither rule finds, and `pytest.mark.quick` overrides both.
"""

import functools
import inspect
import multiprocessing
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from optimum_gen.model import registry

TESTS = Path(__file__).resolve().parents[1]
# Among them are rotary and learned positions, ALiBi, windows, experts, sinks, and latent and recurrent layers.
QUICK_FAMILIES = {"llama", "gpt2", "bloom", "gemma4_text", "mixtral", "gpt_oss", "deepseek_v3", "granitemoehybrid"}


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def mark_slow_tests(items):
    sweeps = _sweeps(items)
    for item in items:
        is_other_family = item.function in sweeps and parameters(item)["model_type"] not in QUICK_FAMILIES
        if (is_other_family or _starts_a_process(item)) and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def put_long_files_first(items):
    """Otherwise one core finishes a long file while the other idles. A file's own order stays as it is.

    The longest files are those whose `Launch` is allowed the most time, and then the others that start processes.
    """
    lengths = defaultdict(int)
    for item in items:
        length = getattr(parameters(item).get("launch"), "timeout", int(_starts_a_process(item)))
        lengths[item.path] = max(lengths[item.path], length)
    items.sort(key=lambda item: (-lengths[item.path], item.path))


def _sweeps(items):
    """The test functions that run for every family."""
    families = defaultdict(set)
    for item in items:
        families[item.function].add(parameters(item).get("model_type"))
    every_family = set(registry.model_types())
    return {function for function, covered in families.items() if covered >= every_family}


def _starts_a_process(item):
    fixtures = [each.func for definitions in item._fixtureinfo.name2fixturedefs.values() for each in definitions]
    parameter_types = map(type, parameters(item).values())
    return any(map(uses_subprocess, [item.function, *fixtures, *parameter_types]))


@functools.cache
def uses_subprocess(start):
    """Whether a function or class names `subprocess` or `multiprocessing`, itself or through helpers in tests/."""
    pending, seen = [start], {}
    while pending:
        value = pending.pop()
        if value is subprocess or value is multiprocessing:
            return True
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _used_by(value)
    return False


def _used_by(value):
    """A class's methods, an object's class, or the globals that a function in tests/ names."""
    if inspect.isclass(value):
        return [member for base in value.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    if not inspect.isfunction(value):
        return [type(value)]
    function = inspect.unwrap(value)
    if not inspect.isfunction(function) or not function.__code__.co_filename.startswith(str(TESTS)):
        return []
    return [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]


def _names(code):
    yield from code.co_names
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _names(nested)
