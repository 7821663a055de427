"""Growth at a fixed address: reserve every address at the start, and map pages as needed."""

import mmap
import threading

from tenspan._core.allocate import over_resource
from tenspan._core.driver import device_count, on_gpu
from tenspan._core.dtype import DType
from tenspan._core.errors import CapacityError, OutOfMemoryError
from tenspan._core.geometry import measure_shape
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan._core.retire import Resource
from tenspan._core.source import commit_pages, map_pages, unmap_pages
from tenspan.cuda.extra import bindings, call, call_for_memory
from tenspan.cuda.virtual_memory import granule_of, memory_kind, read_write_access
from tenspan.memory.accounting import obtain_counted
from tenspan.memory.sizes import in_units, round_up


class _HostRange:
    granule = mmap.PAGESIZE

    def __init__(self, nbytes: int) -> None:
        self._size = round_up(nbytes, self.granule)
        self.address = map_pages(self._size, usable=False)

    def map(self, offset: int, size: int) -> bool:
        return commit_pages(self.address + offset, size)

    def free(self) -> None:
        unmap_pages(self.address, self._size)


class _GpuRange:
    def __init__(self, nbytes: int, gpu: int) -> None:
        self._gpu = gpu
        self._mappings: list[tuple[int, int]] = []
        self._kind, self._access = memory_kind(gpu), read_write_access(gpu)
        self.granule = granule_of(self._kind)
        self._size = round_up(nbytes, self.granule)
        with on_gpu(gpu):
            # Past the address space the driver's status varies, so any refusal means no room.
            status, address = bindings().cuMemAddressReserve(self._size, 0, 0, 0)
        self.address = 0 if int(status) else int(address)

    def map(self, offset: int, size: int) -> bool:
        start = self.address + offset
        with on_gpu(self._gpu):
            memory = call_for_memory("cuMemCreate", size, self._kind, 0)
            if memory is None:
                return False
            try:
                call("cuMemMap", start, size, 0, memory, 0)
            finally:
                call("cuMemRelease", memory)  # the mapping holds it from here on
            if not call_for_memory("cuMemSetAccess", start, size, [self._access], 1):
                call("cuMemUnmap", start, size)
                return False
        self._mappings.append((start, size))
        return True

    def free(self) -> None:
        if device_count() == 0:  # a forked child has no GPU memory to free
            return
        with on_gpu(self._gpu):
            for start, size in self._mappings:
                call("cuMemUnmap", start, size)
            call("cuMemAddressFree", self.address, self._size)


class Reservation(Resource):
    """Reserved addresses, whose mapped start counts in a pool's accounts."""

    def __init__(self, pool: BlockPool, most_bytes: int) -> None:
        self.requested = self._mapped = 0
        self._pool = pool
        self._lock = threading.RLock()
        nbytes = max(most_bytes, 1)
        is_gpu = pool.device.kind == "cuda"
        self._range = _GpuRange(nbytes, pool.device.index) if is_gpu else _HostRange(nbytes)
        self.address = self._range.address
        self.zeroed = not is_gpu
        if self.address == 0:
            raise OutOfMemoryError(
                f"cannot reserve {in_units(nbytes)} of addresses on {pool.device}; lower max_size"
            )

    def extend(self, nbytes: int) -> None:
        with self._lock:
            missing = round_up(nbytes, self._range.granule) - self._mapped
            if missing > 0:
                if not obtain_counted(self._pool, missing, lambda: self._map(missing)):
                    raise self._pool._out_of_memory(nbytes - self.requested)
                self._mapped += missing
            self._pool._count_use(max(nbytes - self.requested, 0))
            self.requested = max(nbytes, self.requested)

    def _map(self, size: int) -> bool | None:
        return self._range.map(self._mapped, size) or None

    def release(self) -> int:
        self._pool._count_use(-self.requested)
        self._pool._unreserve(self._mapped)
        self._range.free()
        return 0


class GrowthInPlace:
    """How a tensor made with `max_size` gets its memory, at first and after a `release`."""

    def __init__(self, pool: BlockPool, dtype: DType, max_size: int) -> None:
        if pool.device.kind not in ("cpu", "cuda"):
            raise ValueError(
                f"max_size works for cpu and cuda memory, not {pool.device}; use capacity instead"
            )
        self._pool, self._dtype, self._max_size = pool, dtype, max_size

    def _bytes_for(self, size: int) -> int:
        if size > self._max_size:
            raise CapacityError(
                f"cannot grow to {size} elements, past max_size={self._max_size}; "
                "make the tensor with a larger max_size, which costs only addresses"
            )
        return measure_shape(size, self._dtype.bits)[2]

    def allocate(self, shape: tuple[int, ...], capacity: int) -> Handle:
        nbytes = self._bytes_for(capacity)
        reservation = Reservation(self._pool, self._bytes_for(self._max_size))
        try:
            reservation.extend(nbytes)
        except BaseException:
            reservation.release()
            raise
        return over_resource(
            reservation, self._pool.device, reservation.address, shape, self._dtype, capacity
        )

    def grow(self, t: Handle, shape: tuple[int, ...], size: int) -> None:
        storage = t._storage
        if isinstance(reservation := storage._resource, Reservation):
            reservation.extend(self._bytes_for(size))
            if t._set_shape(shape, storage):
                return
        t._adopt(self.allocate(shape, size))
