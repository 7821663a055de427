"""Shapes and strides: reading them, and checking that they do not overflow."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport INT64_MIN, uint64_t, uintptr_t

from tenspan._core.objects cimport is_tuple, read_small_int, tuple_item, tuple_length


cdef extern from *:
    int trailing_zeros "__builtin_ctzll"(unsigned long long)


MAX_AXES = <int>MAX_RANK


cdef tuple as_tuple(int64_t* values, int length):
    cdef tuple result = PyTuple_New(length)
    for axis in range(length):
        value = <object>values[axis]
        Py_INCREF(value)
        PyTuple_SET_ITEM(result, axis, value)
    return result


cdef int64_t read_int(object value, str what) except? -1:
    cdef int overflow
    cdef Py_ssize_t small
    if read_small_int(<PyObject*>value, &small):
        return small
    if not PyIndex_Check(value):
        raise TypeError(f"{what} takes integers, not {value!r}")
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if overflow:
        raise ValueError(f"{value} in {what} overflows 64 bits")
    return number


cdef int read_ints(object values, int64_t* into, str what) except -1:
    """Reads an int or a sequence of them, and gives how many there were."""
    if type(values) is not tuple:
        if PyIndex_Check(values) and not getattr(values, "ndim", 0):
            into[0] = read_int(values, what)
            return 1
        if isinstance(values, (str, bytes, set, dict)) or not hasattr(values, "__iter__"):
            raise TypeError(f"{what} must be an int or a sequence of ints, not {values!r}")
        values = tuple(values)
    cdef Py_ssize_t axis, length = len(<tuple>values)
    if length > MAX_RANK:
        raise ValueError(f"{what} has {length} axes, but the rank is at most {<int>MAX_RANK}")
    for axis in range(length):
        into[axis] = read_int((<tuple>values)[axis], what)
    return length


cdef int64_t read_count(object value, int bits, str what) except -1:
    cdef int64_t nbytes, count = read_int(value, what)
    if count < 0 or multiply_overflows(count, bits >> 3, &nbytes):
        raise ValueError(f"{what}={count} must be at least 0, and under 2**63 bytes")
    return count


cdef int64_t read_capacity(object capacity, Geometry* g) except -1:
    cdef int64_t c_capacity = read_count(capacity, g.bits, "capacity")
    if c_capacity < g.count:
        raise ValueError(
            f"capacity={c_capacity} is below the {g.count} elements of shape "
            f"{as_tuple(g.shape, g.rank)}"
        )
    return c_capacity


cdef inline bint read_plain_shape(PyObject* shape, Geometry* g) noexcept:
    """The usual shape, a small positive int or a tuple of them, in one pass. False otherwise."""
    cdef int64_t nbytes, count = 1
    cdef Py_ssize_t axis, extent
    if read_small_int(shape, &extent):
        g.rank, g.count, g.shape[0], g.strides[0] = 1, extent, extent, 1
        return extent > 0
    if not is_tuple(shape) or tuple_length(shape) > MAX_RANK:
        return False
    for axis in range(tuple_length(shape) - 1, -1, -1):
        if not read_small_int(tuple_item(shape, axis), &extent) or extent <= 0:
            return False
        g.shape[axis], g.strides[axis] = extent, count
        if multiply_overflows(count, extent, &count):
            return False
    g.rank, g.count = tuple_length(shape), count
    return not multiply_overflows(count, g.bits >> 3, &nbytes)


cdef int read_shape(object shape, int bits, Geometry* g) except -1:
    """Describes a contiguous tensor of this shape, at no address yet."""
    g.data, g.nibble, g.bits = NULL, 0, bits
    return 0 if read_plain_shape(<PyObject*>shape, g) else read_any_shape(shape, g)


cdef int read_any_shape(object shape, Geometry* g) except -1:
    g.rank = read_ints(shape, g.shape, "shape")
    count_elements(g)
    set_row_major(g)
    return 0


def measure_shape(shape, int bits):
    """The shape as a tuple, with its number of elements and of bytes."""
    cdef Geometry g
    read_shape(shape, bits, &g)
    return as_tuple(g.shape, g.rank), g.count, bytes_for(g.count, bits)


cdef int count_elements(Geometry* g) except -1:
    # Empty axes count as 1 here, since the strides of the other axes must still fit.
    cdef int64_t nbytes, product = 1
    cdef bint empty = False
    for axis in range(g.rank):
        if g.shape[axis] == 0:
            empty = True
        elif g.shape[axis] < 0 or multiply_overflows(product, g.shape[axis], &product):
            return refuse_shape(g)
    if multiply_overflows(product, g.bits >> 3, &nbytes):
        return refuse_shape(g)
    g.count = 0 if empty else product
    return 0


cdef int refuse_shape(Geometry* g) except -1:
    shape = as_tuple(g.shape, g.rank)
    if min(shape) < 0:
        raise ValueError(f"shape {shape} has a negative length")
    raise ValueError(f"shape {shape} of {g.bits}-bit elements overflows 2**63 bytes")


cdef void set_row_major(Geometry* g) noexcept:
    cdef int64_t stride = 1
    cdef int axis
    for axis in range(g.rank - 1, -1, -1):
        g.strides[axis] = stride
        stride *= max(g.shape[axis], 1)


cdef bint is_row_major(int64_t* shape, int64_t* strides, int rank) noexcept:
    cdef int64_t expected = 1
    cdef bint matches = True
    cdef int axis
    for axis in range(rank - 1, -1, -1):
        if shape[axis] == 0:
            return True
        matches &= shape[axis] == 1 or strides[axis] == expected
        expected *= shape[axis]
    return matches


cdef int steps_from_bytes(Geometry* g) noexcept:
    """Turns strides in bytes into elements. Gives an axis where that is a fraction, or -1."""
    cdef int64_t width = g.bits >> 3
    cdef int axis, shift
    if g.bits == 4:
        for axis in range(g.rank):
            if multiply_overflows(g.strides[axis], 2, &g.strides[axis]):
                return axis
        return -1
    shift = trailing_zeros(width)
    for axis in range(g.rank):
        if g.strides[axis] & (width - 1) and g.shape[axis] > 1 and g.count:
            return axis
        g.strides[axis] >>= shift
    return -1


cdef int measure_span(Geometry* g, char** start, char** stop) except -1:
    """The bytes that the elements touch. `ValueError` if they leave the address space."""
    cdef int64_t reach, low = 0, high = g.nibble + 1, width = max(g.bits >> 3, 1)
    cdef int axis
    for axis in range(g.rank):
        if <uint64_t>(g.strides[axis] | g.shape[axis] - 1) < 1 << 28:  # the usual axis
            if add_overflows(high, g.strides[axis] * (g.shape[axis] - 1), &high):
                return refuse_span(g)
        elif (
            multiply_overflows(g.strides[axis], width, &reach)
            or reach == INT64_MIN
            or multiply_overflows(g.strides[axis], max(g.shape[axis] - 1, 0), &reach)
            or (add_overflows(low, reach, &low) if reach < 0 else add_overflows(high, reach, &high))
        ):
            return refuse_span(g)
    if g.bits == 4:
        low, high = (low + g.nibble) >> 1, bytes_for(high, 4)
    elif multiply_overflows(low, width, &low) or multiply_overflows(high, width, &high):
        return refuse_span(g)
    if low == INT64_MIN or add_overflows(high, -low, &reach):
        return refuse_span(g)
    if g.count == 0:
        low = high = 0
    cdef uintptr_t address = <uintptr_t>g.data
    if address + <uintptr_t>low > address or address + <uintptr_t>high < address:
        return refuse_span(g)
    start[0], stop[0] = g.data + low, g.data + high
    return 0


cdef int refuse_span(Geometry* g) except -1:
    raise ValueError(
        f"shape {as_tuple(g.shape, g.rank)} with strides {as_tuple(g.strides, g.rank)} at "
        f"{<uintptr_t>g.data:#x} overflows the address space; check that strides are in elements"
    )
