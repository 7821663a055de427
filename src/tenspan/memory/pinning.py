"""Page-locking host memory that already exists."""

from dataclasses import dataclass

from tenspan._core.device import as_device, device_of
from tenspan._core.driver import check, current_gpu, device_count, on_gpu
from tenspan._core.errors import DeviceError, OutOfMemoryError
from tenspan._core.guard import Guard
from tenspan._core.handle import Handle
from tenspan._core.retire import Resource, collect
from tenspan._core.storage import use_lock_finder
from tenspan.cuda.extra import FOR_EVERY_GPU, OUT_OF_MEMORY, bindings, call
from tenspan.memory.aliases import relabel, storage_over
from tenspan.memory.sizes import in_units
from tenspan.memory.sources import can_lock_in_place

_READ_ONLY = 8
_ALREADY_LOCKED = 712


class PageLock:
    """The driver's lock on a range of addresses, until `end`."""

    def __init__(self, start: int, size: int, readonly: bool = False) -> None:
        self.start, self.stop, self._gpu = start, start + size, current_gpu()
        if not can_lock_in_place(self._gpu):
            raise BufferError(
                "this GPU cannot use memory locked in place; copy it with to('pinned')"
            )
        register = bindings().cuMemHostRegister
        with on_gpu(self._gpu):
            status = int(register(start, size, FOR_EVERY_GPU)[0])
            # Second, since few systems offer it and most read-only tensors have writable pages.
            if readonly and status not in (0, OUT_OF_MEMORY, _ALREADY_LOCKED):
                status = int(register(start, size, FOR_EVERY_GPU | _READ_ONLY)[0])
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(f"cannot page-lock {in_units(size)}; trim() or lock less")
        if status == _ALREADY_LOCKED:
            raise BufferError(
                f"part of the {in_units(size)} at {start:#x} is page-locked already, and locks "
                "cannot overlap; pin the whole once, and take views of that"
            )
        try:
            check(status, "cuMemHostRegister")
        except DeviceError as error:
            raise BufferError(
                f"cannot page-lock the {in_units(size)} at {start:#x} ({error}), as happens with "
                "mapped files; copy it with to('pinned')"
            ) from error

    def end(self) -> None:
        if device_count():  # a forked child inherits no locks
            with on_gpu(self._gpu):
                call("cuMemHostUnregister", self.start)


@dataclass(eq=False)
class _Pinned:
    lock: PageLock
    memory: Handle  # must outlast the lock, whichever view goes last
    views: int = 0


_pinned: list[_Pinned] = []
_guard = Guard()


class _Use(Resource):
    def __init__(self, pinned: _Pinned) -> None:
        self._pinned = pinned
        pinned.views += 1

    def release(self) -> int:
        with _guard.lock:
            self._pinned.views -= 1
            if self._pinned.views == 0:
                _pinned.remove(self._pinned)
                self._pinned.lock.end()
        return 0


def _use_of_lock(start: int, stop: int) -> _Use | None:
    with _guard.lock:
        for known in _pinned[:]:
            if known.views and known.lock.start <= start and stop <= known.lock.stop:
                use = _Use(known)
                if known in _pinned:  # else a finaliser has just dropped its last view
                    return use
    return None


def _holder_of_lock(address: int) -> object:
    use = _use_of_lock(address, address + 1)
    return use and storage_over(use, as_device("pinned"))


use_lock_finder(_holder_of_lock)


def pin(t: Handle) -> Handle:
    device = as_device("pinned")
    if t.device.kind not in ("cpu", "pinned"):
        raise ValueError(f"pin takes host memory, not {t.device}; copy it with to('pinned')")
    t._storage.validate()
    if getattr(t._storage.resource, "can_sleep", False):
        raise ValueError("a sleepable pool gives its pages back, so they cannot be locked; copy it")
    if t.size == 0:
        return relabel(t, device, None)
    start, stop = t._span
    collect()  # a lock whose views have all gone may be in the way
    with _guard.lock:
        if use := _use_of_lock(start, stop):
            return relabel(t, device, use)
        if t.device == device and device_of(start) == device:
            return t
        pinned = _Pinned(PageLock(start, stop - start, t.readonly), t)
        _pinned.append(pinned)
        return relabel(t, device, _Use(pinned))
