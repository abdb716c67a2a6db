"""Which card a process gets, as in the bridge's `synapse_helpers/device.cpp`. This module needs no torch."""

import fcntl
import functools
import os
from pathlib import Path

from gaudi_standin import environment

_locks = []  # held until the process ends


@functools.cache
def own_module():
    """The card that HLS_MODULE_ID names, or else the first free one, whatever HABANA_VISIBLE_MODULES says."""
    present = environment.modules()
    candidates = present
    if (asked := os.environ.get("HLS_MODULE_ID")) is not None:
        others = [] if "HABANA_VISIBLE_MODULES" in os.environ else present
        candidates = [module for module in present if module == int(asked)] + others
    for module in candidates:
        if _lock(module):
            return module
    raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")


def _lock(module):
    """Only processes with the same GAUDI_STANDIN_LOCKS folder compete for cards."""
    folder = os.environ.get("GAUDI_STANDIN_LOCKS")
    if folder is None:
        return True
    file = Path(folder, f"module-{module}").open("w")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return False
    _locks.append(file)
    return True
