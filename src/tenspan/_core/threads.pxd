from libc.stdint cimport int64_t

ctypedef void (*Task)(void* context, int64_t index) noexcept nogil

cdef void run_parallel(Task task, void* context, int64_t count) noexcept nogil
cdef int run_parallel_beside(Task task, void* context, int64_t count, object other_work) except -1
