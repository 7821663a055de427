"""Choosing part of a tensor. Each function tells whether the axes are still the same ones."""

from cpython.number cimport PyIndex_Check, PyNumber_AsSsize_t
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from tenspan._core.geometry cimport (
    MAX_RANK, advance, as_tuple, multiply_overflows, read_int, read_ints,
)
from tenspan._core.objects cimport read_small_int


cdef extern from "Python.h":
    ctypedef struct PySliceObject:
        PyObject* start
        PyObject* stop
        PyObject* step
    int PySlice_Unpack(object, Py_ssize_t* start, Py_ssize_t* stop, Py_ssize_t* step) except -1
    Py_ssize_t PySlice_AdjustIndices(Py_ssize_t, Py_ssize_t* start, Py_ssize_t* stop, Py_ssize_t)


cdef inline void begin(Geometry* old, Geometry* new) noexcept:
    new.data, new.nibble, new.bits, new.rank, new.count = old.data, old.nibble, old.bits, 0, 1


cdef inline int add_axis(Geometry* new, int64_t extent, int64_t stride) except -1:
    if new.rank == MAX_RANK:
        raise IndexError(f"this index would make the rank exceed {<int>MAX_RANK}")
    new.shape[new.rank], new.strides[new.rank] = extent, stride
    new.rank += 1
    new.count *= extent
    return 0


cdef inline bint read_bound(PyObject* bound, Py_ssize_t* value, int64_t extent) noexcept:
    """Leaves `value` as it is for None. False if the bound needs Python's general rules."""
    if bound == <PyObject*>None:
        return True
    if not read_small_int(bound, value):
        return False
    value[0] = max(value[0] + extent, 0) if value[0] < 0 else min(value[0], extent)
    return True


cdef inline int take_slice(Geometry* old, int axis, object item, Geometry* new) except -1:
    cdef PySliceObject* bounds = <PySliceObject*>item
    cdef Py_ssize_t start = 0, extent = old.shape[axis], stop = extent, step = 1
    if not (
        (bounds.step == <PyObject*>None or (read_small_int(bounds.step, &step) and step > 0))
        and read_bound(bounds.start, &start, extent)
        and read_bound(bounds.stop, &stop, extent)
    ):
        return take_any_slice(old, axis, item, new)
    cdef Py_ssize_t length = max(stop - start, 0)
    if step > 1 and length:
        length = (length - 1) // step + 1
    return take_steps(old, axis, start, length, step, new)


cdef int take_any_slice(Geometry* old, int axis, object item, Geometry* new) except -1:
    cdef Py_ssize_t start, stop, step
    PySlice_Unpack(item, &start, &stop, &step)
    cdef Py_ssize_t length = PySlice_AdjustIndices(old.shape[axis], &start, &stop, step)
    return take_steps(old, axis, start, length, step, new)


cdef inline int take_steps(
    Geometry* old, int axis, int64_t start, int64_t length, int64_t step, Geometry* new
) except -1:
    cdef int64_t stride, in_bytes
    if length:
        advance(new, start * old.strides[axis])
    if (
        length == 0
        or multiply_overflows(old.strides[axis], step, &stride)
        or multiply_overflows(stride, old.bits, &in_bytes)
    ):
        stride = old.strides[axis] * (step if length > 1 else 1)
    return add_axis(new, length, stride)


cdef Py_ssize_t read_any_index(object item) except? -1:
    if not PyIndex_Check(item) or isinstance(item, bool) or getattr(item, "ndim", 0):
        raise IndexError(
            f"an index must be an int, a slice, None or ..., not {type(item).__name__}: others "
            "would need a copy, so hand the tensor to NumPy or torch for those"
        )
    return PyNumber_AsSsize_t(item, IndexError)


cdef inline int take_index(Geometry* old, int axis, object item, Geometry* new) except -1:
    cdef Py_ssize_t index, extent = old.shape[axis]
    if not read_small_int(<PyObject*>item, &index):
        index = read_any_index(item)
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of range for axis {axis} of length {extent}")
    advance(new, (index + extent if index < 0 else index) * old.strides[axis])
    return 0


cdef int axes_left_over(Geometry* old, tuple items) except -1:
    cdef Py_ssize_t indexed = 0, ellipses = 0
    for item in items:
        if item is Ellipsis:
            ellipses += 1
        elif item is not None:
            indexed += 1
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    if indexed > old.rank:
        raise IndexError(f"{indexed} indices are too many for {as_tuple(old.shape, old.rank)}")
    return old.rank - indexed


cdef bint apply_key(Geometry* old, object key, Geometry* new) except -1:
    """NumPy's basic indexing."""
    cdef int axis = 0, left_over
    cdef bint same_axes = True
    cdef tuple items
    begin(old, new)
    if type(key) is slice and old.rank:
        take_slice(old, 0, key, new)
        axis = 1
    elif type(key) is int and old.rank:
        take_index(old, 0, key, new)
        axis, same_axes = 1, False
    else:
        items = tuple(key) if isinstance(key, tuple) else (key,)
        left_over = axes_left_over(old, items)
        for item in items:
            if item is Ellipsis:
                for _ in range(left_over):
                    add_axis(new, old.shape[axis], old.strides[axis])
                    axis += 1
            elif item is None:
                add_axis(new, 1, 0)
                same_axes = False
            elif type(item) is slice:
                take_slice(old, axis, item, new)
                axis += 1
            else:
                take_index(old, axis, item, new)
                axis += 1
                same_axes = False
    for axis in range(axis, old.rank):
        add_axis(new, old.shape[axis], old.strides[axis])
    return same_axes


cdef bint apply_offsets(Geometry* old, object offsets, object size, Geometry* new) except -1:
    """The strict slice: indices, then the start of a run, with nothing clamped or wrapped."""
    cdef int64_t starts[MAX_RANK]
    cdef int64_t available = 1, stride = old.count, length
    cdef int axis, given
    shape = as_tuple(old.shape, old.rank)
    try:
        given = read_ints(offsets, starts, "offsets")
        length = 0 if size is None else read_int(size, "size")
    except ValueError as error:
        raise IndexError(f"{error}, so it is out of range for shape {shape}") from None
    if given > old.rank:
        raise IndexError(f"{given} offsets are too many for shape {shape}")
    begin(old, new)
    for axis in range(given):
        available, stride = old.shape[axis] - starts[axis], old.strides[axis]
        if starts[axis] < 0 or available < (axis < given - 1):
            raise IndexError(f"offset {starts[axis]} is out of range for axis {axis} of {shape}")
        advance(new, starts[axis] * stride)
    if size is None:
        length = available
    if not 0 <= length <= available:
        raise IndexError(
            f"size {length} is out of range: offsets {offsets} of {shape} leave 0 to {available}"
        )
    add_axis(new, length, stride)
    for axis in range(given, old.rank):
        add_axis(new, old.shape[axis], old.strides[axis])
    return given == 1
