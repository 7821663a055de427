"""DLPack's Python protocol, in both directions."""

from typing import Any

from tenspan._core.dlpack_in import from_capsule, holds_a_copy
from tenspan._core.dlpack_out import dlpack_device, to_capsule
from tenspan._core.driver import current_gpu, require_gpu
from tenspan._core.errors import DeviceError
from tenspan._core.frameworks import CUPY, TORCH, current_stream, frameworks_on
from tenspan._core.handle import Handle
from tenspan._core.ordering import export_to_stream, host_access, record_arrival, stream_for
from tenspan._core.stream import StreamRef
from tenspan._core.stream_choice import as_stream
from tenspan.ops.copy import converted

VERSION = (1, 3)
CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_NO_ORDERING, _LEGACY_STREAM = -1, 1
_KINDS = {CPU: "cpu", PINNED: "pinned", MANAGED: "managed"}
_REFUSALS = (TypeError, RuntimeError)  # what producers raise in place of BufferError

DLDevice = tuple[int, int]


def plain_device(t: Handle) -> DLDevice:
    """The tensor's device for consumers that know only the CPU and CUDA."""
    code, index = dlpack_device(t)
    if code == MANAGED:
        return CUDA, current_gpu()
    return (CPU, 0) if code == PINNED else (code, index)


def export(
    t: Handle,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: DLDevice | None = None,
    copy: bool | None = None,
    readonly_ok: bool = False,
    framework: int = 0,
) -> object:
    """`__dlpack__`, for a handle that no other thread can change.

    The protocol does not say who the consumer is. Unless `framework` does, it is inferred from the
    stream that was named.
    """
    own = dlpack_device(t)
    device = own if dl_device is None or dl_device == own else _available(dl_device)
    consumer = _consumer_stream(t, device, stream)
    if copy:
        t = converted(t, _device_name(device), stream=consumer)
    elif device != own and not _reaches(t, device):
        raise BufferError(
            f"DLPack device {device} cannot reach memory on {t.device}; pass copy=True for a copy"
        )
    versioned = max_version is not None and max_version[0] >= VERSION[0]
    if t.readonly and not versioned and not readonly_ok:
        raise BufferError(
            "a legacy DLPack capsule cannot say that this tensor is read-only; "
            "ask with max_version=(1, 0), or pass a copy()"
        )
    # A consumer that names no stream for managed memory may well read it on the host.
    on_host = device[0] in (CPU, PINNED) or (device[0] == MANAGED and stream is None)
    if on_host and stream != _NO_ORDERING:
        host_access(t, write=not t.readonly)
    if consumer is not None:
        export_to_stream(t, consumer, framework or _possible_consumers(consumer))
    else:
        t._storage.validate()
    return to_capsule(t, versioned, device, bool(copy))


def _possible_consumers(stream: StreamRef) -> int:
    """A capsule for the legacy stream is the protocol's default, which anyone may take."""
    return frameworks_on(stream) | (TORCH | CUPY if stream.handle == _LEGACY_STREAM else 0)


def _available(asked: DLDevice) -> DLDevice:
    code, index = device = int(asked[0]), int(asked[1])
    if code != CUDA and (code not in _KINDS or index != 0):
        raise BufferError(f"cannot export to DLPack device {device}; ask for the CPU or CUDA")
    if code != CPU:
        try:
            require_gpu(index)
        except DeviceError as error:
            raise BufferError(f"cannot export to DLPack device {device}: {error}") from None
    return device


def _reaches(t: Handle, device: DLDevice) -> bool:
    """Whether another device than its own can use the tensor's memory."""
    return t.device.kind in ("pinned", "managed") and device[0] in (CPU, CUDA)


def _device_name(device: DLDevice) -> str:
    return f"cuda:{device[1]}" if device[0] == CUDA else _KINDS[device[0]]


def _consumer_stream(t: Handle, device: DLDevice, handle: int | None) -> StreamRef | None:
    if device[0] == CPU and handle is not None:
        raise ValueError(f"stream={handle} makes no sense on the CPU; pass stream=None")
    if device[0] == CPU or handle == _NO_ORDERING:
        return None
    if handle == 0:
        raise ValueError("DLPack forbids stream=0; pass 1 for the legacy default stream")
    code, index = device if device[0] == CUDA else dlpack_device(t)
    stream = as_stream(handle or _LEGACY_STREAM, index if code == CUDA else -1)
    # CuPy destroys a stream with its object, which may be before the storage ends, so hold that.
    of_cupy = current_stream(CUPY, stream.device.index)
    return of_cupy if of_cupy is not None and of_cupy.handle == handle else stream


class Offer:
    """A tensor as one framework should see it: on `device`, and past the read-only check."""

    def __init__(self, t: Handle, device: DLDevice, framework: int = 0) -> None:
        self._tensor, self._device, self._framework = t, device, framework

    def __dlpack_device__(self) -> DLDevice:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        **ignored: object,
    ) -> object:
        return export(
            self._tensor,
            stream,
            max_version,
            self._device,
            readonly_ok=True,
            framework=self._framework,
        )


def from_producer(producer: Any, may_copy: bool, spec: object) -> Handle:
    """Imports through `__dlpack__`, which orders the producer's work before our stream's."""
    stream = None
    options: dict[str, object] = {}
    try:
        code, index = getattr(producer, "__dlpack_device__", lambda: (CPU, 0))()
    except _REFUSALS as error:
        raise _cannot_share(producer, error) from error
    if code in (CUDA, MANAGED):
        try:
            if spec is None and code == CUDA:
                require_gpu(index)  # torch would raise an error of its own when asked for a stream.
            stream = as_stream(spec, index if code == CUDA else -1)
        except DeviceError as error:
            raise _cannot_share(producer, error) from error
        if spec is None and stream._capturing:  # waiting for outside work would invalidate that
            stream = as_stream(_LEGACY_STREAM, stream.device.index)
        options["stream"] = stream.handle
    elif may_copy and code not in _KINDS:  # only the producer can read that device
        options = {"dl_device": (CPU, 0), "copy": True}
    try:
        try:
            capsule = producer.__dlpack__(max_version=VERSION, **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = producer.__dlpack__(**options)
    except _REFUSALS as error:
        raise _cannot_share(producer, error) from error
    if holds_a_copy(capsule) and not may_copy:
        raise BufferError(
            f"this {type(producer).__name__} gives a copy, not its memory; copy=True accepts that"
        )
    # ONNX Runtime's capsules do not hold the memory; their producer does.
    t = from_capsule(capsule, producer)
    if stream is not None:
        record_arrival(t, stream)
    return t


def _cannot_share(producer: object, error: Exception) -> BufferError:
    return BufferError(
        f"this {type(producer).__name__} cannot share its memory ({error}); "
        "convert it in its own library"
    )


def from_bare_capsule(capsule: object, spec: object) -> Handle:
    """A capsule names no stream, so the caller's stands for the producer's."""
    t = from_capsule(capsule)
    if t.device.kind != "cpu":
        record_arrival(t, stream_for(spec, t))
    return t
