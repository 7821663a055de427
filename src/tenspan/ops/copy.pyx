"""Copying and casting between any two tensors, which are the caller's private handles."""

from tenspan._core.allocate cimport allocate_like
from tenspan._core.device cimport CUDA, HOST, Device, as_device
from tenspan._core.dtype cimport DType, as_dtype
from tenspan._core.geometry cimport Geometry, measure_span
from tenspan._core.ordering cimport stream_of
from tenspan.ops.direct cimport copy_on_cpu, copy_on_gpu
from tenspan.ops.placement cimport gpu_takes, kind_bit

from tenspan._core.failing import drop_views
from tenspan._core.stream_choice import CURRENT

cdef object transfer = None


def first_use(stream):
    """`empty`'s `stream`, for a tensor that is about to be written on `stream`."""
    return CURRENT if stream is None else stream


cpdef require_writable(Handle t):
    if t.c_readonly:
        raise ValueError(f"this tensor of shape {t.shape} is read-only; write to a copy()")


cdef bint same_shape(Geometry* one, Geometry* other) noexcept:
    if one.rank != other.rank:
        return False
    for axis in range(one.rank):
        if one.shape[axis] != other.shape[axis]:
            return False
    return True


cdef bint may_overlap(Geometry* one, Geometry* other) except -1:
    cdef char* start[2]
    cdef char* stop[2]
    measure_span(one, &start[0], &stop[0])
    measure_span(other, &start[1], &stop[1])
    return start[0] < stop[1] and start[1] < stop[0]


cpdef copy_into(Handle dst, Handle src, bint saturate=False, stream=None):
    """As if `src` had been read whole before `dst` is written."""
    cdef Geometry written, read
    require_writable(dst)
    dst.read(&written)
    src.read(&read)
    if not same_shape(&written, &read):
        raise ValueError(
            f"cannot copy shape {src.shape} into shape {dst.shape}; "
            "reshape() or broadcast_to() the source"
        )
    if written.count == 0:
        return
    if may_overlap(&written, &read):
        src = converted(src, None, None, False, stream)
    copy_apart(dst, src, saturate, stream)


cpdef Handle converted(Handle src, device=None, dtype=None, bint saturate=False, stream=None):
    """A new contiguous tensor with `src`'s elements, by default on its device and of its dtype."""
    cdef DType element = src.element if dtype is None else as_dtype(dtype)
    cdef Device where = as_device(src.storage.device if device is None else device)
    cdef Handle dst = allocate_like(src, where, element, stream)
    if dst.count:
        copy_apart(dst, src, saturate, stream)
    return dst


cdef bint is_unchanged_by(Handle t, device, dtype) except -1:
    cdef bint same_device = device is None or as_device(device) is t.storage.device
    return (dtype is None or as_dtype(dtype) is t.element) and same_device


cdef copy_apart(Handle dst, Handle src, bint saturate, spec):
    global transfer
    if not gpu_takes(kind_bit(dst) | kind_bit(src)):
        return copy_on_cpu(dst, src, saturate)
    if transfer is None:  # off the start-up path
        from tenspan.ops.transfer import copying as transfer
    cdef Device source = src.storage.device, destination = dst.storage.device
    try:
        if source is HOST:
            transfer.upload(dst, src, saturate, stream_of(spec, dst, src))
        elif destination is HOST:
            transfer.download(dst, src, saturate, stream_of(spec, dst, src))
        elif source.code == destination.code == CUDA and source is not destination:
            transfer.between_gpus(dst, src, saturate, spec)
        else:
            copy_on_gpu(dst, src, saturate, stream_of(spec, dst, src))
    except BaseException as error:
        drop_views(error)
        raise
