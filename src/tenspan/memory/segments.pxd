from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.driver cimport Scope


cdef struct Segment:
    uintptr_t address
    size_t size
    size_t span  # It may grow to so many bytes.
    uintptr_t backup  # While the space sleeps, its contents are here. If this is 0, they are zeros.
    bint is_lent
    bint is_dead  # It was removed while the space was frozen.


cdef struct Space:
    void* context  # This is NULL for host memory.
    int gpu
    uintptr_t base
    size_t span
    size_t granule
    Segment* segments  # They are in the order of their addresses.
    size_t count
    size_t capacity
    int64_t size  # This counts the bytes of all segments.
    int64_t lent
    bint is_mapped
    bint is_frozen
    bint is_asleep  # This holds from the start of a sleep to the end of the waking.
    bint has_owner
    Space* next


cdef Space* new_space() except NULL
cdef int reserve(Space* space, int gpu) except -1
cdef Space* space_of(uintptr_t address) noexcept nogil
cdef uintptr_t add_segment(Space* space, size_t size, size_t span, bint is_lent) noexcept nogil
cdef void remove_segment(Space* space, uintptr_t address) noexcept nogil
cdef void mark_asleep(Space* space, bint is_asleep) noexcept nogil
cdef bint is_asleep_at(uintptr_t address) noexcept nogil
cdef int synchronize_context() noexcept nogil
cdef void wait_for_work(Space* space) noexcept nogil

cdef size_t run_length(Space* space, size_t first, size_t enough=*) noexcept nogil
cdef size_t run_bytes(Segment* run, size_t count) noexcept nogil

# The four functions after these two may be called only between them.
cdef void enter(Space* space, Scope* scope) noexcept nogil
cdef void leave(Space* space, Scope* scope) noexcept nogil
cdef bint give_pages(Space* space, Segment* part) noexcept nogil
cdef int map_run(Space* space, Segment* run, size_t count) noexcept nogil
cdef void unmap_before(Space* space, size_t stop) noexcept nogil
cdef void sweep(Space* space) noexcept nogil


cdef extern from * nogil:
    int64_t add_and_fetch "__sync_add_and_fetch"(int64_t* total, int64_t amount)


cdef inline int64_t add_lent(Space* space, int64_t nbytes) noexcept nogil:
    return add_and_fetch(&space.lent, nbytes)
