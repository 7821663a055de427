"""The public tensor. Its rarer methods import their work on first use, to keep start-up quick."""

from typing import TYPE_CHECKING, Any, Self, TextIO, cast

from tenspan._core import dlpack_out
from tenspan._core.allocate import empty
from tenspan._core.device import host_may_touch_managed
from tenspan._core.dlpack_table import EXCHANGE_TABLE
from tenspan._core.dtype import as_dtype
from tenspan._core.failing import drops_views_on_error
from tenspan._core.geometry import measure_shape
from tenspan._core.handle import Handle
from tenspan._core.ordering import record_use
from tenspan._core.recycling import use_tensor_class
from tenspan._core.stream_choice import as_stream
from tenspan.interop import cuda_array, dlpack, values, with_numpy, with_torch
from tenspan.interop.intake import operand
from tenspan.interop.with_cupy import to_cupy
from tenspan.interop.with_jax import to_jax
from tenspan.methods import converting, printing, writing
from tenspan.ops.copy import copy_into
from tenspan.ops.resize import resize

if TYPE_CHECKING:
    import cupy
    import jax
    import paddle


class Tensor(Handle):
    """Typed memory on the CPU or a GPU, with a shape and strides.

    Make one with `empty`, `zeros`, `full`, `asarray` or `from_blob`. Every view and export keeps
    the memory alive. A `stream` argument says where GPU work is queued. By default that is the
    current stream of the framework whose memory the call touches, or else torch's.

    `t[key]` is a view, by NumPy's basic indexing, and `t[key] = value` writes to it, broadcasting.
    `len` and iteration go along the first axis. `t ** exponent` is `pow`, and leaving `with t:`
    calls `release`. A tensor speaks DLPack, the CUDA Array Interface, the buffer protocol,
    `__array__` and pickle.
    """

    __slots__ = ()
    __module__ = "tenspan"

    # Reading

    @drops_views_on_error
    def item(self) -> Any:
        """The only element, as a Python number."""
        return values.item(self._snapshot())

    @drops_views_on_error
    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return values.on_host(self._snapshot()).tolist()

    @drops_views_on_error
    def dump(self, file: TextIO | None = None) -> None:
        """Prints the shape, then every row in full, to `file` or the standard output."""
        printing.dump(self._snapshot(), file)

    @drops_views_on_error
    def __repr__(self) -> str:
        return printing.summary(self._snapshot(), type(self).__name__)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    @drops_views_on_error
    def __contains__(self, value: object) -> bool:
        return value in values.on_host(self._snapshot())

    # Writing

    __setitem__ = writing.set_items
    fill = writing.fill
    copy_from = writing.copy_from

    # Converting

    to = converting.to
    astype = converting.astype
    contiguous = converting.contiguous
    copy = converting.copy

    @drops_views_on_error
    def to_layout(self, layout: str, *, stream: object = None) -> "Tensor":
        """A contiguous copy with its axes permuted to `layout`, for rank 4 or 5."""
        from tenspan.ops.layout import to_layout

        return cast("Tensor", to_layout(self._snapshot(), layout, stream))

    __pow__ = converting.raised

    # Lifetime

    @drops_views_on_error
    def resize(self, shape: object, *, stream: object = None) -> None:
        """Changes a contiguous tensor's shape in place, keeping its elements in flat order.

        Past `capacity`, a tensor made with `max_size` grows where it is. Any other that tenspan
        allocated moves (`BufferError` while a view or export lives); the rest raise
        `CapacityError`.
        """
        resize(self, shape, stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def record_use(self, stream: object) -> None:
        """Counts what `stream` has queued so far as a write, for work that tenspan cannot see."""
        device = self.device
        record_use(self, as_stream(stream, device.index if device.kind == "cuda" else -1))

    # Handing out

    to_numpy = with_numpy.to_numpy
    to_torch = with_torch.to_torch

    @drops_views_on_error
    def to_cupy(
        self, *, copy: bool = False, readonly_ok: bool = False, stream: object = None
    ) -> "cupy.ndarray":
        """A CuPy array on the same memory, or a `BufferError`. Options are as for `to_torch`."""
        return to_cupy(self, copy, readonly_ok, stream)

    @drops_views_on_error
    def to_jax(
        self, *, copy: bool = False, readonly_ok: bool = False, stream: object = None
    ) -> "jax.Array":
        """A JAX array on the same memory, or a `BufferError`. Options are as for `to_torch`."""
        return to_jax(self, copy, readonly_ok, stream)

    @drops_views_on_error
    def to_paddle(
        self, *, copy: bool = False, readonly_ok: bool = False, stream: object = None
    ) -> "paddle.Tensor":
        """A Paddle tensor on the same memory, or a `BufferError`. Options are as for `to_torch`."""
        from tenspan.interop.with_paddle import to_paddle

        return to_paddle(self, copy, readonly_ok, stream)

    def __release_buffer__(self, buffer: memoryview, /) -> None:
        buffer.release()  # Python's default refuses it, since its object is the export

    __array__ = with_numpy.as_array
    __dlpack_c_exchange_api__ = EXCHANGE_TABLE

    @drops_views_on_error
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self._snapshot(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_out.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_array.describe(self)

    @drops_views_on_error
    def __reduce__(self) -> tuple[object, ...]:
        t = self._snapshot()
        raw = empty(t.nbytes, "uint8")
        memoryview(raw)[-1:] = bytes(min(t.nbytes, 1))  # an odd 4-bit tensor leaves half of it
        copy_into(raw.view(t.dtype)[: t.size].reshape(t.shape), t)
        return _unpickle, (bytes(memoryview(raw)), t.shape, t.dtype.name, str(t.device), t.layout)


def _unpickle(raw: bytes, shape: tuple[int, ...], dtype: str, device: str, layout: str) -> Handle:
    """Stored pickles name this function and its arguments, so neither may change."""
    if len(raw) != measure_shape(shape, as_dtype(dtype).bits)[2]:
        raise ValueError(f"damaged pickle: {len(raw)} bytes cannot be shape {shape} of {dtype}")
    if device == "managed" and not host_may_touch_managed():
        device = "pinned"  # which both processors can reach too
    t = empty(shape, dtype, device=device)
    copy_into(t, operand(raw).view(dtype)[: t.size].reshape(shape))
    t._set_layout(layout)
    return t


class TorchView(Tensor):
    """A tensor tied to the contiguous torch tensor `x`: `resize` reshapes `x` too.

    Past the capacity it gives `x` a new, larger storage with the old elements, if torch owns the
    memory.
    """

    __slots__ = ("_offset", "_source")
    __module__ = "tenspan"

    def __init__(self, x: Any) -> None:
        if hasattr(self, "_source"):  # a call in progress relies on the dtype
            raise TypeError("this TorchView is tied already; make a new one")
        if not with_torch.is_torch_tensor(x):
            raise TypeError(f"TorchView takes a torch tensor, not a {type(x).__name__}")
        imported = with_torch.from_torch(x)
        if not imported.is_contiguous:
            raise ValueError(
                f"TorchView needs a contiguous tensor, not strides {imported.strides}; "
                "use asarray, or x.contiguous()"
            )
        self._source: Any = x
        self._offset: int = x.storage_offset()
        self._adopt(imported)

    @drops_views_on_error
    def resize(self, shape: object, *, stream: object = None) -> None:
        """Resizes this tensor and the torch tensor together."""
        source = self._source
        if source is None:
            super().resize(shape, stream=stream)
        else:
            from tenspan.interop.torch_resize import resize_both

            self._offset = resize_both(self, source, self._offset, shape, stream)

    def release(self) -> None:
        """Releases the torch tensor, which stays as it is."""
        self._source = None
        super().release()


use_tensor_class(Tensor)
