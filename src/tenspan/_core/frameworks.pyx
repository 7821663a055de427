"""Asking a framework for the calling thread's current stream, without ever importing it.

torch and CuPy are known by name. Any other library is known by its DLPack C table, from the first
of its arrays that is imported.
"""

from libc.stdint cimport uintptr_t

from tenspan._core.device cimport CUDA
from tenspan._core.stream cimport implicit_stream, same_stream

import sys


cdef extern from *:
    int trailing_zeros "__builtin_ctzll"(unsigned long long)

cdef enum:
    FIRST_TABLE = 2  # the bits below this one are TORCH and CUPY
    MAX_FRAMEWORKS = 64

cdef dict modules = sys.modules
cdef ExchangeTable* tables[MAX_FRAMEWORKS]
cdef int framework_count = FIRST_TABLE
cdef object torch_raw_stream = None, cupy_stream = None  # functions of a GPU's index
cdef StreamRef latest_of_torch = None


cdef Frameworks framework_of_table(ExchangeTable* table) noexcept:
    global framework_count
    cdef int number = FIRST_TABLE
    while number < framework_count and tables[number] != table:
        number += 1
    if number == MAX_FRAMEWORKS:
        return 0
    tables[number], framework_count = table, max(framework_count, number + 1)
    return <Frameworks>1 << number


cdef StreamRef stream_of_torch(int gpu):
    global torch_raw_stream, latest_of_torch
    if torch_raw_stream is None:
        is_initialized = getattr(modules.get("torch.cuda"), "is_initialized", None)
        if is_initialized is None or not is_initialized():
            return None
        # Every supported torch has this, and torch.cuda.current_stream takes microseconds.
        torch_raw_stream = modules["torch"]._C._cuda_getCurrentRawStream
    cdef uintptr_t handle = torch_raw_stream(gpu)
    cdef StreamRef stream = latest_of_torch
    if stream is None or stream.identity != handle or stream.device.index != gpu:
        stream = latest_of_torch = implicit_stream(handle, gpu, None)
    return stream


cdef StreamRef stream_of_cupy(int gpu):
    global cupy_stream
    if cupy_stream is None:
        cupy_stream = getattr(modules.get("cupy.cuda"), "get_current_stream", None)
        if cupy_stream is None:
            return None
    stream = cupy_stream(gpu)
    return implicit_stream(stream.ptr, gpu, stream)


cpdef StreamRef current_stream(Frameworks framework, int gpu):
    """One framework's current stream on `gpu`; None if it is absent or has not started CUDA."""
    cdef void* handle = NULL
    if framework == TORCH:
        return stream_of_torch(gpu)
    if framework == CUPY:
        return stream_of_cupy(gpu)
    tables[trailing_zeros(framework)].current_stream(CUDA, gpu, &handle)
    return implicit_stream(<uintptr_t>handle, gpu, None)


cdef list current_streams(Frameworks frameworks, int gpu):
    cdef list streams = []
    while frameworks:
        stream = current_stream(frameworks & -frameworks, gpu)
        if stream is not None:
            streams.append(stream)
        frameworks &= frameworks - 1
    return streams


cpdef Frameworks frameworks_on(StreamRef stream) except? 0:
    """The frameworks whose current stream this is."""
    cdef Frameworks found = 0
    cdef StreamRef current
    cdef int number
    for number in range(framework_count):
        current = current_stream(<Frameworks>1 << number, stream.device.index)
        if current is not None and same_stream(current, stream):
            found |= <Frameworks>1 << number
    return found
