from libc.stdint cimport int64_t, uint8_t

from tenspan._core.dtype cimport DType
from tenspan._core.geometry cimport Geometry
from tenspan._core.objects cimport Spares
from tenspan._core.storage cimport Storage

cdef enum:
    INLINE_RANK = 6


cdef class Handle:
    cdef Storage storage
    cdef DType element
    cdef object origin  # what allocated the storage, if this handle may replace it
    cdef object held  # exports that last as long as the handle
    cdef bytearray outlying_axes  # where a rank past INLINE_RANK keeps its axes
    cdef char* data
    cdef int64_t count
    cdef int64_t c_capacity
    cdef int64_t* c_shape
    cdef int64_t* c_strides
    cdef int rank
    cdef uint8_t nibble
    cdef uint8_t c_readonly
    cdef uint8_t label
    cdef uint8_t never_reused
    cdef int64_t inline_axes[2 * INLINE_RANK]
    cdef object __weakref__

    cdef Storage read(self, Geometry* g)
    cdef int write(self, Geometry* g) except -1


cdef extern from "objects.h":
    Handle moved_handle "moved"(Handle variable)


cdef object tensor_class
cdef Spares spare_handles

cdef Handle new_handle(Storage storage, DType element, Geometry* g, bint readonly)
cdef Handle snapshot(Handle t)
cdef Handle select(Handle t, object key)
cdef int layout_label(object layout) except -1
