"""Frees the KV caches of an idle engine for another user of the device, and takes the memory back."""

import itertools
from collections.abc import Sequence

import torch

from optimum_gen.cache.pool import Cache
from optimum_gen.engine.programs import Programs
from optimum_gen.errors import DeviceMemoryError
from optimum_gen.parallel.group import Group

MEMORY_REMEDY = "The generator is still asleep. Free the trainer's memory, and call wake() again."


def free_caches(caches: Sequence[Cache], programs: Programs) -> None:
    """A graph holds its cache's address. It is kept where a device frees memory behind an address, and else goes."""
    device = programs.device
    if device.discards:
        for cache in caches:
            for buffer in itertools.chain.from_iterable(cache.buffers):
                device.discard(buffer)
    elif caches:
        programs.release_cache_graphs()
        for cache in caches:
            cache.free()
        device.flush()
    device.trim_memory()


def restore_caches(caches: Sequence[Cache], programs: Programs, group: Group) -> None:
    """Allocate the caches and capture their graphs again. If that fails, they are left freed."""
    device = programs.device
    if device.discards or not caches:
        return
    try:
        with torch.inference_mode(False), torch.no_grad():
            _allocate_on_all_ranks(caches, programs, group)
            with device.explaining_memory("waking", MEMORY_REMEDY):
                programs.capture_cache_graphs()
                device.synchronize()
    except BaseException:
        free_caches(caches, programs)
        raise


def _allocate_on_all_ranks(caches: Sequence[Cache], programs: Programs, group: Group) -> None:
    """All ranks fail if one does, or the others would wait for it in the first graph."""
    failure = None
    try:
        with programs.device.explaining_memory("waking", MEMORY_REMEDY):
            for cache in caches:
                cache.allocate()
            programs.device.flush()
            programs.device.synchronize()
    except DeviceMemoryError as error:
        failure = str(error)  # the error itself would hold on to what was allocated
    if failures := [each for each in group.gather(failure) if each is not None]:
        raise DeviceMemoryError(failures[0])
