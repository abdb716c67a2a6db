from gaudi_standin import settings
from gaudi_standin.memory import pool


def memory_stats(device=None):
    return pool.statistics()


def memory_allocated(device=None):
    return pool.in_use


def max_memory_allocated(device=None):
    return pool.peak


def reset_peak_memory_stats(device=None):
    pool.peak = pool.in_use


def mem_get_info(device=None):
    return settings.MEMORY - pool.in_use, settings.MEMORY


def memory_reserved(device=None):
    """A card takes its whole pool up front."""
    return settings.MEMORY


max_memory_reserved = memory_reserved
reset_max_memory_allocated = reset_peak_memory_stats
