from libc.stdint cimport uint64_t, uintptr_t

cdef enum:
    MAX_GPUS = 64

cdef enum Status:
    SUCCESS = 0
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NOT_READY = 600
    CAPTURE_IMPLICIT = 906

# The driver's calls on the hot path, with their CUDA 12.0 signatures.
cdef struct Table:
    int (*Init)(unsigned flags) noexcept nogil
    int (*DriverGetVersion)(int* version) noexcept nogil
    int (*GetErrorName)(int status, const char** name) noexcept nogil
    int (*DeviceGetCount)(int* count) noexcept nogil
    int (*DeviceGetAttribute)(int* value, int code, int gpu) noexcept nogil
    int (*DevicePrimaryCtxRetain)(void** context, int gpu) noexcept nogil
    int (*CtxGetCurrent)(void** context) noexcept nogil
    int (*CtxGetDevice)(int* gpu) noexcept nogil
    int (*CtxPushCurrent)(void* context) noexcept nogil
    int (*CtxPopCurrent)(void** context) noexcept nogil
    int (*ThreadExchangeStreamCaptureMode)(int* mode) noexcept nogil
    int (*PointerGetAttributes)(unsigned n, int* names, void** values, void* p) noexcept nogil
    int (*MemAllocFromPoolAsync)(void** p, size_t n, void* pool, void* stream) noexcept nogil
    int (*MemFreeAsync)(void* p, void* stream) noexcept nogil
    int (*MemcpyAsync)(void* dst, void* src, size_t n, void* stream) noexcept nogil
    int (*MemsetD32Async)(void* dst, unsigned word, size_t n, void* stream) noexcept nogil
    int (*EventCreate)(void** event, unsigned flags) noexcept nogil
    int (*EventDestroy)(void* event) noexcept nogil
    int (*EventRecord)(void* event, void* stream) noexcept nogil
    int (*EventQuery)(void* event) noexcept nogil
    int (*EventSynchronize)(void* event) noexcept nogil
    int (*StreamWaitEvent)(void* stream, void* event, unsigned flags) noexcept nogil
    int (*StreamQuery)(void* stream) noexcept nogil
    int (*StreamSynchronize)(void* stream) noexcept nogil
    int (*StreamGetCtx)(void* stream, void** context) noexcept nogil
    int (*StreamGetCaptureInfo)(
        void* stream, int* state, uint64_t* id, void** graph, void* nodes, size_t* count
    ) noexcept nogil
    int (*UserObjectCreate)(
        void** made, void* data, void (*destroy)(void*) noexcept nogil, unsigned n, unsigned flags
    ) noexcept nogil
    int (*GraphRetainUserObject)(void* graph, void* made, unsigned n, unsigned flags) noexcept nogil
    int (*LaunchKernel)(
        void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
        unsigned bz, unsigned shared, void* stream, void** arguments, void** extra
    ) noexcept nogil

cdef struct Scope:
    bint pushed
    int capture_mode

cdef struct Launch:
    void* function
    unsigned grid[3]
    unsigned block
    unsigned shared_bytes

cdef Table cu

cdef bint driver_present() noexcept
cpdef int check(int status, str call) except -1
cpdef int device_attribute(int gpu, int code) except? -1
cpdef int current_gpu() except -1
cpdef int require_gpu(int gpu) except -1
cdef bint has_started(int gpu) noexcept
cdef int gpu_of_context(void* context) except -1
cdef int enter_gpu(int gpu, Scope* scope) except -1
cdef void leave_gpu(Scope* scope) noexcept
cdef int queue_kernel(Launch* shape, void* stream, void* argument) except -1
cpdef int copy_bytes(uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream_handle) except -1
