from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.device cimport Device
from tenspan._core.retire cimport Resource
from tenspan._core.source cimport Source
from tenspan._core.storage cimport Storage


cdef class BlockPool


cdef class Block(Resource):
    cdef BlockPool pool
    cdef uintptr_t address
    cdef readonly int64_t size
    cdef readonly int64_t requested
    cdef readonly bint zeroed


cdef class BlockPool:
    cdef readonly Device device
    cdef readonly Source _source
    cdef readonly int64_t _used
    cdef readonly int64_t _peak
    cdef readonly int64_t _held
    cdef int64_t limit
    cdef int64_t* lent  # torch holds so many bytes, and changes the count without the GIL.
    cdef readonly object _lender  # It keeps `lent` valid.
    cdef readonly bint _can_sleep
    cdef bint is_asleep
    cdef readonly int64_t _cache_limit
    cdef int64_t cached
    cdef dict cache
    cdef Block newest
    cdef object __weakref__

    cdef Storage take(self, int64_t nbytes, int64_t headroom, object stream)
    cdef int64_t block_size(self, int64_t nbytes) noexcept
    cdef Block take_cached(self, int64_t size)
    cdef Block take_nearest(self, int64_t size)
    cdef Storage take_busy(self, int64_t nbytes, int64_t size, object stream)
    cdef Block obtain(self, int64_t size)
    cdef Storage lend(self, Block block, int64_t nbytes)
    cdef int give_back(self, Block block) except -1
    cdef int shelve_newest(self) except -1
    cdef int discard(self, Block block) except -1
    cpdef int _evict(self, int64_t keep) except -1
    cpdef bint _reserve(self, int64_t size) except -1
    cpdef int _count_use(self, int64_t nbytes) except -1


cdef object asleep_error(str subject)
