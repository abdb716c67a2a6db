"""The card, release and mode, fixed when the bridge is imported."""

import importlib.metadata
import os

from gaudi_standin import environment

_MEMORY_BY_CARD = {"GAUDI2": 96 * 2**30, "GAUDI3": 128 * 2**30}

CARD = os.environ.get("GAUDI_STANDIN_CARD", "GAUDI2")
if CARD not in _MEMORY_BY_CARD:
    raise ValueError(f"GAUDI_STANDIN_CARD must be GAUDI2 or GAUDI3, not {CARD!r}")
CARDS = len(environment.modules())
MEMORY = int(os.environ.get("GAUDI_STANDIN_MEMORY", _MEMORY_BY_CARD[CARD]))
WEIGHTLESS = environment.enabled("GAUDI_STANDIN_WEIGHTLESS")
RELEASE = environment.release()
LAZY = environment.lazy_mode()
LAZY_COLLECTIVES = environment.enabled("PT_HPU_ENABLE_LAZY_COLLECTIVES")
INTEGERS_ARE_32_BIT = LAZY and not environment.enabled("PT_ENABLE_INT64_SUPPORT")

if LAZY and not importlib.metadata.version("torch").partition("+")[2].startswith(("git", "hpu")):
    raise AssertionError("Lazy mode needs Intel's PyTorch fork, and this is public PyTorch. Set PT_HPU_LAZY_MODE=0.")


def refuse_late_changes():
    """A card would silently keep the old value, so the caller would not be in the mode it thinks it is."""
    if environment.lazy_mode() != LAZY:
        raise RuntimeError("PT_HPU_LAZY_MODE changed after the bridge was loaded; set it before importing torch")
    if environment.enabled("PT_HPU_ENABLE_LAZY_COLLECTIVES") != LAZY_COLLECTIVES:
        raise RuntimeError(
            "PT_HPU_ENABLE_LAZY_COLLECTIVES changed after the bridge was loaded; set it before importing torch"
        )
