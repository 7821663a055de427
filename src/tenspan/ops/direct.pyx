"""Copies that one processor makes alone, because it can reach both tensors."""

from libc.stdint cimport uintptr_t

from tenspan._core.access cimport wait_on_host
from tenspan._core.driver cimport copy_bytes
from tenspan._core.geometry cimport bytes_for, is_row_major
from tenspan._core.ordering cimport queue_write
from tenspan.ops.cpu.kernels cimport convert

cdef object convert_on_gpu = None


cpdef copy_on_cpu(Handle dst, Handle src, bint saturate=False):
    source, destination = src.storage, dst.storage
    wait_on_host(source, False)
    wait_on_host(destination, True)
    convert(dst, src, saturate)


cpdef bint is_whole_bytes(Handle t) noexcept:
    """Whether the tensor is one run of bytes, none of them shared with a neighbour."""
    if t.element.bits == 4 and (t.nibble or t.count % 2):
        return False
    return is_row_major(t.c_shape, t.c_strides, t.rank)


cdef struct Run:
    uintptr_t dst
    uintptr_t src
    size_t nbytes


cdef int submit(void* work, StreamRef stream) except -1:
    cdef Run* run = <Run*>work
    return copy_bytes(run.dst, run.src, run.nbytes, <uintptr_t>stream.raw)


cpdef copy_on_gpu(Handle dst, Handle src, bint saturate, StreamRef stream):
    """One submission, whatever the strides."""
    global convert_on_gpu
    cdef Run run
    if dst.element is src.element and not saturate and is_whole_bytes(dst) and is_whole_bytes(src):
        run = Run(<uintptr_t>dst.data, <uintptr_t>src.data, bytes_for(dst.count, dst.element.bits))
        queue_write(dst, src, stream, submit, &run)
        return
    if convert_on_gpu is None:  # off the start-up path
        from tenspan.ops.gpu.convert import convert as convert_on_gpu
    convert_on_gpu(dst, src, saturate, stream)
