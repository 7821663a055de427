"""Ranges of reserved addresses, each with pages of its own.

On a GPU the segments of a space lie side by side in one reservation, so that one call of the driver
can cover many. torch adds and removes segments while it holds its allocator's lock, so nothing here
waits for the GIL.
"""

from libc.stdint cimport SIZE_MAX, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memmove
from posix.mman cimport (
    MADV_DONTNEED, PROT_NONE, PROT_READ, PROT_WRITE, madvise, mprotect, munmap,
)

from tenspan._core.driver cimport SUCCESS, check, cu, enter_gpu, leave_gpu
from tenspan._core.source cimport new_pages

from tenspan._core.driver import newer_call
from tenspan._core.errors import DeviceError, OutOfMemoryError


cdef extern from * nogil:
    """
    #include <pthread.h>
    /* The first guards the list of spaces, and those on the host. The second is held across the
       driver's calls, so it is taken first, and never by a thread that only looks. */
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER, gpu_mutex = PTHREAD_MUTEX_INITIALIZER;
    static void lock(void) { pthread_mutex_lock(&mutex); }
    static void unlock(void) { pthread_mutex_unlock(&mutex); }
    static void lock_gpus(void) { pthread_mutex_lock(&gpu_mutex); }
    static void unlock_gpus(void) { pthread_mutex_unlock(&gpu_mutex); }
    static void in_child(void) { unlock(), pthread_mutex_init(&gpu_mutex, NULL); }
    static void hold_across_forks(void) { pthread_atfork(lock, unlock, in_child); }
    """
    void lock()
    void unlock()
    void lock_gpus()
    void unlock_gpus()
    void hold_across_forks()

cdef enum:
    HUGE_PAGE = 2 << 20
    ADDRESSES_PER_BYTE = 4  # Gaps, and room to grow, need addresses too.
    CUDA_12 = 12000
    PINNED_TO_DEVICE = 1
    READ_WRITE = 3
    RELAXED_CAPTURE = 2
    HAS_VIRTUAL_MEMORY = 102


cdef struct Kind:  # CUmemAllocationProp
    int type
    int handle_types
    int location_type
    int gpu
    uint64_t unused[2]


cdef struct Access:  # CUmemAccessDesc
    int location_type
    int gpu
    int flags


cdef struct Calls:
    int (*CtxSynchronize)() noexcept nogil
    int (*MemGetInfo)(size_t* free, size_t* total) noexcept nogil
    int (*MemGetAllocationGranularity)(size_t* granule, Kind* kind, int which) noexcept nogil
    int (*MemAddressReserve)(uintptr_t* p, size_t n, size_t to, uintptr_t, uint64_t) noexcept nogil
    int (*MemAddressFree)(uintptr_t p, size_t n) noexcept nogil
    int (*MemCreate)(uint64_t* pages, size_t n, Kind* kind, uint64_t flags) noexcept nogil
    int (*MemRelease)(uint64_t pages) noexcept nogil
    int (*MemMap)(uintptr_t p, size_t n, size_t offset, uint64_t pages, uint64_t) noexcept nogil
    int (*MemUnmap)(uintptr_t p, size_t n) noexcept nogil
    int (*MemSetAccess)(uintptr_t p, size_t n, Access* access, size_t count) noexcept nogil


cdef Calls calls
cdef Space* spaces = NULL
cdef int sleepers = 0

hold_across_forks()


cdef int load_calls() except -1:
    cdef uintptr_t* table = <uintptr_t*>&calls
    names = (
        "CtxSynchronize MemGetInfo MemGetAllocationGranularity MemAddressReserve MemAddressFree "
        "MemCreate MemRelease MemMap MemUnmap MemSetAccess"
    )
    for number, name in enumerate(names.split()):
        table[number] = newer_call(f"cu{name}".encode(), CUDA_12)
    return 0


cdef Space* new_space() except NULL:
    """It is on the host until `reserve`, and its owner is the caller."""
    global spaces
    cdef Space* space = <Space*>calloc(1, sizeof(Space))
    if space == NULL:
        raise MemoryError
    space.granule, space.is_mapped, space.has_owner = HUGE_PAGE, True, True
    lock()
    space.next, spaces = spaces, space
    unlock()
    return space


cdef int reserve(Space* space, int gpu) except -1:
    cdef Scope scope
    cdef size_t unused, total, granule
    cdef int supported = 0
    cdef Kind kind
    enter_gpu(gpu, &scope)
    try:
        cu.DeviceGetAttribute(&supported, HAS_VIRTUAL_MEMORY, gpu)
        if not supported:
            raise DeviceError(
                f"cuda:{gpu} has no virtual memory management, which sleeping and lending need"
            )
        load_calls()
        space.gpu = gpu
        kind = kind_of(space)
        check(cu.CtxGetCurrent(&space.context), "cuCtxGetCurrent")
        status = calls.MemGetAllocationGranularity(&granule, &kind, 0)
        check(status, "cuMemGetAllocationGranularity")
        check(calls.MemGetInfo(&unused, &total), "cuMemGetInfo")
        space.granule = max(granule, space.granule)
        total = ADDRESSES_PER_BYTE * total // space.granule * space.granule
        if calls.MemAddressReserve(&space.base, total, space.granule, 0, 0) != SUCCESS:
            space.base = 0
            raise OutOfMemoryError(f"cuda:{gpu} has no addresses left for a pool; drop some pools")
        space.span = total
    finally:
        leave_gpu(&scope)
    return 0


cdef void enter(Space* space, Scope* scope) noexcept nogil:
    if space.context == NULL:
        lock()
    else:
        lock_gpus()
    scope.pushed = space.context != NULL and cu.CtxPushCurrent(space.context) == SUCCESS
    if scope.pushed:
        scope.capture_mode = RELAXED_CAPTURE
        cu.ThreadExchangeStreamCaptureMode(&scope.capture_mode)


cdef void leave(Space* space, Scope* scope) noexcept nogil:
    """It ends a space that has no owner and no segment."""
    global sleepers
    cdef void* context
    cdef Space** link = &spaces
    cdef bint is_gpu = space.context != NULL
    if not (space.has_owner or space.count):
        if is_gpu:
            lock()
        while link[0] != space:
            link = &link[0].next
        link[0], sleepers = space.next, sleepers - space.is_asleep
        if is_gpu:
            unlock()
        if space.base:
            calls.MemAddressFree(space.base, space.span)
        free(space.segments)
        free(space)
    if scope.pushed:
        cu.ThreadExchangeStreamCaptureMode(&scope.capture_mode)
        cu.CtxPopCurrent(&context)
    if is_gpu:
        unlock_gpus()
    else:
        unlock()


cdef Kind kind_of(Space* space) noexcept nogil:
    cdef Kind kind
    kind.type, kind.handle_types, kind.location_type = PINNED_TO_DEVICE, 0, PINNED_TO_DEVICE
    kind.gpu, kind.unused[0], kind.unused[1] = space.gpu, 0, 0
    return kind


cdef int map_run(Space* space, Segment* run, size_t count) noexcept nogil:
    """Gives pages to all of these neighbours, or to none. Returns the driver's status."""
    cdef Kind kind = kind_of(space)
    cdef Access access = Access(PINNED_TO_DEVICE, space.gpu, READ_WRITE)
    cdef uint64_t pages
    cdef size_t mapped = 0, number
    cdef int status = SUCCESS
    for number in range(count):
        status = calls.MemCreate(&pages, run[number].size, &kind, 0)
        if status == SUCCESS:
            status = calls.MemMap(run[number].address, run[number].size, 0, pages, 0)
            calls.MemRelease(pages)  # The mapping holds them from here on.
        if status != SUCCESS:
            break
        mapped += run[number].size
    if status == SUCCESS:
        status = calls.MemSetAccess(run.address, mapped, &access, 1)
    if status != SUCCESS and mapped:
        calls.MemUnmap(run.address, mapped)
    return status


cdef size_t run_length(Space* space, size_t first, size_t enough=SIZE_MAX) noexcept nogil:
    """How many segments from `first` on are neighbours, until they have `enough` bytes."""
    cdef Segment* each = space.segments + first
    cdef size_t count = 1
    while first + count < space.count and each.address + each.size == each[1].address:
        if each[1].address - space.segments[first].address >= enough:
            break
        each, count = each + 1, count + 1
    return count


cdef size_t run_bytes(Segment* run, size_t count) noexcept nogil:
    return run[count - 1].address + run[count - 1].size - run.address


cdef void unmap_before(Space* space, size_t stop) noexcept nogil:
    cdef size_t first = 0, count
    cdef Segment* run
    while first < stop:
        run, count = space.segments + first, min(run_length(space, first), stop - first)
        if space.context != NULL:
            calls.MemUnmap(run.address, run_bytes(run, count))
        else:
            madvise(<void*>run.address, run_bytes(run, count), MADV_DONTNEED)
        first += count


cdef bint has_room(Space* space) noexcept nogil:
    cdef void* larger
    if space.count == space.capacity:
        larger = realloc(space.segments, (2 * space.capacity + 16) * sizeof(Segment))
        if larger == NULL:
            return False
        space.segments, space.capacity = <Segment*>larger, 2 * space.capacity + 16
    return True


cdef bint give_pages(Space* space, Segment* part) noexcept nogil:
    if space.context == NULL:
        return mprotect(<void*>part.address, part.size, PROT_READ | PROT_WRITE) == 0
    return map_run(space, part, 1) == SUCCESS


cdef uintptr_t new_segment(Space* space, size_t size, size_t span, bint is_lent) noexcept nogil:
    cdef Segment segment = Segment(space.base, size, span, 0, is_lent, False)
    cdef size_t place = 0
    if space.context == NULL:
        segment.address = new_pages(span, PROT_NONE)
        while place < space.count and space.segments[place].address < segment.address:
            place += 1
    else:
        while place < space.count and space.segments[place].address - segment.address < span:
            segment.address = space.segments[place].address + space.segments[place].span
            place += 1
        if span > space.base + space.span - segment.address:
            return 0
    if segment.address == 0 or not give_pages(space, &segment):
        if segment.address and space.context == NULL:
            munmap(<void*>segment.address, span)
        return 0
    memmove(
        space.segments + place + 1, space.segments + place, (space.count - place) * sizeof(Segment)
    )
    space.segments[place] = segment
    space.count += 1
    space.size += size
    return segment.address


cdef uintptr_t add_segment(Space* space, size_t size, size_t span, bint is_lent) noexcept nogil:
    """Sizes are multiples of the granule. The address is 0 if there is no memory, or it sleeps."""
    cdef Scope scope
    cdef uintptr_t address = 0
    enter(space, &scope)
    if not (space.is_asleep or space.is_frozen) and has_room(space):
        address = new_segment(space, size, span, is_lent)
    leave(space, &scope)
    return address


cdef void sweep(Space* space) noexcept nogil:
    cdef size_t kept = 0, number
    cdef Segment each
    for number in range(space.count):
        each = space.segments[number]
        if not each.is_dead:
            space.segments[kept] = each
            kept += 1
            continue
        if space.context == NULL:
            munmap(<void*>each.address, each.span)
        elif space.is_mapped:
            calls.MemUnmap(each.address, each.size)
        if each.backup:
            munmap(<void*>each.backup, each.size)
        space.size -= each.size
        if each.is_lent:
            add_lent(space, -<int64_t>each.size)
    space.count = kept


cdef void remove_segment(Space* space, uintptr_t address) noexcept nogil:
    cdef Scope scope
    cdef size_t number
    enter(space, &scope)
    for number in range(space.count):
        if space.segments[number].address == address:
            space.segments[number].is_dead = True
    if not space.is_frozen:
        sweep(space)
    leave(space, &scope)


cdef Space* space_of(uintptr_t address) noexcept nogil:
    """The GPU space around `address`, if any. A segment there keeps it from ending."""
    lock()
    cdef Space* space = spaces
    while space != NULL and not space.base <= address < space.base + space.span:
        space = space.next
    unlock()
    return space


cdef void mark_asleep(Space* space, bint is_asleep) noexcept nogil:
    global sleepers
    lock()
    sleepers += is_asleep - space.is_asleep
    space.is_asleep = is_asleep
    unlock()


cdef bint is_asleep_at(uintptr_t address) noexcept nogil:
    cdef bint found = False
    cdef size_t number
    if not sleepers:
        return False
    lock()
    cdef Space* space = spaces
    while space != NULL:
        if space.is_asleep:
            found |= address - space.base < space.span
            for number in range(space.count if space.context == NULL else 0):
                found |= address - space.segments[number].address < space.segments[number].span
        space = space.next
    unlock()
    return found


cdef int synchronize_context() noexcept nogil:
    return calls.CtxSynchronize()


cdef void wait_for_work(Space* space) noexcept nogil:
    cdef void* context
    cdef int capture_mode = RELAXED_CAPTURE
    if space.is_mapped and cu.CtxPushCurrent(space.context) == SUCCESS:
        cu.ThreadExchangeStreamCaptureMode(&capture_mode)
        calls.CtxSynchronize()
        cu.ThreadExchangeStreamCaptureMode(&capture_mode)
        cu.CtxPopCurrent(&context)


def has_orphans():
    """Whether a framework holds memory that a pool lent before it was dropped."""
    cdef bint found = False
    lock()
    cdef Space* space = spaces
    while space != NULL:
        found |= space.lent > 0 and not space.has_owner
        space = space.next
    unlock()
    return found
