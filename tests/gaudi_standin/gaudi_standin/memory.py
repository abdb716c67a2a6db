"""Device memory: host bytes, accounted against the card's limit."""

import torch

from gaudi_standin import acquiring, environment, settings
from gaudi_standin.dynamo import hide_from_dynamo

_REFUSED_DTYPES = {torch.float64, torch.complex32, torch.complex64, torch.complex128}


class Pool:
    def __init__(self):
        self.in_use = self.peak = self.allocations = self.frees = self.largest = 0

    def check_room(self, size):
        acquiring.own_module()
        if self.in_use + size > settings.MEMORY:
            raise RuntimeError(
                f"[Rank:{environment.rank()}] FATAL ERROR :: MODULE:PT_DEVMEM "
                f"Allocation failed for size::{size} ({size / 2**20:g})MB"
            )

    def take(self, size):
        self.check_room(size)
        self.in_use += size
        self.allocations += 1
        self.peak = max(self.peak, self.in_use)
        self.largest = max(self.largest, size)

    def give_back(self, size):
        self.in_use -= size
        self.frees += 1

    def statistics(self):
        active = self.allocations - self.frees
        return {
            "Limit": settings.MEMORY,
            "InUse": self.in_use,
            "MaxInUse": self.peak,
            "NumAllocs": self.allocations,
            "NumFrees": self.frees,
            "ActiveAllocs": active,
            "MaxAllocSize": self.largest,
            "TotalSystemAllocs": self.allocations,
            "TotalSystemFrees": self.frees,
            "TotalActiveAllocs": active,
        }


pool = Pool()


class Allocation:
    """The bytes behind one device storage. `base` is a CPU tensor laid out as the tensor they were made for."""

    __slots__ = ("__weakref__", "base", "deferred", "era", "live", "number", "size")
    current_era = 0  # the meter starts another at each sync and capture
    pool = pool  # module globals may be gone when __del__ runs at exit

    def __init__(self, base):
        self.live = False
        if base.dtype in _REFUSED_DTYPES:
            raise RuntimeError(f"{base.dtype} is not supported on hpu")
        self.base, self.size = base, base.untyped_storage().nbytes()
        self.acquire()
        self.number, self.era = self.pool.allocations, self.current_era
        self.deferred = ()  # the light ops that wrote it, until the meter charges them

    def acquire(self):
        if not self.live:
            self.pool.take(self.size)
            self.live = True

    @hide_from_dynamo
    def release(self):
        """Tensors over these bytes become unusable. A graph that recorded them still replays."""
        if self.live:
            self.live = False
            self.pool.give_back(self.size)

    __del__ = release
