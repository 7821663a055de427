# The structures of DLPack 1.3.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    MAJOR_VERSION = 1
    MINOR_VERSION = 3

cdef enum:
    FLAG_READ_ONLY = 1
    FLAG_COPIED = 2
    FLAG_PADDED = 4

cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct Legacy:
    DLTensor tensor
    void* manager
    void (*deleter)(Legacy*) noexcept nogil

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* manager
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor

ctypedef void (*SetError)(void* context, const char* kind, const char* text) noexcept nogil

cdef struct ExchangeTable:
    uint32_t major
    uint32_t minor
    ExchangeTable* older
    int (*allocate)(DLTensor* like, Versioned** made, void* context, SetError) noexcept nogil
    int (*export)(object tensor, Versioned** made) except -1
    int (*build)(Versioned* managed, PyObject** made) except -1
    int (*borrow)(object tensor, DLTensor* view) except -1
    int (*current_stream)(int32_t device_type, int32_t device_id, void** stream) except -1
