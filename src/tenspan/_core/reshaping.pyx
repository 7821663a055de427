"""Other axes over the same elements. A `bint` result tells whether the axes are unchanged."""

from libc.stdint cimport int64_t, uint64_t

from tenspan._core.geometry cimport (
    MAX_RANK, as_tuple, count_elements, multiply_overflows, read_int, read_ints, read_shape,
    set_row_major,
)

from numpy.exceptions import AxisError


cdef inline tuple shape_of(Geometry* g):
    return as_tuple(g.shape, g.rank)


cdef str describe(Geometry* g):
    return f"shape {shape_of(g)} with strides {as_tuple(g.strides, g.rank)}"


cdef int as_axis(int64_t axis, int rank) except -1:
    if not -rank <= axis < rank:
        raise AxisError(axis, rank)
    return axis + rank if axis < 0 else axis


cdef int infer_length(Geometry* old, object shape, Geometry* new) except -1:
    """Reads a shape of `old`'s size in which one length may be -1."""
    cdef int unknown = -1
    new.rank = read_ints(shape, new.shape, "shape")
    for axis in range(new.rank):
        if new.shape[axis] == -1:
            if unknown >= 0:
                raise ValueError(f"only one length in the shape {shape} can be -1")
            unknown = axis
    if unknown >= 0:
        new.shape[unknown] = 1
        count_elements(new)
        if new.count == 0:
            raise ValueError(f"-1 is ambiguous in the empty shape {shape}; give every length")
        new.shape[unknown] = old.count // new.count
    count_elements(new)
    if new.count != old.count:
        raise ValueError(
            f"cannot reshape {shape_of(old)}, of {old.count} elements, to {shape}; "
            "resize() changes the number of elements"
        )
    return 0


cdef bint reshape(Geometry* old, object shape, Geometry* new) except -1:
    new.data, new.nibble, new.bits = old.data, old.nibble, old.bits
    infer_length(old, shape, new)
    set_row_major(new)
    # From the last axis on, each new axis must divide a run of evenly spaced old elements.
    cdef int axis, source = old.rank - 1
    cdef int64_t run = 1, stride = 1
    cdef bint same_axes = old.rank == new.rank
    for axis in range(new.rank - 1, -1, -1):
        same_axes = same_axes and old.shape[axis] == new.shape[axis]
        if old.count == 0:
            continue
        while run % new.shape[axis]:
            if run == 1:
                stride = old.strides[source]
            elif old.shape[source] != 1 and old.strides[source] != run * stride:
                raise ValueError(
                    f"cannot reshape {describe(old)} to {shape} without a copy; "
                    "call contiguous() first"
                )
            run *= old.shape[source]
            source -= 1
        new.strides[axis] = stride
        run //= new.shape[axis]
        stride *= new.shape[axis]
    return same_axes


cdef bint permute(Geometry* old, object axes, Geometry* new) except -1:
    cdef int64_t order[MAX_RANK]
    cdef uint64_t seen = 0
    cdef bint same_axes = True
    cdef int source
    new.data, new.nibble, new.bits, new.count = old.data, old.nibble, old.bits, old.count
    new.rank = read_ints(axes, order, "axes")
    for axis in range(new.rank):
        source = as_axis(order[axis], old.rank)
        if seen >> source & 1:
            break
        seen |= <uint64_t>1 << source
        same_axes &= source == axis
        new.shape[axis], new.strides[axis] = old.shape[source], old.strides[source]
    else:
        if new.rank == old.rank:
            return same_axes
    raise ValueError(f"axes {axes} must name each axis of shape {shape_of(old)} once")


cdef bint broadcast(Geometry* old, object shape, Geometry* new) except -1:
    read_shape(shape, old.bits, new)
    new.data, new.nibble = old.data, old.nibble
    cdef int axis, added = new.rank - old.rank
    cdef bint fits = added >= 0
    for axis in range(new.rank if fits else 0):
        new.strides[axis] = 0
        if axis >= added and old.shape[axis - added] == new.shape[axis]:
            new.strides[axis] = old.strides[axis - added]
        elif axis >= added and old.shape[axis - added] != 1:
            fits = False
    if not fits:
        raise ValueError(f"cannot broadcast shape {shape_of(old)} to {shape_of(new)}")
    return added == 0


cdef int squeeze(Geometry* g, object dim) except -1:
    cdef int axis = as_axis(read_int(dim, "dim"), g.rank)
    if g.shape[axis] != 1:
        raise ValueError(f"cannot squeeze axis {dim} of shape {shape_of(g)}: its length is not 1")
    g.rank -= 1
    for axis in range(axis, g.rank):
        g.shape[axis], g.strides[axis] = g.shape[axis + 1], g.strides[axis + 1]
    return 0


cdef int unsqueeze(Geometry* g, object dim) except -1:
    cdef int axis, added = as_axis(read_int(dim, "dim"), g.rank + 1)
    if g.rank == MAX_RANK:
        raise ValueError(f"cannot unsqueeze: the rank is at most {<int>MAX_RANK}")
    cdef int64_t stride = g.strides[added] * g.shape[added] if added < g.rank else 1
    for axis in range(g.rank, added, -1):
        g.shape[axis], g.strides[axis] = g.shape[axis - 1], g.strides[axis - 1]
    g.shape[added], g.strides[added] = 1, stride
    g.rank += 1
    return 0


cdef int reinterpret(Geometry* g, int bits) except -1:
    """The same bytes as elements of another width, which changes the last axis's length."""
    if bits == g.bits:
        return 0
    cdef int axis, last = g.rank - 1
    cdef int64_t ratio = max(bits, g.bits) // min(bits, g.bits)
    before = describe(g)
    cdef bint fits = g.rank and (g.strides[last] == 1 or g.shape[last] == 1 or g.count == 0)
    if fits and bits < g.bits:
        fits = not multiply_overflows(g.shape[last], ratio, &g.shape[last])
        for axis in range(last):
            fits &= not multiply_overflows(g.strides[axis], ratio, &g.strides[axis])
    elif fits:
        fits = g.shape[last] % ratio == 0
        g.shape[last] //= ratio
        for axis in range(last):
            fits &= g.strides[axis] % ratio == 0 or g.shape[axis] == 1 or g.count == 0
            g.strides[axis] //= ratio
    if not fits:
        raise ValueError(
            f"cannot view {before} of {g.bits}-bit elements as {bits}-bit ones: that needs a "
            "contiguous last axis whose rows hold whole elements; call contiguous() or reshape()"
        )
    g.strides[last], g.bits = 1, bits
    return count_elements(g)
