"""Handing memory out through Python's buffer protocol."""

cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_C_CONTIGUOUS, PyBUF_F_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND,
    PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_IsContiguous,
)

from tenspan._core.access cimport wait_on_host
from tenspan._core.device cimport CUDA
from tenspan._core.geometry cimport MAX_RANK, as_tuple, bytes_for
from tenspan._core.storage cimport Export


cdef extern from *:
    """
    static _Alignas(256) char nowhere[256];
    """
    char nowhere[256]


cdef char* visible_address(Geometry* g) noexcept:
    """The first element, or a valid dummy for consumers that refuse a null pointer."""
    return g.data if g.count else nowhere


def dummy_address():
    return <size_t>nowhere


cdef inline bint asks(int flags, int request) noexcept:
    return flags & request == request


cdef char order_wanted(int flags) noexcept:
    if asks(flags, PyBUF_C_CONTIGUOUS) or not asks(flags, PyBUF_STRIDES):
        return b"C"
    if asks(flags, PyBUF_F_CONTIGUOUS):
        return b"F"
    return b"A" if asks(flags, PyBUF_ANY_CONTIGUOUS) else b"\0"


@cython.no_gc
@cython.final
@cython.internal
cdef class BufferExport(Export):
    """The object behind a buffer, with its own copy of the shape. Pickle asks it for another."""

    cdef DType element
    cdef bint readonly
    cdef Geometry geometry
    cdef Py_ssize_t byte_strides[MAX_RANK]

    def __getbuffer__(self, Py_buffer* view, int flags):
        export_buffer(self.storage, self.element, &self.geometry, self.readonly, view, flags)


cdef int export_buffer(
    Storage storage, DType element, Geometry* g, bint readonly, Py_buffer* view, int flags
) except -1:
    if storage.device.code == CUDA:
        raise BufferError(f"the CPU cannot read memory on {storage.device}; call to('cpu') first")
    if element.buffer_format is None:
        raise BufferError(
            f"the buffer protocol cannot name {element}; use to_numpy(), or view('uint8')"
        )
    if readonly and asks(flags, PyBUF_WRITABLE):
        raise BufferError("a writable buffer was asked of a read-only tensor; pass a copy()")
    wait_on_host(storage, not readonly)

    cdef BufferExport export = BufferExport.__new__(BufferExport, storage)
    export.element, export.readonly, export.geometry = element, readonly, g[0]
    view.buf, view.len = visible_address(g), bytes_for(g.count, g.bits)
    view.itemsize, view.readonly, view.ndim = g.bits >> 3, readonly, g.rank
    view.shape, view.strides = <Py_ssize_t*>export.geometry.shape, export.byte_strides
    view.suboffsets = view.internal = NULL
    view.format = <char*>element.buffer_format if asks(flags, PyBUF_FORMAT) else NULL
    for axis in range(g.rank):
        view.strides[axis] = g.strides[axis] * view.itemsize

    cdef char order = order_wanted(flags)
    if order and not PyBuffer_IsContiguous(view, order):
        raise BufferError(
            f"a contiguous buffer was asked of shape {as_tuple(g.shape, g.rank)} with strides "
            f"{as_tuple(g.strides, g.rank)}; call contiguous() first"
        )
    if not asks(flags, PyBUF_STRIDES) or g.rank == 0:
        view.strides = NULL
    if not asks(flags, PyBUF_ND):
        view.shape, view.ndim = NULL, 1
    elif g.rank == 0:
        view.shape = NULL
    view.obj = export
    return 0
