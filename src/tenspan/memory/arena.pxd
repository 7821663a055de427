from libc.stdint cimport int64_t, uintptr_t


cdef struct Segment:
    uintptr_t address
    size_t size
    size_t span  # It may grow to so many bytes.
    uintptr_t backup  # While the arena sleeps, its contents are here. If this is 0, they are zeros.
    bint is_lent
    bint is_dead  # It was removed while the arena was frozen.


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


cdef class Arena:
    cdef Space* space

    cdef uintptr_t add(self, size_t size, size_t span) noexcept
    cdef bint grow(self, uintptr_t address, size_t size) noexcept
    cdef void remove(self, uintptr_t address) noexcept
    cdef void freeze(self) noexcept
    cdef void thaw(self) noexcept
    cdef list runs(self)
    cdef bint make_backups(self) noexcept
    cdef void drop_backups(self) noexcept
    cdef bint map_all(self, void* stream) except -1
    cdef void unmap_all(self) noexcept
    cdef int synchronize(self) except -1
    cdef void set_asleep(self, bint is_asleep) noexcept


cdef uintptr_t add_segment(Space* space, size_t size, size_t span, bint is_lent) noexcept nogil
cdef void remove_segment(Space* space, uintptr_t address) noexcept nogil
cdef Space* space_of(uintptr_t address) noexcept nogil
cdef void wait_for_work(Space* space) noexcept nogil
cdef bint is_asleep_at(uintptr_t address) noexcept nogil


cdef extern from * nogil:
    int64_t add_and_fetch "__sync_add_and_fetch"(int64_t* total, int64_t amount)


cdef inline int64_t add_lent(Space* space, int64_t nbytes) noexcept nogil:
    return add_and_fetch(&space.lent, nbytes)
