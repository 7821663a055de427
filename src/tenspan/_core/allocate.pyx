"""The fast path of making a tensor."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.device cimport HOST, as_device
from tenspan._core.dtype cimport as_dtype
from tenspan._core.geometry cimport (
    as_tuple, bytes_for, count_elements, read_capacity, read_count, read_shape, set_row_major,
)
from tenspan._core.handle cimport moved_handle, new_handle
from tenspan._core.pool cimport Block, BlockPool
from tenspan._core.retire cimport Resource
from tenspan._core.shortcut cimport MAX_PARAMETERS, Signature, add_shortcut, bind
from tenspan._core.storage cimport Storage, frameworks_of, new_storage
from tenspan._core.stream_choice cimport as_stream

cdef object FLOAT32 = as_dtype("float32")
cdef object CPU = "cpu"
cdef object pool_class = None
cdef list watchers = []

# Each is called with the storage of every new allocation.
observers = watchers


def use_pool_class(cls):
    """Default pools are made as `cls(device)`."""
    global pool_class
    pool_class = cls


cpdef BlockPool default_pool(Device device):
    if device.default_pool is None:
        pool = pool_class(device)
        if device.default_pool is None:  # making one lets other threads in
            device.default_pool = pool
    return <BlockPool>device.default_pool


cdef inline BlockPool choose_pool(object device, object pool):
    if pool is not None:
        return checked_pool(device, pool)
    return default_pool(HOST if device is CPU else as_device(device))


cdef BlockPool checked_pool(object device, object pool):
    if not isinstance(pool, BlockPool) or (<BlockPool>pool).device is None:
        raise TypeError(f"pool must be a tenspan.Pool, not {pool!r}")
    if device is not None and device != CPU and as_device(device) is not (<BlockPool>pool).device:
        raise ValueError(f"device={str(device)!r} contradicts the pool, which is on {pool.device}")
    return pool


cdef int announce(Storage storage) except -1:
    for observer in watchers[:]:
        observer(storage)
    return 0


cdef inline Handle allocate(
    BlockPool pool, DType element, Geometry* g, int64_t capacity, int64_t headroom, object stream
):
    cdef Storage storage
    cdef int64_t nbytes = bytes_for(capacity, g.bits)
    if nbytes == 0:
        storage = new_storage(pool.device, None, None)
    else:
        storage = pool.take(nbytes, headroom, stream)
        g.data = <char*>(<Block>storage.resource).address
        if len(watchers):
            announce(storage)
    cdef Handle t = new_handle(storage, element, g, False)
    t.c_capacity, t.origin = capacity, pool
    return moved_handle(t)


cdef int read_contiguous(Handle model, DType element, Geometry* g) except -1:
    model.read(g)
    g.data, g.nibble, g.bits = NULL, 0, element.bits
    count_elements(g)
    set_row_major(g)
    return 0


cdef Handle allocate_like(Handle model, Device device, DType element, object stream):
    """A contiguous tensor with the shape and layout of `model`, to be written on `stream`."""
    cdef Geometry g
    read_contiguous(model, element, &g)
    first_use = None
    if device is not HOST:
        first_use = as_stream(stream, device.index, frameworks_of(model.storage))
    cdef Handle t = allocate(default_pool(device), element, &g, g.count, 0, first_use)
    t.label = model.label
    return t


def empty(
    shape, dtype=FLOAT32, *, device=CPU, capacity=None, max_size=None, pool=None, shared=False,
    stream=None,
):
    """A contiguous tensor of `dtype` on `device`, whose elements are not initialised.

    `capacity` is the number of elements that `resize` can reach in place. With `max_size`, it can
    grow up to that many at a fixed address. `pool` is a `tenspan.Pool`, which implies its device.
    `shared=True` gives memory that `share` can offer to other processes.
    `stream` is where the tensor will be used first, so it may get memory that still has work
    queued there.
    """
    return make_empty(shape, dtype, device, capacity, max_size, pool, shared, stream)


cdef object call_empty(PyObject* function, PyObject** given, size_t count, PyObject* names):
    cdef PyObject* v[MAX_PARAMETERS]
    if not bind(&EMPTY, given, count, names, v):
        return EMPTY.general(function, given, count, names)
    return make_empty(
        <object>v[0], <object>v[1], <object>v[2], <object>v[3], <object>v[4], <object>v[5],
        <object>v[6], <object>v[7],
    )


cdef Signature EMPTY
add_shortcut(empty, call_empty, &EMPTY)


cdef Handle make_empty(shape, dtype, device, capacity, max_size, pool, shared, stream):
    cdef DType element = as_dtype(dtype)
    cdef Geometry g
    cdef Handle t
    read_shape(shape, element.bits, &g)
    cdef int64_t c_capacity = g.count if capacity is None else read_capacity(capacity, &g)
    cdef BlockPool chosen = choose_pool(device, pool)
    first_use = None
    if stream is not None and chosen.device is not HOST:
        first_use = as_stream(stream, chosen.device.index)
    if max_size is None and not shared:
        return allocate(chosen, element, &g, c_capacity, 0, first_use)

    if max_size is None:
        origin = chosen._sharing(element)
    elif shared:
        raise ValueError("shared memory cannot grow in place; give capacity instead of max_size")
    else:
        origin = chosen._growing_in_place(element, read_count(max_size, g.bits, "max_size"))
    t = origin.allocate(as_tuple(g.shape, g.rank), c_capacity)
    t.origin = origin
    return t


def empty_with_headroom(shape, DType element not None, BlockPool pool not None, int64_t headroom):
    """`empty`, in a block with `headroom` more bytes to grow into."""
    cdef Geometry g
    read_shape(shape, element.bits, &g)
    return allocate(pool, element, &g, g.count, headroom, None)


def over_resource(
    Resource resource not None, Device device not None, uintptr_t address, shape,
    DType element not None, int64_t capacity,
):
    """A contiguous tensor on new memory that lasts until `resource` is released."""
    cdef Geometry g
    cdef Storage storage = new_storage(device, resource, None)
    read_shape(shape, element.bits, &g)
    g.data = <char*>address
    announce(storage)
    cdef Handle t = new_handle(storage, element, &g, False)
    t.c_capacity = capacity
    return t
