"""One process's mapping of memory that others map too, for each kind of memory."""

import contextlib
import ctypes
import functools
from typing import Any

from tenspan._core.driver import device_count, on_gpu
from tenspan._core.errors import DeviceError, OutOfMemoryError
from tenspan._core.retire import Resource
from tenspan._core.threads import touch_pages
from tenspan.cuda.extra import bindings, call, call_for_memory
from tenspan.cuda.virtual_memory import granule_of, memory_kind, read_write_access
from tenspan.memory.pinning import PageLock
from tenspan.memory.shared_pages import SharedPages
from tenspan.memory.sizes import in_units

_IPC_HANDLE_BYTES = 64
_LAZY_PEER_ACCESS = 1


def _no_room(size: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"cannot map {in_units(size)} of shared memory; drop tensors")


class Mapping(Resource):
    address: int


class HostMapping(Mapping):
    """It needs the descriptor only while it is made."""

    def __init__(self, descriptor: int, size: int, writable: bool) -> None:
        self._size = size
        self._lock: PageLock | None = None
        self._pages = SharedPages(descriptor, size, writable)
        self.address = self._pages.address
        if self.address == 0:
            raise _no_room(size)

    def pin(self, is_new: bool) -> None:
        """A failure ends the mapping."""
        try:
            if is_new:
                touch_pages(self.address, self._size)
            self._pages.locked = True
            self._lock = PageLock(self.address, self._size)
        except BaseException:
            self.release()
            raise

    def release(self) -> int:
        if self._lock is not None:
            self._lock.end()
        self._pages.unmap()
        return 0


class GpuMapping(Mapping):
    """Takes over `memory`, a handle from `cuMemCreate` or from a descriptor."""

    def __init__(self, memory: object, size: int, gpu: int) -> None:
        # Read-only offers too: a stray write would fault, and cost the process its whole context.
        access = read_write_access(gpu)
        self._memory, self._gpu = memory, gpu
        with on_gpu(gpu), contextlib.ExitStack() as undo:
            undo.callback(call, "cuMemRelease", memory)
            granule = granule_of(memory_kind(gpu))
            if (address := call_for_memory("cuMemAddressReserve", size, granule, 0, 0)) is None:
                raise _no_room(size)
            self.address = int(address)
            undo.callback(call, "cuMemAddressFree", self.address, size)
            if call_for_memory("cuMemMap", self.address, size, 0, memory, 0) is None:
                raise _no_room(size)
            undo.callback(call, "cuMemUnmap", self.address, size)
            call("cuMemSetAccess", self.address, size, [access], 1)
            self._undo = undo.pop_all()

    @classmethod
    def from_descriptor(cls, descriptor: int, size: int, gpu: int) -> "GpuMapping":
        with on_gpu(gpu):
            memory = call("cuMemImportFromShareableHandle", descriptor, descriptor_handles())
        return cls(memory, size, gpu)

    def new_descriptor(self) -> int:
        with on_gpu(self._gpu):
            return int(call("cuMemExportToShareableHandle", self._memory, descriptor_handles(), 0))

    def release(self) -> int:
        if device_count():  # a forked child has no GPU memory to free
            with on_gpu(self._gpu):
                self._undo.close()
        return 0


def descriptor_handles() -> Any:
    return bindings().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class ForeignMapping(Mapping):
    """Another process's `cudaMalloc` allocation, from what `name_foreign` gave there."""

    def __init__(self, name: bytes, gpu: int) -> None:
        handle = bindings().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), name.ljust(_IPC_HANDLE_BYTES), _IPC_HANDLE_BYTES)
        self._gpu = gpu
        with on_gpu(gpu):
            self.address = int(call("cuIpcOpenMemHandle", handle, _LAZY_PEER_ACCESS))

    def release(self) -> int:
        # The driver may refuse once the exporter has gone, and then so has the memory.
        with contextlib.suppress(DeviceError), on_gpu(self._gpu):
            call("cuIpcCloseMemHandle", self.address)
        return 0


def name_foreign(address: int, gpu: int) -> tuple[bytes, int]:
    """The driver's name for the allocation around `address`, and its start."""
    with on_gpu(gpu):
        start = int(call("cuMemGetAddressRange", address))
        handle = call("cuIpcGetMemHandle", start)
    return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES), start


@functools.cache
def gpu_uuid(gpu: int) -> bytes:
    """Unlike its index, this is the same in every process."""
    # In CUDA 12, only the second version tells the MIG instances of one card apart.
    name = "cuDeviceGetUuid_v2" if hasattr(bindings(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    return bytes(call(name, gpu).bytes)
