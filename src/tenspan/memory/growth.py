"""Growth at a fixed address: reserve every address at the start, and map pages as needed."""

import itertools
import threading

from tenspan._core.allocate import over_resource
from tenspan._core.driver import device_count, on_gpu
from tenspan._core.dtype import DType
from tenspan._core.errors import CapacityError, OutOfMemoryError
from tenspan._core.geometry import measure_shape
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan._core.retire import Resource
from tenspan._core.source import HostRange
from tenspan.cuda.extra import bindings, call, call_for_memory
from tenspan.cuda.virtual_memory import granule_of, memory_kind, read_write_access
from tenspan.memory.counted import Counted
from tenspan.memory.sizes import in_units, round_up
from tenspan.memory.sleeping import SleepableRange


class _GpuRange(Resource):
    """As `HostRange`, on a GPU."""

    def __init__(self, nbytes: int, gpu: int) -> None:
        self._gpu = gpu
        self._ends = [0]  # of each mapping
        self._lock = threading.RLock()
        self._kind, self._access = memory_kind(gpu), read_write_access(gpu)
        self.granule = granule_of(self._kind)
        self._size = round_up(nbytes, self.granule)
        with on_gpu(gpu):
            # Past the address space the driver's status varies, so any refusal means no room.
            status, address = bindings().cuMemAddressReserve(self._size, self.granule, 0, 0)
        self.address = 0 if int(status) else int(address)

    def cover(self, size: int) -> bool:
        with on_gpu(self._gpu), self._lock:
            mapped = self._ends[-1]
            if size > mapped and self._map(self.address + mapped, size - mapped):
                self._ends.append(size)
            return size <= self._ends[-1]

    def _map(self, start: int, size: int) -> bool:
        memory = call_for_memory("cuMemCreate", size, self._kind, 0)
        if memory is None:
            return False
        try:
            if not call_for_memory("cuMemMap", start, size, 0, memory, 0):
                return False
        finally:
            call("cuMemRelease", memory)  # the mapping holds it from here on
        if call_for_memory("cuMemSetAccess", start, size, [self._access], 1):
            return True
        call("cuMemUnmap", start, size)
        return False

    def release(self) -> int:
        if device_count():  # a forked child has no GPU memory to free
            with on_gpu(self._gpu):
                for start, stop in itertools.pairwise(self._ends):
                    call("cuMemUnmap", self.address + start, stop - start)
                call("cuMemAddressFree", self.address, self._size)
        return 0


def _reserve(pool: BlockPool, nbytes: int) -> Counted:
    device = pool.device
    pool._require_awake()
    addresses: SleepableRange | _GpuRange | HostRange
    if pool._can_sleep:
        addresses = SleepableRange(nbytes, pool._source)
    else:
        addresses = _GpuRange(nbytes, device.index) if device.kind == "cuda" else HostRange(nbytes)
    if addresses.address == 0:
        raise OutOfMemoryError(
            f"cannot reserve {in_units(nbytes)} of addresses on {device}; lower max_size"
        )
    return Counted(pool, addresses)


def _extend(reservation: Counted, nbytes: int) -> None:
    reservation.extend(nbytes, round_up(nbytes, reservation.memory.granule))


class GrowthInPlace:
    """How a tensor made with `max_size` gets its memory, at first and after a `release`."""

    grows_in_place = True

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
        reservation = _reserve(self._pool, max(self._bytes_for(self._max_size), 1))
        _extend(reservation, nbytes)
        t: Handle = over_resource(
            reservation, self._pool.device, reservation.address, shape, self._dtype, capacity
        )
        reservation.guard(t._storage)
        return t

    def grow(self, t: Handle, shape: tuple[int, ...], size: int) -> None:
        storage = t._storage
        if isinstance(reservation := storage.resource, Counted):
            _extend(reservation, self._bytes_for(size))
            if t._set_shape(shape, storage):
                return
        t._adopt(self.allocate(shape, size))
