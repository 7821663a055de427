"""Wrapping a raw pointer."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.access cimport note_write
from tenspan._core.address cimport as_address, function_address, needs_gil
from tenspan._core.device cimport CUDA, HOST, PINNED, Allocation, Device, as_device, locate
from tenspan._core.dtype cimport DType, as_dtype
from tenspan._core.geometry cimport (
    Geometry, as_tuple, bytes_for, measure_span, read_capacity, read_ints, read_shape,
    steps_from_bytes,
)
from tenspan._core.handle cimport Handle, layout_label, moved_handle, new_handle
from tenspan._core.shortcut cimport MAX_PARAMETERS, Signature, add_shortcut, bind, has_no_options
from tenspan._core.storage cimport Borrowed, Storage, hold_page_lock, new_borrowed, new_storage
from tenspan._core.stream_choice cimport any_capture_seen, as_stream

cdef enum:
    GRANULE = 2 << 20

cdef object DEFAULT_LAYOUT = "NCHW"


cdef int read_strides(Geometry* g, object strides, object byte_strides) except -1:
    if strides is not None and byte_strides is not None:
        raise ValueError("give strides or byte_strides, not both")
    given = byte_strides if strides is None else strides
    if read_ints(given, g.strides, "strides") != g.rank:
        raise ValueError(
            f"strides {given} need one entry for each axis of {as_tuple(g.shape, g.rank)}"
        )
    if strides is None and steps_from_bytes(g) >= 0:
        raise ValueError(
            f"byte_strides {given} are not whole {g.bits}-bit elements; "
            "wrap the bytes as uint8 and copy them"
        )
    return 0


cdef Device agreed_device(Device found, object stated, Geometry* g, object stream):
    cdef Device device = as_device(stated)
    if found.code == CUDA and stated == "cuda":
        return found
    if device is found or (device is HOST and found.code == PINNED):
        return found
    # In a capture, the driver does not know the graph's own allocations.
    if found is HOST and (g.data == NULL or any_capture_seen(stream)):
        return device
    raise ValueError(
        f"device={str(stated)!r} contradicts the driver, for which {<uintptr_t>g.data:#x} is "
        f"{found} memory; leave device out to have it detected"
    )


cdef bint ends_unmapped(uintptr_t low, uintptr_t high) except -1:
    """For virtual memory the driver reports the whole reservation, mapped or not."""
    cdef Allocation ignored
    return high > low and (high - 1) // GRANULE != low // GRANULE and (
        locate(<void*>(high - 1), &ignored) is HOST
    )


cdef int check_extent(Geometry* g, bint strided, int64_t capacity, Allocation* known) except -1:
    cdef char* start = g.data
    cdef char* stop = g.data
    if g.data == NULL and capacity:
        raise ValueError(
            f"ptr is null, but shape {as_tuple(g.shape, g.rank)} with capacity {capacity} "
            "needs memory; check the call that returned it"
        )
    if strided:
        measure_span(g, &start, &stop)
    cdef uintptr_t low = <uintptr_t>start, high = <uintptr_t>stop
    if capacity > g.count or not strided:
        high = <uintptr_t>g.data + bytes_for(capacity, g.bits)
        if high < <uintptr_t>g.data:
            raise ValueError(f"a size of {capacity} at {low:#x} overflows the address space")
        high = max(high, <uintptr_t>stop)
    if known.size and (
        low < known.start or high > known.start + known.size or ends_unmapped(low, high)
    ):
        raise ValueError(
            f"shape {as_tuple(g.shape, g.rank)} with strides {as_tuple(g.strides, g.rank)} and "
            f"capacity {capacity} covers {low:#x} to {high:#x}, past the allocation of "
            f"{known.size} bytes at {known.start:#x}; check the shape and the dtype"
        )
    return 0


def from_blob(
    ptr, shape, dtype, *, strides=None, byte_strides=None, device=None, layout=DEFAULT_LAYOUT,
    capacity=None, owner=None, deleter=None, readonly=False, stream=None,
):
    """A tensor over memory at `ptr`, an int or a ctypes or cffi pointer, with no copy.

    The device is detected, and a stated `device` is checked. `strides` are in elements and
    `byte_strides` in bytes; without either, the tensor is contiguous. `capacity` is the number of
    elements that `resize` may reach. `layout` and `readonly` become the tensor's.

    `owner` is kept alive, and `deleter(ptr)` runs once, after the last view, export and pending GPU
    work; not at all if this call raises. What `stream` has queued so far counts as a write to the
    memory.
    """
    return wrap(
        ptr, shape, dtype, strides, byte_strides, device, layout, capacity, owner, deleter,
        readonly, stream,
    )


cdef object call_from_blob(PyObject* function, PyObject** given, size_t count, PyObject* names):
    cdef PyObject* v[MAX_PARAMETERS]
    if has_no_options(&FROM_BLOB, count, names):
        return wrap(
            <object>given[0], <object>given[1], <object>given[2], None, None, None, DEFAULT_LAYOUT,
            None, None, None, False, None,
        )
    if not bind(&FROM_BLOB, given, count, names, v):
        return FROM_BLOB.general(function, given, count, names)
    return wrap(
        <object>v[0], <object>v[1], <object>v[2], <object>v[3], <object>v[4], <object>v[5],
        <object>v[6], <object>v[7], <object>v[8], <object>v[9], <object>v[10], <object>v[11],
    )


cdef Signature FROM_BLOB
add_shortcut(from_blob, call_from_blob, &FROM_BLOB)


cdef Handle wrap(
    ptr, shape, dtype, strides, byte_strides, device, layout, capacity, owner, deleter, readonly,
    stream,
):
    cdef DType element = as_dtype(dtype)
    cdef Geometry g
    cdef Allocation known
    read_shape(shape, element.bits, &g)
    g.data = <char*>as_address(ptr)
    cdef bint strided = strides is not None or byte_strides is not None
    if strided:
        read_strides(&g, strides, byte_strides)
    cdef int64_t c_capacity = g.count if capacity is None else read_capacity(capacity, &g)
    cdef Device found = locate(g.data, &known)
    if device is not None:
        found = agreed_device(found, device, &g, stream)
    check_extent(&g, strided, c_capacity, &known)

    cdef uintptr_t function = 0
    if deleter is not None:
        function = function_address(deleter)
        if function == 0 and not callable(deleter):
            raise TypeError(f"deleter must be a function of the address, not {deleter!r}")
    cdef bint keeps_gil = function and needs_gil(deleter)
    if type(ptr) is not int:  # ffi.new and ctypes.cast give pointers that own their memory
        owner = (owner, ptr)

    cdef Storage storage
    if owner is None and deleter is None:
        storage = new_storage(found, None, None)
    else:
        storage = new_borrowed(found, owner)
    cdef Handle t = new_handle(storage, element, &g, readonly)
    t.c_capacity = c_capacity
    hold_page_lock(storage, g.data)
    if layout is not DEFAULT_LAYOUT:
        t.label = layout_label(layout)
    if stream is not None:
        note_write(storage, as_stream(stream, found.index if found.code == CUDA else -1))
    if deleter is not None:  # last, when nothing can fail any more
        (<Borrowed>storage).deleter = deleter
        (<Borrowed>storage).address = <uintptr_t>g.data
        (<Borrowed>storage).function = function
        (<Borrowed>storage).function_needs_gil = keeps_gil
    return moved_handle(t)
