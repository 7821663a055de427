from tenspan._core.device cimport CPU, CUDA, MANAGED
from tenspan._core.handle cimport Handle


cdef inline unsigned kind_bit(Handle t) noexcept:
    return 1 << t.storage.device.code


cdef inline bint gpu_takes(unsigned kinds) noexcept:
    """The GPU takes its own memory, and managed memory unless pageable memory is involved."""
    return kinds & 1 << CUDA or (kinds & 1 << MANAGED and not kinds & 1 << CPU)
