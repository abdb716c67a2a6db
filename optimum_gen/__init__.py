"""Text generation for Intel Gaudi. In float32, no speed setting changes the answer."""

# This file must parse on old Pythons, so that they reach the version check.
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("optimum_gen needs Python 3.10 or newer; this is Python " + sys.version.split()[0] + ".")

import importlib
import os
from typing import TYPE_CHECKING, Any

from optimum_gen.errors import GenerationError, InputError

if TYPE_CHECKING:
    from optimum_gen.generator import Generator
    from optimum_gen.params import SamplingParams
    from optimum_gen.results import Completion, Delta, Reply, Score, ToolCall

__version__ = "0.2.0"

# In a clone, two subpackages lie beside this folder. This finds them even if the clone was never installed.
_CLONE = os.path.dirname(__path__[0])
if not os.path.isdir(os.path.join(__path__[0], "models")):
    __path__.append(_CLONE)

__all__ = [
    "Completion",
    "Delta",
    "GenerationError",
    "Generator",
    "InputError",
    "Reply",
    "SamplingParams",
    "Score",
    "ToolCall",
]

_HOMES = {"Generator": "generator", "SamplingParams": "params"}
_HOMES.update(dict.fromkeys(["Completion", "Delta", "Reply", "Score", "ToolCall"], "results"))


def __getattr__(name: str) -> Any:
    """Import on first use: Gaudi reads its environment when torch is imported, and --help should not wait."""
    if name not in _HOMES:
        raise AttributeError("module 'optimum_gen' has no attribute " + repr(name))
    return getattr(importlib.import_module("optimum_gen." + _HOMES[name]), name)
