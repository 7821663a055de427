"""Pools, their limits and their statistics."""

import operator
import weakref
from typing import NamedTuple

from tenspan._core.allocate import default_pool, use_pool_class
from tenspan._core.device import Device, as_device
from tenspan._core.driver import device_count
from tenspan._core.dtype import DType
from tenspan._core.errors import OutOfMemoryError
from tenspan._core.pool import BlockPool
from tenspan._core.retire import collect
from tenspan._core.source import HostSource, Source
from tenspan.memory.sizes import in_units

_DEFAULT_CACHE_LIMITS = {"cpu": 512 << 20, "pinned": 4 << 30, "managed": 1 << 30, "cuda": None}

# Not a weak container, which cannot be read while another thread adds to it. Holding each source
# keeps the cycle collector from finalising it before its pool has given the cache back.
_pools: "dict[weakref.ref[Pool], Source]" = {}


class MemoryStats(NamedTuple):
    """A pool's bytes: `used` by tensors, `reserved` from the system, and the `peak` of `used`."""

    used: int
    reserved: int
    peak: int


class Pool(BlockPool):
    """A separate pool of memory on `device`, for `empty(..., pool=)`.

    `limit` caps the bytes of its blocks, in use or cached. `cache_limit` caps those kept for reuse
    after their tensors have gone; 0 means no caching. Past `limit`, allocating raises
    `OutOfMemoryError`.
    """

    def __init__(
        self, device: object, *, limit: int | None = None, cache_limit: int | None = None
    ) -> None:
        where = as_device(device)
        self._limit = _byte_count(limit, "limit")
        cache_limit = _byte_count(cache_limit, "cache_limit")
        kept = _DEFAULT_CACHE_LIMITS[where.kind] if cache_limit is None else cache_limit
        super().__init__(where, _source_for(where, cache_limit), self._limit, kept)
        _pools[weakref.ref(self, _pools.pop)] = self._source

    def __repr__(self) -> str:
        return f"tenspan.Pool('{self.device}', limit={self._limit})"

    def stats(self) -> MemoryStats:
        """The pool's use now. Dropped memory counts as used until its GPU work has finished."""
        collect()
        if self._cache_limit == 0:
            self._settle()
        return self._stats()

    def trim(self) -> None:
        """Waits for dropped memory, and returns the cache to the system."""
        collect(self.device)
        self._empty_cache()

    def _stats(self) -> MemoryStats:
        return MemoryStats(self._used, self._held + self._source.spare(), self._peak)

    def _empty_cache(self) -> None:
        self._settle()
        self._evict(0)
        if self.device.kind == "cpu" or device_count():  # a forked child has no GPU
            self._source.trim()

    def _reclaim(self, size: int) -> None:
        if self._limit is None or self._used + size <= self._limit:
            trim(self.device)
        else:  # other pools' caches are of no help, and a failure should cost them nothing
            collect(self.device)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        stats = self._stats()
        usage = f"the pool uses {in_units(stats.used)} and reserves {in_units(stats.reserved)}"
        remedy = "drop or release() tensors, or ask for less"
        if self._limit is not None:
            usage += f", under a limit of {in_units(self._limit)}"
            remedy = "drop or release() tensors, or raise the limit"
        if self.device.kind == "cuda":
            from tenspan.cuda.devices import free_memory

            usage += f"; the GPU has {in_units(free_memory(self.device.index))} free"
        return OutOfMemoryError(
            f"cannot allocate {in_units(nbytes)} on {self.device}: {usage}; {remedy} "
            "(track_allocations() shows what is held)"
        )

    def _growing_in_place(self, dtype: DType, max_size: int) -> object:
        from tenspan.memory.growth import GrowthInPlace  # off the start-up path

        return GrowthInPlace(self, dtype, max_size)

    def _sharing(self, dtype: DType) -> object:
        from tenspan.memory.sharing.segments import SharedOrigin  # off the start-up path

        return SharedOrigin(self, dtype)


def _source_for(device: Device, cache_limit: int | None) -> Source:
    if device.kind == "cpu":
        return HostSource()
    from tenspan.memory.sources import source_for  # off the start-up path

    return source_for(device, cache_limit)


def _byte_count(value: int | None, name: str) -> int | None:
    if value is not None and not 0 <= operator.index(value) < 2**63:
        raise ValueError(f"{name}={value} must be a number of bytes, or None")
    return None if value is None else operator.index(value)


def memory_stats(device: object) -> MemoryStats:
    """The `MemoryStats` of the device's default pool. A `Pool` of your own has `stats()`."""
    stats: MemoryStats = default_pool(as_device(device)).stats()
    return stats


def trim(device: object = None) -> None:
    """Waits for dropped memory, and returns every pool's cache to the system.

    It covers one `device`, or by default all.
    """
    where: Device | None = None if device is None else as_device(device)
    collect(where or ...)
    for reference in _pools.copy():
        if (pool := reference()) is not None and where in (None, pool.device):
            pool._empty_cache()


use_pool_class(Pool)
