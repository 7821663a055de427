"""The memory behind `shared=True`.

A segment has no name in any file system. It lasts while a process maps it or holds its descriptor,
so it outlives a killed exporter, and the last process to go leaves nothing behind.
"""

import errno
import fcntl
import mmap
import os
import weakref
from typing import Any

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
from tenspan.memory.accounting import obtain_counted
from tenspan.memory.sharing.mappings import GpuMapping, HostMapping, descriptor_handles
from tenspan.memory.sizes import round_up
from tenspan.memory.sources import available_host_memory

_storages: "weakref.WeakValueDictionary[str, Storage]" = weakref.WeakValueDictionary()


class Segment(Resource):
    """It counts in a pool's accounts, but is never reused: another process may still map it."""

    def __init__(self, pool: BlockPool, nbytes: int) -> None:
        self.name = os.urandom(16).hex()
        self.requested, self.zeroed = nbytes, pool.device.kind != "cuda"
        self._pool, self._descriptor = pool, -1
        self.size = round_up(max(nbytes, 1), self._granule())
        collect()
        mapping = obtain_counted(pool, self.size, self._obtain)
        if mapping is None:
            raise pool._out_of_memory(nbytes)
        self._mapping, self.address = mapping, mapping.address
        pool._count_use(nbytes)

    def new_descriptor(self) -> int:
        """For another process. The caller closes it."""
        if isinstance(self._mapping, GpuMapping):
            return self._mapping.new_descriptor()
        return os.dup(self._descriptor)

    def release(self) -> int:
        self._pool._count_use(-self.requested)
        self._pool._unreserve(self.size)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        return self._mapping.release()

    def _granule(self) -> int:
        return granule_of(self._gpu_kind()) if self._pool.device.kind == "cuda" else mmap.PAGESIZE

    def _gpu_kind(self) -> Any:
        kind = memory_kind(self._pool.device.index)
        kind.requestedHandleTypes = descriptor_handles()
        return kind

    def _obtain(self) -> HostMapping | GpuMapping | None:
        return self._on_gpu() if self._pool.device.kind == "cuda" else self._on_host()

    def _on_gpu(self) -> GpuMapping | None:
        gpu = self._pool.device.index
        with on_gpu(gpu):
            memory = call_for_memory("cuMemCreate", self.size, self._gpu_kind(), 0)
        return None if memory is None else GpuMapping(memory, self.size, gpu)

    def _on_host(self) -> HostMapping | None:
        try:
            # The system grants any size, and kills the process that touches more than there is.
            if self.size >= available_host_memory():
                return None
            descriptor = os.memfd_create("tenspan", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        except OSError as error:
            if error.errno == errno.EMFILE:
                error.strerror = (
                    "too many open files, and each shared allocation keeps one; "
                    "share views of one large allocation, or raise ulimit -n"
                )
            raise
        try:
            os.ftruncate(descriptor, self.size)
            # A process that shortened it would crash all the others.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
            mapping = HostMapping(descriptor, self.size, writable=True)
            if self._pool.device.kind == "pinned":
                mapping.pin(is_new=True)
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        return mapping


def allocate(pool: BlockPool, shape: tuple[int, ...], dtype: DType, capacity: int) -> Handle:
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
    if isinstance(t._storage._resource, Segment):
        return t._storage
    start, stop = t._span
    for reference in _storages.valuerefs():
        if (storage := reference()) is not None:
            segment = storage._resource
            if segment.address <= start and stop <= segment.address + segment.size:
                return storage
    return None
