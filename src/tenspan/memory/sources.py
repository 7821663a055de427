"""Where pinned, managed and GPU pools get their memory."""

import weakref
from typing import Any

from tenspan._core.device import Device
from tenspan._core.driver import current_gpu, device_count, on_gpu
from tenspan._core.source import DriverPoolSource, Source, map_pages, unmap_pages
from tenspan._core.threads import touch_pages
from tenspan.cuda.devices import attribute, location
from tenspan.cuda.extra import FOR_EVERY_GPU, bindings, call, call_for_memory
from tenspan.cuda.stream import Stream
from tenspan.memory.sizes import available_host_memory

_ATTACH_GLOBAL = 1
_UNLIMITED = 2**64 - 1


def can_lock_in_place(gpu: int) -> bool:
    """Whether kernels may use the host's address of memory that was locked after its allocation."""
    return bool(attribute(gpu, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))


class PinnedSource(Source):
    """Large blocks are faulted in by many threads, then locked: the driver would use one."""

    def __init__(self) -> None:
        self.release_waits = True
        self._gpu = current_gpu()
        if can_lock_in_place(self._gpu):
            self.zeroed_from = 2 << 20

    def obtain(self, size: int) -> int:
        with on_gpu(self._gpu):
            if size < self.zeroed_from:
                return int(call_for_memory("cuMemHostAlloc", size, FOR_EVERY_GPU) or 0)
            # Touching more than there is would have the kernel kill the process.
            address = map_pages(size) if size < available_host_memory() else 0
            if address == 0:
                return 0
            locked = False
            try:
                touch_pages(address, size)
                locked = call_for_memory("cuMemHostRegister", address, size, FOR_EVERY_GPU)
            finally:
                if not locked:
                    unmap_pages(address, size)
            return address if locked else 0

    def release(self, address: int, size: int) -> int:
        with on_gpu(self._gpu):
            if size < self.zeroed_from:
                call("cuMemFreeHost", address)
            else:
                call("cuMemHostUnregister", address)
                unmap_pages(address, size)
        return 0


class PlainGpuSource(Source):
    """`cuMemAlloc`, for a driver without memory pools, such as that of a fractional vGPU."""

    def __init__(self, gpu: int) -> None:
        self.release_waits = True
        self.alignment = 256
        self._gpu = gpu

    def obtain(self, size: int) -> int:
        with on_gpu(self._gpu):
            return int(call_for_memory("cuMemAlloc", size) or 0)

    def release(self, address: int, size: int) -> int:
        with on_gpu(self._gpu):
            call("cuMemFree", address)
        return 0


class ManagedSource(PlainGpuSource):
    def obtain(self, size: int) -> int:
        with on_gpu(self._gpu):
            # The driver would accept any size, and fail only when the pages are touched.
            if size > call("cuMemGetInfo") + available_host_memory():
                return 0
            return int(call_for_memory("cuMemAllocManaged", size, _ATTACH_GLOBAL) or 0)


class GpuSource(DriverPoolSource):
    """A driver pool of its own, which keeps freed memory unless told otherwise."""

    def __init__(self, device: Device, keeps_freed: bool) -> None:
        driver = bindings()
        options = driver.CUmemPoolProps()
        options.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        options.location = location(device.index)
        self._stream = Stream(device)
        self._keeps_freed = keeps_freed
        with on_gpu(device.index):
            self._pool = call("cuMemPoolCreate", options)
            weakref.finalize(self, _destroy_pool, device.index, self._pool).atexit = False
            # By default the pool would give everything back at each synchronisation.
            threshold = _pool_attribute("RELEASE_THRESHOLD")
            call("cuMemPoolSetAttribute", self._pool, threshold, driver.cuuint64_t(_UNLIMITED))
        super().__init__(int(self._pool), self._stream)

    def release(self, address: int, size: int) -> int:
        super().release(address, size)
        if not self._keeps_freed:
            self.trim()
        return 0

    def spare(self) -> int:
        with on_gpu(self._stream.device.index):
            reserved = _pool_attribute("RESERVED_MEM_CURRENT")
            return int(call("cuMemPoolGetAttribute", self._pool, reserved)) - self.given_out

    def trim(self) -> None:
        with on_gpu(self._stream.device.index):
            call("cuStreamSynchronize", self._stream.handle)  # it holds only frees
            call("cuMemPoolTrimTo", self._pool, 0)


def _pool_attribute(name: str) -> Any:
    return getattr(bindings().CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")


def _destroy_pool(gpu: int, pool: object) -> None:
    if device_count():  # a forked child has no GPU
        with on_gpu(gpu):
            call("cuMemPoolDestroy", pool)


def source_for(device: Device, cache_limit: int | None) -> Source:
    if device.kind != "cuda":
        return PinnedSource() if device.kind == "pinned" else ManagedSource(current_gpu())
    if attribute(device.index, "MEMORY_POOLS_SUPPORTED"):
        return GpuSource(device, keeps_freed=cache_limit is None)
    return PlainGpuSource(device.index)
