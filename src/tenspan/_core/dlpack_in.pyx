"""Taking memory in from DLPack structures and capsules. Callers order the streams."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from libc.stdint cimport int64_t, intptr_t, uint64_t

from tenspan._core.device cimport HOST, from_code, locate_host
from tenspan._core.dlpack_abi cimport (
    FLAG_COPIED, FLAG_PADDED, FLAG_READ_ONLY, MAJOR_VERSION, Legacy,
)
from tenspan._core.dtype cimport from_dlpack_code
from tenspan._core.geometry cimport (
    MAX_RANK, as_tuple, count_elements, measure_span, set_row_major,
)
from tenspan._core.handle cimport new_handle
from tenspan._core.reshaping cimport reinterpret
from tenspan._core.retire cimport Resource
from tenspan._core.storage cimport Storage, hold_page_lock, new_storage


@cython.no_gc
@cython.final
@cython.internal
cdef class Imported(Resource):
    """The one call that a consumer owes a producer's deleter."""

    cdef Versioned* versioned
    cdef Legacy* legacy

    def __cinit__(self):
        self.is_import = True

    def __dealloc__(self):
        self.release()  # where the import failed

    cpdef int release(self) except -1:
        cdef Versioned* versioned = self.versioned
        cdef Legacy* legacy = self.legacy
        self.versioned, self.legacy = NULL, NULL
        if versioned != NULL and versioned.deleter != NULL:
            versioned.deleter(versioned)
        if legacy != NULL and legacy.deleter != NULL:
            legacy.deleter(legacy)
        return 0


cdef inline bint read_usual_axes(DLTensor* tensor, Geometry* g, char** stop) noexcept:
    """Counts and measures in one pass. False unless all is positive, and far from overflowing."""
    cdef int64_t length, stride, count = 1, last = 0
    cdef int axis
    for axis in range(g.rank):
        length, stride = tensor.shape[axis], tensor.strides[axis]
        if (<uint64_t>(stride | count >> 12) | <uint64_t>length - 1) >= 1 << 23:
            return False
        g.shape[axis], g.strides[axis] = length, stride
        count, last = count * length, last + stride * (length - 1)
    if <intptr_t>g.data <= 0:
        return False
    g.count, stop[0] = count, g.data + (last + 1) * (g.bits >> 3)
    return True


cdef DType read_tensor(DLTensor* tensor, Geometry* g, char** start, char** stop):
    """Also gives the bytes that the elements touch."""
    cdef DType element = from_dlpack_code(tensor.code, tensor.bits)
    cdef bint paired = tensor.bits == 4 and tensor.lanes == 2  # its shape counts bytes
    if element is None or not (tensor.lanes == 1 or paired):
        raise BufferError(
            f"tenspan has no dtype for DLPack code {tensor.code} with {tensor.bits} bits and "
            f"{tensor.lanes} lanes; convert it, or view it as bytes, in its own library"
        )
    if not 0 <= tensor.ndim <= MAX_RANK:
        raise BufferError(f"cannot import rank {tensor.ndim}: it is at most {<int>MAX_RANK}")
    g.data, g.nibble = <char*>tensor.data + tensor.byte_offset, 0
    g.rank, g.bits = tensor.ndim, 8 if paired else tensor.bits
    if tensor.bits >= 8 and tensor.strides != NULL and tensor.data != NULL:
        start[0] = g.data
        if read_usual_axes(tensor, g, stop):
            return element
    for axis in range(g.rank):
        g.shape[axis] = tensor.shape[axis]
    count_elements(g)
    if tensor.strides == NULL:
        set_row_major(g)
    else:
        for axis in range(g.rank):
            g.strides[axis] = tensor.strides[axis]
    if tensor.data == NULL and g.count:
        raise BufferError(
            f"this tensor of shape {as_tuple(g.shape, g.rank)} has no memory: it is a fake one, "
            "or its storage was freed; pass a real tensor"
        )
    if paired:
        if g.rank == 0:
            g.rank, g.shape[0], g.strides[0] = 1, 1, 1
        try:
            reinterpret(g, 4)
        except ValueError:
            raise BufferError(
                "pairs of 4-bit elements need a contiguous last axis; make it contiguous first"
            ) from None
    measure_span(g, start, stop)
    return element


cdef Device read_device(DLTensor* tensor, char* start, char* stop):
    cdef Device device = from_code(tensor.device_type, tensor.device_id)
    if device is None:
        raise BufferError(
            f"cannot import from DLPack device type {tensor.device_type}; "
            "move it to the CPU or a CUDA GPU first"
        )
    return locate_host(start, stop) if device is HOST and start != stop else device


cdef Handle import_tensor(DLTensor* tensor, Imported imported, bint readonly, object owner):
    cdef Geometry g
    cdef char* start
    cdef char* stop
    cdef DType element = read_tensor(tensor, &g, &start, &stop)
    cdef Storage storage = new_storage(read_device(tensor, start, stop), imported, owner)
    storage.start, storage.stop = start, stop
    hold_page_lock(storage, g.data)
    return new_handle(storage, element, &g, readonly)


cdef Handle import_versioned(Versioned* managed, object owner):
    """Takes over `managed`, whose deleter runs once even if this raises."""
    cdef Imported imported = Imported.__new__(Imported)
    imported.versioned = managed
    return read_versioned(managed, imported, owner)


cdef Handle view_versioned(Versioned* managed):
    """Leaves the deleter to the caller, until `take_over`."""
    return read_versioned(managed, Imported.__new__(Imported), None)


cdef void take_over(Handle view, Versioned* managed) noexcept:
    (<Imported>view.storage.resource).versioned = managed


cdef inline Handle read_versioned(Versioned* managed, Imported imported, object owner):
    if managed.major != MAJOR_VERSION:
        raise BufferError(f"DLPack {managed.major}.{managed.minor} is unknown; tenspan reads 1.x")
    if managed.flags & FLAG_PADDED and managed.tensor.bits < 8:
        raise BufferError(
            "these 4-bit elements fill a byte each, but tenspan packs two to a byte; "
            "convert them in their own library"
        )
    return import_tensor(&managed.tensor, imported, managed.flags & FLAG_READ_ONLY, owner)


cpdef Handle from_capsule(object capsule, object owner=None):
    cdef Versioned* managed
    cdef Imported imported
    if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        managed = <Versioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        PyCapsule_SetName(capsule, b"used_dltensor_versioned")
        return import_versioned(managed, owner)
    if not PyCapsule_IsValid(capsule, b"dltensor"):
        raise ValueError(f"{capsule!r} is not an unused DLPack capsule; each can be taken once")
    imported = Imported.__new__(Imported)
    imported.legacy = <Legacy*>PyCapsule_GetPointer(capsule, b"dltensor")
    PyCapsule_SetName(capsule, b"used_dltensor")
    return import_tensor(&imported.legacy.tensor, imported, False, owner)


def holds_a_copy(capsule):
    if not PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        return False
    cdef Versioned* managed = <Versioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    return managed.major == MAJOR_VERSION and managed.flags & FLAG_COPIED != 0


cdef ExchangeTable* table_of(object cls) except? NULL:
    """The class's DLPack C table, if it has one of our major version."""
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        return NULL
    cdef ExchangeTable* table = <ExchangeTable*>PyCapsule_GetPointer(
        capsule, b"dlpack_exchange_api"
    )
    while table != NULL and table.major != MAJOR_VERSION:
        table = table.older
    return table
