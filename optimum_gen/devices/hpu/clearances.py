"""Which of the operators that are reported to hang `optimum-gen check` has passed. This file needs no torch.

A comparison at load cannot catch a hang, so such an operator is gated: it stays off until a check has cleared it.
"""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from optimum_gen.files.folders import cache_folder, require_writable, write_atomically

CLAMPED_EXPERTS = "mixture_of_experts.bias_fused_weights"  # gpt-oss's. Users report that it hangs or returns about zero
CLAMPED_MXFP4_EXPERTS = "mixture_of_experts.bias_mxfp4_fused_weights"  # the same, on packed weights
GATED = (CLAMPED_EXPERTS, CLAMPED_MXFP4_EXPERTS)
UNKNOWN_RELEASE = "unknown"

Description = Mapping[str, str]  # of a card, from `Device.describe`
_on_trial: set[str] = set()


def uncleared(card: Description) -> set[str]:
    """The gated operators that must stay off on this kind of card, with this release and in this mode."""
    return {name for name in GATED if name not in _on_trial and not _record(name, card).exists()}


def grant(name: str, card: Description) -> bool:
    """Record that the operator passed. Returns False for an unknown release, where an upgrade would go unnoticed."""
    if card["Gaudi software"] == UNKNOWN_RELEASE:
        return False
    record = _record(name, card)
    require_writable(record)
    write_atomically(record, "optimum-gen check passed this operator. Delete this file to turn it off.\n")
    return True


def revoke(name: str, card: Description) -> None:
    _record(name, card).unlink(missing_ok=True)


@contextlib.contextmanager
def on_trial(name: str) -> Iterator[None]:
    """Models that are loaded inside may use this gated operator."""
    _on_trial.add(name)
    try:
        yield
    finally:
        _on_trial.discard(name)


def _record(name: str, card: Description) -> Path:
    mode = card["mode"].partition(",")[0]  # lazy or eager, with graphs or without
    software = f"{card['Gaudi software']} torch {importlib.metadata.version('torch')}"
    folder = re.sub(r"[^\w.]+", "-", f"{card['device']} {software} {mode}")
    return cache_folder() / "cleared_operators" / folder / name
