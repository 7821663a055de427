"""The C functions through which torch's allocator gets a pool's memory, and gives it back."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.pool cimport BlockPool
from tenspan.memory.arena cimport Arena
from tenspan.memory.segments cimport (
    Space, add_lent, add_segment, remove_segment, space_of, wait_for_work,
)


cdef extern from *:
    """
    /* torch passes no context, and may call from any thread. So each lender has a function. */
    static void* (*allocate_for)(int slot, size_t size);
    #define FOUR(X, n) X(n##0) X(n##1) X(n##2) X(n##3)
    #define SIXTEEN(X, n) FOUR(X, n##0) FOUR(X, n##1) FOUR(X, n##2) FOUR(X, n##3)
    #define ALL(X) SIXTEEN(X, 0) SIXTEEN(X, 1) SIXTEEN(X, 2) SIXTEEN(X, 3) \\
        SIXTEEN(X, 4) SIXTEEN(X, 5) SIXTEEN(X, 6) SIXTEEN(X, 7)
    #define NUMBER(n) slot_##n,
    enum { ALL(NUMBER) SLOTS };
    #define DEFINE(n) \\
        static void* allocate_##n(size_t size, int gpu, void* stream) { \\
            return allocate_for(slot_##n, size); \\
        }
    ALL(DEFINE)
    #define ADDRESS(n) (void*)allocate_##n,
    static void* allocators[] = {ALL(ADDRESS)};
    """
    enum: SLOTS
    void* (*allocate_for)(int slot, size_t size) noexcept nogil
    void* allocators[]


cdef struct Accounts:
    Space* space  # It is NULL while the slot is free.
    int64_t limit
    int64_t* held
    int64_t* used
    int64_t* peak


cdef Accounts[SLOTS] accounts
cdef int next_slot = 0


cdef void* allocate(int slot, size_t size) noexcept nogil:
    cdef Accounts pool = accounts[slot]
    cdef uintptr_t address = 0
    if pool.space == NULL:
        return NULL
    size = (size + pool.space.granule - 1) // pool.space.granule * pool.space.granule
    cdef int64_t lent = add_lent(pool.space, size)
    if lent <= pool.limit - pool.held[0]:
        address = add_segment(pool.space, size, size, True)
    if address:
        pool.peak[0] = max(pool.peak[0], pool.used[0] + lent)
    else:
        add_lent(pool.space, -<int64_t>size)
    return <void*>address


allocate_for = allocate


cdef void release(void* address, size_t size, int gpu, void* stream) noexcept nogil:
    cdef Space* space = space_of(<uintptr_t>address)
    if space != NULL:
        wait_for_work(space)  # torch counts on this, since cudaFree does it.
        remove_segment(space, <uintptr_t>address)


def keep_forever(thing):
    Py_INCREF(thing)


@cython.final
@cython.no_gc
cdef class Lender:
    """Counts the arena's lent segments against the pool, which holds it."""

    cdef Arena arena
    cdef int slot

    def __cinit__(self, BlockPool pool not None, Arena arena not None):
        global next_slot
        for _ in range(SLOTS):
            self.slot, next_slot = next_slot, (next_slot + 1) % SLOTS
            if accounts[self.slot].space == NULL:
                break
        else:
            raise ValueError(f"{SLOTS} pools have lent to torch already; drop some of them")
        self.arena, pool._lender, pool.lent = arena, self, &arena.space.lent
        accounts[self.slot] = Accounts(
            arena.space, pool.limit, &pool._held, &pool._used, &pool._peak
        )

    def __dealloc__(self):
        if self.arena is not None:
            accounts[self.slot].space = NULL

    @property
    def functions(self):
        """The addresses of its functions to allocate and to free."""
        return <uintptr_t>allocators[self.slot], <uintptr_t>release
