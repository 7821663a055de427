from libc.stdint cimport int64_t


cdef extern from "rank.h":
    enum: MAX_RANK

# Where a tensor's elements lie. `strides` are in elements.
cdef struct Geometry:
    char* data
    int nibble
    int bits
    int rank
    int64_t count
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]


cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*) nogil
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*) nogil


cdef inline int64_t bytes_for(int64_t count, int bits) noexcept nogil:
    return (count >> 1) + (count & 1) if bits == 4 else count * (bits >> 3)


cdef inline void advance(Geometry* g, int64_t elements) noexcept nogil:
    if g.bits == 4:
        elements += g.nibble
        g.data += elements >> 1
        g.nibble = elements & 1
    else:
        g.data += elements * (g.bits >> 3)


cdef tuple as_tuple(int64_t* values, int length)
cdef int64_t read_int(object value, str what) except? -1
cdef int read_ints(object values, int64_t* into, str what) except -1
cdef int64_t read_count(object value, int bits, str what) except -1
cdef int64_t read_capacity(object capacity, Geometry* g) except -1
cdef int read_shape(object shape, int bits, Geometry* g) except -1
cdef int count_elements(Geometry* g) except -1
cdef void set_row_major(Geometry* g) noexcept
cdef bint is_row_major(int64_t* shape, int64_t* strides, int rank) noexcept
cdef int steps_from_bytes(Geometry* g) noexcept
cdef int measure_span(Geometry* g, char** start, char** stop) except -1
