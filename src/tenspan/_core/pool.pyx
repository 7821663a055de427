"""The cache of blocks in front of every source of memory, and its accounts."""

cimport cython
from libc.stdint cimport INT64_MAX

from tenspan._core.access cimport note_arrival
from tenspan._core.device cimport CPU, CUDA
from tenspan._core.retire cimport Retired, collect, collect_some, waiting
from tenspan._core.storage cimport new_storage
from tenspan._core.stream cimport StreamRef
from tenspan._core.stream_choice cimport as_stream

from tenspan._core.errors import DeviceError


cdef extern from *:
    int leading_zeros "__builtin_clzll"(unsigned long long)

cdef extern from "poison.h":
    void poison_past(uintptr_t block, size_t size, size_t usable)

cdef enum:
    # Below it, sizes round up to four classes for each power of two; from it on, to pages.
    LARGE = 1 << 20
    # What stays in front of a source that caches, when it is asked for more.
    FRONT_CACHE = 32 << 20

# Blocks of collected pools, whose release would have stalled the GPU.
cdef list orphans = []
cdef int64_t nothing_lent = 0


cdef inline int64_t round_up(int64_t size, int64_t unit) noexcept:
    return (size + unit - 1) & -unit


cdef inline void count_use(BlockPool pool, int64_t nbytes) noexcept:
    pool._used += nbytes
    pool._peak = max(pool._peak, pool._used + pool.lent[0])


cdef inline void open_up_to(BlockPool pool, Block block, int64_t nbytes) noexcept:
    if pool.device.code == CPU:
        poison_past(block.address, block.size, nbytes)


cdef object asleep_error(str subject):
    return DeviceError(f"{subject} is asleep; call the pool's wake() first")


cdef int check_awake(Storage storage) except -1:
    if (<Block>storage.resource).pool.is_asleep:
        raise asleep_error("this tensor's pool")
    return 0


@cython.no_gc
@cython.final
cdef class Block(Resource):
    cpdef int release(self) except -1:
        cdef BlockPool pool = self.pool
        self.pool = None
        return pool.give_back(self)

    @property
    def can_sleep(self):
        return self.pool._can_sleep

    def extend(self, int64_t nbytes):
        """Puts `nbytes` of the block to use, if it has that many."""
        if nbytes > self.size:
            return False
        self.pool._count_use(nbytes - self.requested)
        self.requested = nbytes
        open_up_to(self.pool, self, nbytes)
        return True


cdef int shelve(dict cache, Block block) except -1:
    """No shelf is ever empty, even if this fails."""
    shelf = cache.get(block.size)
    if shelf is None:
        new_shelf = [block]
        shelf = cache.setdefault(block.size, new_shelf)
        if shelf is new_shelf:
            return 0
    (<list>shelf).append(block)
    return 0


@cython.no_gc_clear
cdef class BlockPool:
    """`_used` counts the bytes asked for; `_held`, whole blocks, lent or cached."""

    def __cinit__(self):
        self.lent = &nothing_lent

    def __init__(
        self, Device device not None, Source source not None, limit, cache_limit, bint can_sleep
    ):
        if self._source is not None:
            raise TypeError("this pool is in use already; make a new Pool")
        self.device, self._source, self.cache, self._can_sleep = device, source, {}, can_sleep
        self.limit = INT64_MAX if limit is None else limit
        self._cache_limit = INT64_MAX if cache_limit is None else cache_limit

    def __del__(self):
        if self._source is None:
            return
        self._cache_limit = 0
        if self._source.release_waits:
            orphans.append(self)
        else:
            self._evict(0)

    @property
    def asleep(self):
        """Whether `sleep` has given the pool's memory back."""
        return self.is_asleep

    @property
    def _lent(self):
        return self.lent[0]

    def _require_awake(self):
        if self.is_asleep:
            raise asleep_error("this pool")

    cdef int64_t block_size(self, int64_t nbytes) noexcept:
        cdef int64_t unit = self._source.page if nbytes >= LARGE else self._source.alignment
        if nbytes < LARGE and self.limit == INT64_MAX:  # under a limit, no byte is wasted
            unit = max(unit, (<int64_t>1 << 63 - leading_zeros(nbytes)) >> 2)
        return round_up(nbytes, unit)

    cdef Storage take(self, int64_t nbytes, int64_t headroom, object stream):
        """A storage of `nbytes`, whose block has `headroom` more where that costs no failure."""
        cdef Storage storage
        if self.is_asleep:
            raise asleep_error("this pool")
        if waiting:
            collect_some(False)
        if nbytes > INT64_MAX >> 1:
            raise self._out_of_memory(nbytes)
        cdef int64_t size = self.block_size(nbytes + (headroom if self.limit == INT64_MAX else 0))
        cdef Block block = self.take_cached(size)
        if block is None and waiting:
            storage = self.take_busy(nbytes, size, stream)
            if storage is not None:
                return storage
            collect()
            block = self.take_cached(size)
        if block is None:
            block = self.take_nearest(size) or self.obtain(size)
        if block is None:
            self._reclaim(nbytes)
            block = self.obtain(self.block_size(nbytes))
        if block is None:
            self._require_awake()  # Another thread may have put it to sleep meanwhile.
            raise self._out_of_memory(nbytes)
        return self.lend(block, nbytes)

    cdef Block take_cached(self, int64_t size):
        cdef Block block = self.newest
        cdef list shelf
        if block is not None and block.size == size:
            self.newest = None
        else:
            key = <object>size
            shelf = self.cache.get(key)
            if shelf is None:
                return None
            block = shelf.pop()
            if not shelf:
                del self.cache[key]
        self.cached -= size
        return block

    cdef Block take_nearest(self, int64_t size):
        """A cached large block that is at most a quarter too big."""
        if size < LARGE or self.limit != INT64_MAX:
            return None
        self.shelve_newest()
        fitting = [other for other in list(self.cache) if size <= other <= size + size // 4]
        return self.take_cached(min(fitting)) if fitting else None

    cdef Storage take_busy(self, int64_t nbytes, int64_t size, object spec):
        """A dropped GPU block whose pending work is all on the stream that will use it first.

        The new storage inherits that work, so use on any other stream waits for it. Without this,
        a loop that outruns the GPU would need new memory in every turn. Where no stream is named,
        the bare address may be used anywhere, so the block must be idle.
        """
        cdef Retired retired
        cdef Block block
        cdef Storage storage
        if self.device.code != CUDA or spec is None:
            return None
        cdef StreamRef stream = as_stream(spec, self.device.index)
        for retired in waiting:
            if type(retired.resource) is not Block:
                continue
            block = <Block>retired.resource
            if block.pool is self and size <= block.size <= size + size // 4:
                if retired.usage.only_on(stream):
                    break
        else:
            return None
        storage = new_storage(self.device, None, None)
        waiting.remove(retired)
        count_use(self, nbytes - block.requested)
        block.requested, block.zeroed = nbytes, False
        storage.resource, storage.usage, retired.usage = block, retired.usage, None
        storage.is_private, storage.usage.standing_consumers = True, []
        if self._can_sleep:
            storage.check_unmoved = check_awake
        note_arrival(storage, stream, 0)  # so that unordered work waits for it too
        return storage

    cdef Block obtain(self, int64_t size):
        cdef Block block = Block.__new__(Block)
        if self._source.release_waits:
            self._settle()
        elif self._source.caches and self.cached > FRONT_CACHE:
            self._evict(0)  # the source can merge them into what is needed now
        if not self._reserve(size):
            return None
        try:
            block.address = self._source.obtain(size)
        finally:
            if block.address == 0:
                self._held -= size
        block.trivial = True
        block.size, block.zeroed = size, <size_t>size >= self._source.zeroed_from
        return block if block.address else None

    cdef Storage lend(self, Block block, int64_t nbytes):
        cdef Storage storage
        block.pool, block.requested = self, nbytes
        count_use(self, nbytes)
        open_up_to(self, block, nbytes)
        try:
            storage = new_storage(self.device, block, None)
        except MemoryError:
            block.release()
            raise
        storage.is_private = True
        if self._can_sleep:
            storage.check_unmoved = check_awake
        return storage

    cdef int give_back(self, Block block) except -1:
        self._used -= block.requested
        block.zeroed = False
        open_up_to(self, block, 0)
        if (block.size > self._cache_limit or self.is_asleep) and not self._source.release_waits:
            return self.discard(block)
        if self.newest is not None:
            self.shelve_newest()
        self.newest = block
        self.cached += block.size
        if self.cached > self._cache_limit and not self._source.release_waits:
            self._evict(self._cache_limit)
        return 0

    cdef int shelve_newest(self) except -1:
        cdef Block block
        while self.newest is not None:  # making a shelf can start a collection, which frees more
            block, self.newest = self.newest, None
            try:
                shelve(self.cache, block)
            except MemoryError:
                self.cached -= block.size
                self.discard(block)
        return 0

    cdef int discard(self, Block block) except -1:
        self._held -= block.size
        open_up_to(self, block, block.size)  # the addresses may be mapped again
        try:
            self._source.release(block.address, block.size)
        except DeviceError:  # the context is lost, or this is a forked child: so is the memory
            pass
        return 0

    cpdef int _evict(self, int64_t keep) except -1:
        """Releases cached blocks, of the sizes cached longest first, down to `keep` bytes."""
        cdef Block block
        while self.cached > keep:
            self.shelve_newest()
            block = self.take_cached(next(iter(self.cache), 0))
            if block is None:
                break
            self.discard(block)
        return 0

    cpdef bint _reserve(self, int64_t size) except -1:
        """Adds `size` to what is held, if the limit allows it once the cache has made room."""
        cdef int64_t limit = self.limit - self.lent[0]
        if size > limit - (self._held - self.cached):
            return False
        if size > limit - self._held:
            self._evict(limit - size - (self._held - self.cached))
        if size > limit - self._held:
            return False
        self._held += size
        return True

    cpdef int _count_use(self, int64_t nbytes) except -1:
        count_use(self, nbytes)
        return 0

    def _reclaim(self, size):
        """Frees what could make room for a block that did not fit."""
        raise NotImplementedError

    def _out_of_memory(self, nbytes):
        raise NotImplementedError

    def _settle(self):
        """Makes the releases that were put off because they stall the GPU."""
        while orphans:
            orphans.pop()._evict(0)
        self._evict(self._cache_limit)
