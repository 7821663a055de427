"""The memory behind `shared=True`.

A segment has no name in any file system. It lasts while a process maps it or holds its descriptor,
so it outlives a killed exporter, and the last process to go leaves nothing behind.
"""

import errno
import mmap
import os
import weakref

from tenspan._core.allocate import over_resource
from tenspan._core.driver import on_gpu
from tenspan._core.dtype import DType
from tenspan._core.geometry import measure_shape
from tenspan._core.handle import Handle
from tenspan._core.pool import BlockPool
from tenspan._core.retire import Resource, collect
from tenspan._core.storage import Storage
from tenspan.cuda.extra import call_for_memory
from tenspan.cuda.virtual_memory import granule_of, memory_kind
from tenspan.memory.counted import Counted
from tenspan.memory.shared_pages import MemoryFile
from tenspan.memory.sharing.mappings import GpuMapping, HostMapping, descriptor_handles
from tenspan.memory.sizes import available_host_memory, round_up

_storages: "weakref.WeakValueDictionary[str, Storage]" = weakref.WeakValueDictionary()


class _HostMemory(Resource):
    granule = mmap.PAGESIZE

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._mapping: HostMapping | None = None

    def cover(self, size: int) -> bool:
        try:
            # The system grants any size, and kills the process that touches more than there is.
            if size >= available_host_memory():
                return False
            file = MemoryFile()
        except OSError as error:
            if error.errno == errno.EMFILE:
                error.strerror = (
                    "too many open files, and each shared allocation keeps one; "
                    "share views of one large allocation, or raise ulimit -n"
                )
            raise
        os.ftruncate(file.descriptor, size)
        file.forbid_shrinking()
        mapping = HostMapping(file.descriptor, size, writable=True)
        if self._pinned:
            mapping.pin(is_new=True)
        self._file, self._mapping, self.address = file, mapping, mapping.address
        return True

    def new_descriptor(self) -> int:
        return os.dup(self._file.descriptor)

    def release(self) -> int:
        return 0 if self._mapping is None else self._mapping.release()


class _GpuMemory(Resource):
    def __init__(self, gpu: int) -> None:
        self._gpu, self._kind = gpu, memory_kind(gpu)
        self._kind.requestedHandleTypes = descriptor_handles()
        self.granule = granule_of(self._kind)
        self._mapping: GpuMapping | None = None

    def cover(self, size: int) -> bool:
        with on_gpu(self._gpu):
            memory = call_for_memory("cuMemCreate", size, self._kind, 0)
        if memory is None:
            return False
        self._mapping = GpuMapping(memory, size, self._gpu)
        self.address, self.new_descriptor = self._mapping.address, self._mapping.new_descriptor
        return True

    def release(self) -> int:
        return 0 if self._mapping is None else self._mapping.release()


class Segment(Counted):
    """It counts in a pool's accounts, but is never reused: another process may still map it."""

    def __init__(self, pool: BlockPool, nbytes: int) -> None:
        kind = pool.device.kind
        memory = _GpuMemory(pool.device.index) if kind == "cuda" else _HostMemory(kind == "pinned")
        super().__init__(pool, memory)
        self.name = os.urandom(16).hex()
        collect()
        self.extend(nbytes, round_up(max(nbytes, 1), memory.granule))

    def new_descriptor(self) -> int:
        """For another process. The caller closes it."""
        return int(self.memory.new_descriptor())


def _allocate(pool: BlockPool, shape: tuple[int, ...], dtype: DType, capacity: int) -> Handle:
    if pool.device.kind == "managed":
        raise ValueError("the driver cannot share managed memory; use 'cuda' or 'pinned'")
    segment = Segment(pool, measure_shape(capacity, dtype.bits)[2])
    t = over_resource(segment, pool.device, segment.address, shape, dtype, capacity)
    _storages[segment.name] = t._storage
    return t


def storage_named(name: str) -> Storage | None:
    return _storages.get(name)


def storage_around(t: Handle) -> Storage | None:
    """The storage of the segment that `t` lies in, even if `t` came through another library."""
    if isinstance(t._storage.resource, Segment):
        return t._storage
    start, stop = t._span
    for reference in _storages.valuerefs():
        if (storage := reference()) is not None:
            segment = storage.resource
            if segment.address <= start and stop <= segment.address + segment.size:
                return storage
    return None


class SharedOrigin:
    """How a tensor made with `shared=True` gets memory: at first, and when `resize` moves it."""

    grows_in_place = False

    def __init__(self, pool: BlockPool, dtype: DType) -> None:
        self._pool, self._dtype = pool, dtype

    def allocate(self, shape: tuple[int, ...], capacity: int) -> Handle:
        return _allocate(self._pool, shape, self._dtype, capacity)
