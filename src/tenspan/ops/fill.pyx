"""Writing one value, or a broadcast tensor, to every element."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memset

from tenspan._core.access cimport wait_on_host
from tenspan._core.device cimport HOST
from tenspan._core.driver cimport check, cu
from tenspan._core.geometry cimport Geometry, bytes_for
from tenspan._core.handle cimport new_handle
from tenspan._core.ordering cimport queue_write, stream_of
from tenspan._core.storage cimport new_storage
from tenspan._core.stream cimport StreamRef
from tenspan.ops.copy cimport copy_into, require_writable
from tenspan.ops.cpu.kernels cimport WIDEST_ELEMENT, fill
from tenspan.ops.direct cimport is_whole_bytes
from tenspan.ops.placement cimport gpu_takes, kind_bit

from tenspan._core.failing import drop_views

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
        return repeat(dst, value, stream)
    while value.rank > dst.rank and value.c_shape[0] == 1:
        value = value.squeeze(0)
    copy_into(dst, value.broadcast_to(dst.shape), False, stream)


def clear_new(Handle t not None, stream=None):
    """Sets every bit of a tensor from `empty` to zero, unless the system already has."""
    if t.count and not t.storage.resource.zeroed:
        repeat(t, new_scalar(t.element), stream)


cdef fill_on_cpu(Handle dst, Handle value):
    source, destination = value.storage, dst.storage
    wait_on_host(source, False)
    wait_on_host(destination, True)
    fill(dst, value)


cdef struct Words:
    void* start
    size_t count
    unsigned value


cdef bint as_words(Handle dst, Handle element, Words* words) noexcept:
    """Whether the fill is one aligned run of a 32-bit word, which the driver can write itself."""
    cdef size_t place, width = bytes_for(1, dst.element.bits)
    cdef size_t nbytes = bytes_for(dst.count, dst.element.bits)
    cdef char* word = <char*>&words.value
    if dst.element.bits == 4 or (<size_t>dst.data | nbytes) % 4 or not is_whole_bytes(dst):
        return False
    for place in range(4):
        word[place] = element.data[place & (width - 1)]
    for place in range(4, width):
        if element.data[place] != word[place % 4]:
            return False
    words.start, words.count = dst.data, nbytes // 4
    return True


cdef int set_words(void* work, StreamRef stream) except -1:
    cdef Words* words = <Words*>work
    cdef int status
    with nogil:
        status = cu.MemsetD32Async(words.start, words.value, words.count, stream.raw)
    return check(status, "cuMemsetD32Async")


cdef repeat(Handle dst, Handle value, spec):
    global fill_on_gpu
    cdef Words words
    if dst.count == 0:
        return
    if not gpu_takes(kind_bit(dst)):
        return fill_on_cpu(dst, value)
    cdef Handle element = new_scalar(dst.element)
    fill_on_cpu(element, value)
    cdef StreamRef stream = stream_of(spec, dst, dst)
    if as_words(dst, element, &words):  # quicker to queue than a kernel, and nothing to compile
        queue_write(dst, None, stream, set_words, &words)
        return
    if fill_on_gpu is None:  # off the start-up path
        from tenspan.ops.gpu.fill import fill as fill_on_gpu
    try:
        fill_on_gpu(dst, element.data[:bytes_for(1, dst.element.bits)], stream)
    except BaseException as error:
        drop_views(error)
        raise
