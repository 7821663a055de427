"""Writing one value, or a broadcast tensor, to every element."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memset

from tenspan._core.device cimport HOST
from tenspan._core.geometry cimport Geometry, bytes_for
from tenspan._core.handle cimport new_handle
from tenspan._core.ordering cimport stream_of
from tenspan._core.storage cimport new_storage
from tenspan.ops.copy cimport copy_into, require_writable
from tenspan.ops.direct cimport copy_on_cpu
from tenspan.ops.placement cimport gpu_takes, kind_bit

from tenspan._core.failing import drop_views

cdef enum:
    WIDEST_ELEMENT = 16

cdef object fill_on_gpu = None


cdef Handle new_scalar(DType element):
    """A tensor of rank 0 with every bit zero, outside the pools and their accounts."""
    cdef Geometry g
    cdef bytes raw = PyBytes_FromStringAndSize(NULL, WIDEST_ELEMENT)
    g.data, g.nibble, g.bits, g.rank, g.count = raw, 0, element.bits, 0, 1
    memset(g.data, 0, WIDEST_ELEMENT)
    return new_handle(new_storage(HOST, None, raw), element, &g, False)


cdef assign(Handle dst, Handle value, stream):
    """Writes `value`, broadcast by NumPy's rules for assignment."""
    require_writable(dst)
    if value.count == 1 and value.storage.device is HOST:
        element = new_scalar(dst.element)
        copy_on_cpu(element, spread(value, element))
        return repeat(dst, element, stream)
    while value.rank > dst.rank and value.extents[0] == 1:
        value = value.squeeze(0)
    copy_into(dst, value.broadcast_to(dst.shape), False, stream)


def clear_new(Handle t not None, stream=None):
    """Sets every bit of a tensor from `empty` to zero, unless the system already has."""
    if t.count and not t.storage.resource.zeroed:
        repeat(t, new_scalar(t.element), stream)


cdef Handle spread(Handle element, Handle model):
    """The only element of a tensor, in the shape of `model`."""
    cdef Geometry g
    model.read(&g)
    g.data, g.nibble, g.bits = element.data, element.nibble, element.element.bits
    for axis in range(g.rank):
        g.steps[axis] = 0
    return new_handle(element.storage, element.element, &g, True)


cdef repeat(Handle dst, Handle element, stream):
    global fill_on_gpu
    if dst.count == 0:
        return
    if not gpu_takes(kind_bit(dst)):
        return copy_on_cpu(dst, spread(element, dst))
    if fill_on_gpu is None:  # off the start-up path
        from tenspan.ops.gpu.fill import fill as fill_on_gpu
    try:
        pattern = element.data[:bytes_for(1, dst.element.bits)]
        fill_on_gpu(dst, pattern, stream_of(stream, dst, dst))
    except BaseException as error:
        drop_views(error)
        raise
