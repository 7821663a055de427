"""Pools, their limits and their statistics."""

import operator
import sys
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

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
    `OutOfMemoryError`. A `sleepable` pool can give its memory back and keep its addresses.
    """

    def __init__(
        self,
        device: object,
        *,
        limit: int | None = None,
        cache_limit: int | None = None,
        sleepable: bool = False,
    ) -> None:
        where = as_device(device)
        self._limit = _byte_count(limit, "limit")
        cache_limit = _byte_count(cache_limit, "cache_limit")
        kept = _DEFAULT_CACHE_LIMITS[where.kind] if cache_limit is None else cache_limit
        source = (
            _sleepable_source(where, self._limit) if sleepable else _source_for(where, cache_limit)
        )
        super().__init__(where, source, self._limit, kept, sleepable)
        self._changing = threading.RLock()
        self._own_stream: object = None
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

    def sleep(self, *, keep: bool = True) -> None:
        """Waits for the whole device, and gives the pool's memory back to the system.

        With `keep`, the contents wait on the host. Otherwise they read as zeros after `wake`.
        """
        sleeping = self._sleeping()
        if keep and self.device.kind == "cpu":
            raise ValueError("a cpu pool has nowhere else to keep its contents; pass keep=False")
        with self._changing:
            if not self.asleep:
                self._free_lent_cache()
                sleeping.sleep(self, keep, self._stream())

    def wake(self) -> None:
        """Gets memory at the same addresses, so that views, exports and graphs work again."""
        sleeping = self._sleeping()
        with self._changing:
            if not self.asleep:
                return
            self._free_lent_cache()
            if sleeping.wake(self, self._stream()):
                return
            trim(self.device)
            if not sleeping.wake(self, self._stream()):
                from tenspan.cuda.devices import free_memory

                raise OutOfMemoryError(
                    f"cannot wake a pool of {in_units(self._reserved())}: {self.device} has "
                    f"{in_units(free_memory(self.device.index))} free; put another pool to sleep, "
                    "or call torch.cuda.empty_cache()"
                )

    def lend(self, framework: str) -> AbstractContextManager[None]:
        """Inside `with`, what `framework` allocates in this thread comes from the pool.

        It is `"torch"` or `"cupy"`. That covers a graph that is captured inside the block.
        """
        if framework not in ("torch", "cupy"):
            raise ValueError(f"a pool lends to 'torch' or 'cupy', not {framework!r}")
        if self.device.kind != "cuda":
            raise ValueError(f"only a pool on a GPU can lend, and this one is on {self.device}")
        self._require_awake()
        from tenspan.memory import arena, lending, lent_segments

        if framework == "cupy":
            return lending.to_cupy(self)
        with self._changing:
            if self._lender is None:
                own = getattr(self._source, "arena", None)
                lent_segments.Lender(self, own or arena.Arena(self.device))
        if self._limit is not None:
            self.trim()  # torch's requests cannot make room in the cache.
        return lending.to_torch(self)

    def _sleeping(self) -> Any:
        if not self._can_sleep:
            raise ValueError("this pool cannot sleep; make it with sleepable=True")
        from tenspan.memory import sleeping

        return sleeping

    def _stream(self) -> object:
        if self._own_stream is None and self.device.kind == "cuda":
            from tenspan.cuda.stream import Stream

            self._own_stream = Stream(self.device)
        return self._own_stream

    def _free_lent_cache(self) -> None:
        if self._lent and device_count():  # torch keeps what its tensors have dropped.
            sys.modules["torch"].cuda.empty_cache()

    def _reserved(self) -> int:
        return self._held + self._source.spare() + self._lent

    def _stats(self) -> MemoryStats:
        reserved = 0 if self.asleep else self._reserved()
        return MemoryStats(self._used + self._lent, reserved, self._peak)

    def _empty_cache(self) -> None:
        self._free_lent_cache()
        self._settle()
        self._evict(0)
        if self.device.kind == "cpu" or device_count():  # a forked child has no GPU
            self._source.trim()

    def _reclaim(self, size: int) -> None:
        if self._limit is None or self._used + self._lent + size <= self._limit:
            trim(self.device)
        else:  # other pools' caches are of no help, and a failure should cost them nothing
            collect(self.device)
            self._free_lent_cache()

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
        if self._can_sleep:
            raise ValueError("other processes' memory cannot sleep; share it from another pool")
        from tenspan.memory.sharing.segments import SharedOrigin  # off the start-up path

        return SharedOrigin(self, dtype)


def _sleepable_source(device: Device, limit: int | None) -> Source:
    if device.kind not in ("cpu", "cuda"):
        raise ValueError(f"only a cpu or cuda pool can be sleepable, not a {device} one")
    from tenspan.memory.sleeping import SleepableSource  # off the start-up path

    return SleepableSource(device, limit)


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
    segments = sys.modules.get("tenspan.memory.segments")
    if segments is not None and segments.has_orphans() and device_count():
        sys.modules["torch"].cuda.empty_cache()
    for reference in _pools.copy():
        if (pool := reference()) is not None and where in (None, pool.device):
            pool._empty_cache()


use_pool_class(Pool)
