"""Handing memory out through Python's buffer protocol."""

from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_C_CONTIGUOUS, PyBUF_F_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND,
    PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_IsContiguous,
)
from cpython.mem cimport PyMem_Malloc

from tenspan._core.access cimport wait_on_host
from tenspan._core.device cimport CUDA
from tenspan._core.geometry cimport as_tuple, bytes_for
from tenspan._core.storage cimport Export, new_export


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

    cdef Export export = new_export(storage)
    export.dimensions = <Py_ssize_t*>PyMem_Malloc(2 * g.rank * sizeof(Py_ssize_t))
    if export.dimensions == NULL:
        raise MemoryError
    view.buf, view.len = visible_address(g), bytes_for(g.count, g.bits)
    view.itemsize, view.readonly, view.ndim = g.bits >> 3, readonly, g.rank
    view.shape, view.strides = export.dimensions, export.dimensions + g.rank
    view.suboffsets = view.internal = NULL
    view.format = <char*>element.buffer_format if asks(flags, PyBUF_FORMAT) else NULL
    for axis in range(g.rank):
        view.shape[axis], view.strides[axis] = g.extents[axis], g.steps[axis] * view.itemsize

    cdef char order = order_wanted(flags)
    if order and not PyBuffer_IsContiguous(view, order):
        raise BufferError(
            f"a contiguous buffer was asked of shape {as_tuple(g.extents, g.rank)} with strides "
            f"{as_tuple(g.steps, g.rank)}; call contiguous() first"
        )
    if not asks(flags, PyBUF_STRIDES) or g.rank == 0:
        view.strides = NULL
    if not asks(flags, PyBUF_ND):
        view.shape, view.ndim = NULL, 1
    elif g.rank == 0:
        view.shape = NULL
    view.obj = export
    return 0
