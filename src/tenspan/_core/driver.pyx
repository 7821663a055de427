"""The CUDA driver: a table of its hot calls, contexts, and statuses as exceptions."""

cimport cython
from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym

import os

from tenspan._core.errors import DeviceError

ctypedef int (*GetProcAddress)(const char*, void*, int, uint64_t, int*) noexcept nogil

cdef enum:
    # Newer versions change signatures, so never ask for the driver's own.
    SIGNATURE_VERSION = 12000
    LEGACY_STREAM_ENTRY_POINTS = 1
    RELAXED_CAPTURE = 2

cdef str FORKED = "CUDA does not survive a fork (start the process with 'spawn')"

cdef bint searched = False
cdef bint present = False
cdef int gpu_count = -1
cdef str why_no_gpu = "no NVIDIA driver for CUDA 12 or later (libcuda.so.1) was found"
cdef void* primary_contexts[MAX_GPUS]
cdef GetProcAddress get_proc_address

# The driver's answers so far, by GPU and attribute code.
known_attributes = {}


cdef bint bind(const char* name, void* slot) noexcept:
    cdef int found
    get_proc_address(name, slot, SIGNATURE_VERSION, LEGACY_STREAM_ENTRY_POINTS, &found)
    return (<void**>slot)[0] != NULL


cdef bint driver_present() noexcept:
    """Fills the table once. That loads the library but does not start CUDA."""
    global searched, present, get_proc_address
    if searched:
        return present
    searched = True
    cdef void* library = dlopen(b"libcuda.so.1", RTLD_NOW)
    if library != NULL:
        get_proc_address = <GetProcAddress>dlsym(library, b"cuGetProcAddress_v2")
    present = (
        get_proc_address != NULL
        and bind(b"cuInit", &cu.Init)
        and bind(b"cuDriverGetVersion", &cu.DriverGetVersion)
        and bind(b"cuGetErrorName", &cu.GetErrorName)
        and bind(b"cuDeviceGetCount", &cu.DeviceGetCount)
        and bind(b"cuDeviceGetAttribute", &cu.DeviceGetAttribute)
        and bind(b"cuDevicePrimaryCtxRetain", &cu.DevicePrimaryCtxRetain)
        and bind(b"cuCtxGetCurrent", &cu.CtxGetCurrent)
        and bind(b"cuCtxGetDevice", &cu.CtxGetDevice)
        and bind(b"cuCtxPushCurrent", &cu.CtxPushCurrent)
        and bind(b"cuCtxPopCurrent", &cu.CtxPopCurrent)
        and bind(b"cuThreadExchangeStreamCaptureMode", &cu.ThreadExchangeStreamCaptureMode)
        and bind(b"cuPointerGetAttributes", &cu.PointerGetAttributes)
        and bind(b"cuMemAllocFromPoolAsync", &cu.MemAllocFromPoolAsync)
        and bind(b"cuMemFreeAsync", &cu.MemFreeAsync)
        and bind(b"cuMemcpyAsync", &cu.MemcpyAsync)
        and bind(b"cuMemsetD32Async", &cu.MemsetD32Async)
        and bind(b"cuEventCreate", &cu.EventCreate)
        and bind(b"cuEventDestroy", &cu.EventDestroy)
        and bind(b"cuEventRecord", &cu.EventRecord)
        and bind(b"cuEventQuery", &cu.EventQuery)
        and bind(b"cuEventSynchronize", &cu.EventSynchronize)
        and bind(b"cuStreamWaitEvent", &cu.StreamWaitEvent)
        and bind(b"cuStreamQuery", &cu.StreamQuery)
        and bind(b"cuStreamSynchronize", &cu.StreamSynchronize)
        and bind(b"cuStreamGetCtx", &cu.StreamGetCtx)
        and bind(b"cuStreamGetCaptureInfo", &cu.StreamGetCaptureInfo)
        and bind(b"cuUserObjectCreate", &cu.UserObjectCreate)
        and bind(b"cuGraphRetainUserObject", &cu.GraphRetainUserObject)
        and bind(b"cuLaunchKernel", &cu.LaunchKernel)
    )
    return present


cdef str status_name(int status):
    cdef const char* name = NULL
    if driver_present():
        cu.GetErrorName(status, &name)
    return f"{name.decode() if name != NULL else 'unknown error'} ({status})"


cpdef int check(int status, str call) except -1:
    """Raises `DeviceError` unless the driver's `call` succeeded."""
    if status != SUCCESS:
        raise DeviceError(f"the CUDA driver refused {call}: {status_name(status)}")
    return 0


def driver_version():
    """Such as 13000 for CUDA 13.0; None without a driver."""
    cdef int version
    return version if driver_present() and cu.DriverGetVersion(&version) == SUCCESS else None


def newer_call(bytes name not None, int version):
    """The address of a call as CUDA `version` declares it; 0 if the driver is older."""
    cdef void* function = NULL
    cdef int found
    if (driver_version() or 0) >= version:
        get_proc_address(name, &function, version, LEGACY_STREAM_ENTRY_POINTS, &found)
    return <uintptr_t>function


def device_count():
    """The number of GPUs: 0 without a driver. This starts CUDA."""
    global gpu_count, why_no_gpu
    cdef int status, count = 0
    if gpu_count < 0:
        if driver_present():
            with nogil:
                status = cu.Init(0)
            if status == SUCCESS:
                status = cu.DeviceGetCount(&count)
            why_no_gpu = f"the driver found none: {status_name(status)}"
            if status == NOT_INITIALIZED:  # another library had started it in the parent
                why_no_gpu = FORKED
        gpu_count = min(count, MAX_GPUS)
    return gpu_count


def _forget_gpus():
    global gpu_count, why_no_gpu
    if gpu_count > 0:
        gpu_count, why_no_gpu = 0, FORKED


os.register_at_fork(after_in_child=_forget_gpus)


cpdef int require_gpu(int gpu) except -1:
    if 0 <= gpu < gpu_count or 0 <= gpu < device_count():
        return 0
    if device_count() == 0:
        raise DeviceError(f"this needs a GPU, but {why_no_gpu}; use device='cpu'")
    raise DeviceError(f"there is no cuda:{gpu}; this process sees cuda:0 to cuda:{gpu_count - 1}")


cpdef int device_attribute(int gpu, int code) except? -1:
    """The value of a `CUdevice_attribute`."""
    cdef int value
    if (gpu, code) not in known_attributes:
        require_gpu(gpu)
        check(cu.DeviceGetAttribute(&value, code, gpu), "cuDeviceGetAttribute")
        known_attributes[gpu, code] = value
    return known_attributes[gpu, code]


cpdef int current_gpu() except -1:
    """The GPU of the thread's context, as `torch.cuda.set_device` chooses it; else 0."""
    cdef int gpu = 0
    require_gpu(0)
    if gpu_count == 1 or cu.CtxGetDevice(&gpu) != SUCCESS:
        return 0
    return gpu


cdef int gpu_of_context(void* context) except -1:
    cdef int gpu
    for gpu in range(gpu_count):
        if primary_contexts[gpu] == context:
            return gpu
    check(cu.CtxPushCurrent(context), "cuCtxPushCurrent")
    cdef int status = cu.CtxGetDevice(&gpu)
    cu.CtxPopCurrent(&context)
    check(status, "cuCtxGetDevice")
    return gpu


cdef bint has_started(int gpu) noexcept:
    return primary_contexts[gpu] != NULL


cdef int enter_gpu(int gpu, Scope* scope) except -1:
    """Makes the GPU's primary context current, until `leave_gpu`."""
    cdef void* context = NULL
    cdef int status
    require_gpu(gpu)
    if primary_contexts[gpu] == NULL:
        with nogil:
            status = cu.DevicePrimaryCtxRetain(&context, gpu)
        check(status, "cuDevicePrimaryCtxRetain")
        primary_contexts[gpu] = context
    cu.CtxGetCurrent(&context)
    scope.pushed = context != primary_contexts[gpu]
    if scope.pushed:
        check(cu.CtxPushCurrent(primary_contexts[gpu]), "cuCtxPushCurrent")
    # In the default mode, even polling an event would invalidate another thread's graph capture.
    scope.capture_mode = RELAXED_CAPTURE
    cu.ThreadExchangeStreamCaptureMode(&scope.capture_mode)
    return 0


cdef void leave_gpu(Scope* scope) noexcept:
    cdef void* context
    cu.ThreadExchangeStreamCaptureMode(&scope.capture_mode)
    if scope.pushed:
        cu.CtxPopCurrent(&context)


@cython.final
cdef class on_gpu:
    """Inside `with`, driver calls go to this GPU and cannot invalidate a CUDA graph capture."""

    cdef int gpu
    cdef Scope scope

    def __init__(self, int gpu):
        self.gpu = gpu

    def __enter__(self):
        enter_gpu(self.gpu, &self.scope)

    def __exit__(self, *exception):
        leave_gpu(&self.scope)


cdef int queue_kernel(Launch* shape, void* stream, void* argument) except -1:
    cdef int status
    with nogil:  # blocks when the stream's queue is full
        status = cu.LaunchKernel(
            shape.function, shape.grid[0], shape.grid[1], shape.grid[2], shape.block, 1, 1,
            shape.shared_bytes, stream, &argument, NULL,
        )
    return check(status, "cuLaunchKernel")


def launch(
    uintptr_t function, grid, unsigned block, unsigned shared_bytes, uintptr_t stream_handle,
    bytes arguments not None,
):
    """Queues a kernel whose only parameter is the struct packed in `arguments`."""
    cdef Launch shape
    shape.function, shape.block, shape.shared_bytes = <void*>function, block, shared_bytes
    x, y, z = grid if isinstance(grid, tuple) else (grid, 1, 1)
    shape.grid = [x, y, z]
    queue_kernel(&shape, <void*>stream_handle, <char*>arguments)


cpdef int copy_bytes(
    uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream_handle
) except -1:
    """Queues a copy between addresses that the driver knows."""
    cdef int status
    with nogil:
        status = cu.MemcpyAsync(<void*>dst, <void*>src, nbytes, <void*>stream_handle)
    return check(status, "cuMemcpyAsync")
