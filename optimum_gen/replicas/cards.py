"""Gives a replica the Gaudi cards that Ray has set aside for it. The bridge knows a card by its module id."""

import logging
import os
import shutil
import subprocess

logger = logging.getLogger(__name__)

VISIBLE_MODULES, OWN_MODULE = "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"
SUPPORTED_GROUPS = (1, 2, 4, 8)  # by Intel, in one host
QUERY_SECONDS = 60


def translate_indices() -> None:
    """For a node that was started without HABANA_VISIBLE_MODULES, where Ray numbers the cards from 0.

    A container's cards may have other ids, such as 4 to 7.
    """
    indices = _visible()
    if indices and max(indices) < len(modules := _present_modules()):
        _make_visible([modules[index] for index in indices])


def claim() -> None:
    """Make the bridge take this replica's cards and no others."""
    os.environ.pop(OWN_MODULE, None)  # one from the node would send all ranks to the same card
    modules = sorted(_visible())  # Ray lists them in any order
    if not modules:
        return
    _make_visible(modules)
    count, first = len(modules), modules[0]
    if count == 1:  # the bridge chooses by rank only in a group. A lone process would take any free card
        os.environ[OWN_MODULE] = str(first)
    if count not in SUPPORTED_GROUPS or first % count or modules[-1] != first + count - 1:
        logger.warning(
            "A replica has the cards %s. Intel supports groups of 2, 4 or 8, and advises aligned ones such as 2,3 or "
            "4,5,6,7. Change --ranks_per_replica or %s if its collectives fail or are slow.",
            os.environ[VISIBLE_MODULES],
            VISIBLE_MODULES,
        )


def _visible() -> list[int]:
    return [int(each) for each in os.environ.get(VISIBLE_MODULES, "").replace(",", " ").split()]


def _make_visible(modules: list[int]) -> None:
    os.environ[VISIBLE_MODULES] = ",".join(map(str, modules))


def _present_modules() -> list[int]:
    """The ids of this host's or container's cards, in order. Empty if Intel's tool does not tell."""
    if shutil.which("hl-smi") is None:
        return []
    command = ["hl-smi", "-Q", "module_id", "-f", "csv,noheader"]
    listed = subprocess.run(command, capture_output=True, text=True, timeout=QUERY_SECONDS, check=False).stdout
    return sorted(int(line) for line in listed.splitlines() if line.strip().isdecimal())
