"""A few small stages that are used in turn and never freed, outside the pools' accounts.

Taking a stage from a pool, and polling until it can go back, would cost as much as a small copy.
"""

from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from tenspan._core.allocate cimport read_contiguous
from tenspan._core.device cimport as_device
from tenspan._core.geometry cimport Geometry, bytes_for
from tenspan._core.handle cimport new_handle
from tenspan._core.objects cimport reference_count
from tenspan._core.pool cimport BlockPool
from tenspan._core.storage cimport Storage, new_storage

from tenspan._core.allocate import default_pool

cdef enum:
    SLOTS = 16
    SLOT_BYTES = 16 << 10

cdef list storages = []
cdef int turn = 0


cdef int make_slots() except -1:
    cdef BlockPool pool = default_pool(as_device("pinned"))
    cdef list made = [new_storage(pool.device, None, None) for _ in range(SLOTS)]
    cdef uintptr_t address = pool._source.obtain(SLOTS * SLOT_BYTES)
    cdef Storage storage
    if address:
        for storage in made:
            storage.start, storage.is_private = <char*>address, True
            address += SLOT_BYTES
        storages[:] = made
    return 0


cdef Handle free_slot(Handle like, DType dtype):
    """An idle stage in the shape of `like`; None if none fits or is free."""
    global turn
    cdef Geometry g
    read_contiguous(like, dtype, &g)
    if bytes_for(g.count, g.bits) > SLOT_BYTES:
        return None
    if not storages:
        make_slots()
        if not storages:
            return None
    cdef Storage storage = storages[turn]
    turn = (turn + 1) % SLOTS
    if reference_count(<PyObject*>storage) > 2:  # the list's and this one: a transfer has it
        return None
    if storage.usage is not None and not storage.usage.idle(False):
        return None
    g.data, storage.usage = storage.start, None
    return new_handle(storage, dtype, &g, False)
