"""A digest of every byte of a checkpoint's tensors. Each file is read once, and its digest is remembered."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from optimum_gen.errors import InputError
from optimum_gen.files.folders import cache_folder, write_atomically

if TYPE_CHECKING:
    from optimum_gen.loading.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# File systems keep time in steps of up to two seconds, so a second write within one step would leave no trace.
SETTLED_SECONDS = 3
ANNOUNCED_BYTES = 1 << 30
THREADS = 8


def digest_weights(checkpoint: Checkpoint) -> str:
    """It is a sum over the tensors, so it does not depend on how they are spread over files."""
    if not checkpoint.paths:  # a model in memory
        return _digest_tensors(checkpoint)
    return _sum(map(_digest_file, checkpoint.paths))


def _digest_file(path: Path) -> str:
    from optimum_gen.loading.checkpoint import Checkpoint

    started, status = time.time(), path.stat()
    note = cache_folder() / "weight_digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    stamp = _stamp(status)
    with contextlib.suppress(OSError, ValueError):
        if remembered := re.fullmatch(rf"{stamp} ([0-9a-f]{{64}})", note.read_text("ascii")):
            return remembered[1]

    if status.st_size > ANNOUNCED_BYTES:
        logger.info("Hashing %s, to tell this model's results from another's. This is done once.", path.name)
    digest = _digest_tensors(Checkpoint.from_files([path], path))
    if _stamp(path.stat()) != stamp:
        raise InputError(f"{path} changed while it was read. Wait until it is written, and run again.")
    if status.st_ctime < started - SETTLED_SECONDS:
        with contextlib.suppress(OSError, InputError):  # without a cache folder, the file is read each time
            note.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(note, f"{stamp} {digest}")
    return digest


def _stamp(status: os.stat_result) -> str:
    """Tools such as `cp -p` and rsync restore a file's size and mtime, but none can restore its ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest_tensors(checkpoint: Checkpoint) -> str:
    import torch

    def digest(name: str) -> str:
        tensor = checkpoint.stored(name)
        hasher = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return hasher.hexdigest()

    with ThreadPoolExecutor(THREADS) as pool:  # hashing releases the GIL
        return _sum(pool.map(digest, checkpoint.names()))


def _sum(digests: Iterable[str]) -> str:
    return f"{sum(int(digest, 16) for digest in digests) % (1 << 256):064x}"
