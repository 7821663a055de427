"""The two C functions through which torch's allocator gets a pool's memory, and gives it back."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.pool cimport BlockPool
from tenspan.memory.arena cimport Arena, Space, add_lent, add_segment, remove_segment, space_of


cdef extern from *:
    """
    static _Thread_local void* borrowed_from;
    """
    void* borrowed_from


cdef struct Accounts:
    Space* space
    int64_t limit
    int64_t* held
    int64_t* used
    int64_t* peak


cdef void* allocate(size_t size, int gpu, void* stream) noexcept nogil:
    cdef Accounts* pool = <Accounts*>borrowed_from
    cdef uintptr_t address = 0
    if pool == NULL:
        return NULL
    cdef Space* space = pool.space
    size = (size + space.granule - 1) // space.granule * space.granule
    cdef int64_t lent = add_lent(space, size)
    if lent <= pool.limit - pool.held[0]:
        address = add_segment(space, size, size, True)
    if address:
        pool.peak[0] = max(pool.peak[0], pool.used[0] + lent)
    else:
        add_lent(space, -<int64_t>size)
    return <void*>address


cdef void release(void* address, size_t size, int gpu, void* stream) noexcept nogil:
    cdef Space* space = space_of(<uintptr_t>address)
    if space != NULL:
        remove_segment(space, <uintptr_t>address)


def functions():
    return <uintptr_t>allocate, <uintptr_t>release


def keep_forever(thing):
    Py_INCREF(thing)


@cython.final
cdef class Lender:
    """Counts the arena's lent segments against the pool, which it holds."""

    cdef BlockPool pool
    cdef Accounts accounts

    def __cinit__(self, BlockPool pool not None, Arena arena not None):
        self.pool, pool.lender, pool.lent = pool, arena, &arena.space.lent
        self.accounts = Accounts(arena.space, pool.limit, &pool._held, &pool._used, &pool._peak)


def borrow_from(Lender lender):
    """Names this thread's lender, or None. The caller holds it until it names another."""
    global borrowed_from
    borrowed_from = NULL if lender is None else &lender.accounts
