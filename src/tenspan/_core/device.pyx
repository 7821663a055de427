"""The four kinds of memory, and which of them an address belongs to."""

cimport cython

from tenspan._core.address cimport as_address
from tenspan._core.driver cimport (
    MAX_GPUS, NOT_INITIALIZED, SUCCESS, cu, current_gpu, device_attribute, driver_present,
    require_gpu,
)

from tenspan._core.driver import device_count
from tenspan._core.errors import DeviceError

# cuPointerGetAttributes: memory type, is managed, ordinal, range start, range size.
cdef int[5] POINTER_ATTRIBUTES = [2, 8, 9, 11, 12]
cdef bint last_was_known = False
cdef bint started = False
cdef enum:
    HOST_MEMORY = 1
    CONCURRENT_MANAGED_ACCESS = 89


@cython.no_gc
@cython.final
cdef class Device:
    """Device(spec)\n--\n
    Where memory lives. `spec` is a name, such as `"cuda:1"`, or a `torch.device`.

    `kind` is "cpu", "pinned", "cuda" or "managed", and `index` is the GPU's number, or else 0. A
    device equals the name that it prints as.
    """

    def __init__(self, spec):
        cdef Device known = as_device(spec)
        self.kind, self.index, self.code = known.kind, known.index, known.code

    def __str__(self):
        return f"cuda:{self.index}" if self.code == CUDA else self.kind

    def __repr__(self):
        return f"tenspan.Device('{self}')"

    def __eq__(self, other):
        return str(self) == str(other) if isinstance(other, (Device, str)) else NotImplemented

    def __hash__(self):
        return hash(str(self))

    def __reduce__(self):
        return Device, (str(self),)


cdef Device define(str kind, int code, int index):
    cdef Device device = Device.__new__(Device)
    device.kind, device.code, device.index = kind, code, index
    return device


HOST = define("cpu", CPU, 0)
cdef Device LOCKED = define("pinned", PINNED, 0)
cdef Device UNIFIED = define("managed", MANAGED, 0)
cdef list GPUS = [define("cuda", CUDA, gpu) for gpu in range(MAX_GPUS)]
cdef dict by_name = {str(known): known for known in [HOST, LOCKED, UNIFIED, *GPUS]}
by_name["cpu:0"] = HOST
cdef str CURRENT_GPU = "cuda"


cpdef Device as_device(object spec):
    """The device meant by a name or a `torch.device`. `DeviceError` if it needs an absent GPU."""
    cdef Device device
    if type(spec) is Device and (<Device>spec).code:
        device = from_code((<Device>spec).code, (<Device>spec).index)
    elif spec is CURRENT_GPU:
        return GPUS[current_gpu()]
    else:
        name = spec if type(spec) is str else str(spec)
        device = by_name.get(name)
        if device is None:
            return unlisted_device(name, spec)
    if device is not HOST:
        require_gpu(device.index)
        if device is UNIFIED and not host_may_touch_managed():
            raise DeviceError(
                "managed memory is not safe here: this system, like WSL2 and Jetson, crashes a "
                "process that touches it while any kernel runs; use device='pinned' or 'cuda'"
            )
    return device


cpdef bint host_may_touch_managed() except -1:
    """Where it may not, other libraries' managed memory counts as plain GPU memory."""
    for gpu in range(device_count()):
        if not device_attribute(gpu, CONCURRENT_MANAGED_ACCESS):
            return False
    return True


cdef Device unlisted_device(str name, object spec):
    if name == CURRENT_GPU:
        return GPUS[current_gpu()]
    if name.startswith("cuda:") and name[5:].isdecimal() and len(name) < 12:
        return from_code(CUDA, int(name[5:]))
    raise ValueError(
        f"unknown device {spec!r}; use 'cpu', 'pinned', 'cuda', 'cuda:<index>' or 'managed'"
    )


cdef Device from_code(int code, int index):
    """The device with this DLPack code, or None."""
    if code == CUDA:
        require_gpu(index)
        return GPUS[index]
    if code == CPU:
        return HOST
    if code == MANAGED:
        return UNIFIED if host_may_touch_managed() else GPUS[current_gpu()]
    return LOCKED if code == PINNED else None


cdef bint has_started() noexcept:
    """Whether anyone has started CUDA. Of the driver's calls, this one says no the soonest."""
    global started
    cdef void* context
    started = driver_present() and cu.CtxGetCurrent(&context) != NOT_INITIALIZED
    return started


cdef Device locate(void* address, Allocation* allocation):
    """Asks the driver about an address. Until CUDA has started, it knows none."""
    global last_was_known
    cdef unsigned memory_type = 0, managed = 0
    cdef int gpu = 0
    cdef void* answers[5]
    allocation.start = allocation.size = 0
    if not (started or has_started()):
        return HOST
    answers[:] = [
        <void*>&memory_type, <void*>&managed, <void*>&gpu,
        <void*>&allocation.start, <void*>&allocation.size,
    ]
    # Asking for the range doubles the cost of a pageable address, and asking twice that of any
    # other. Addresses tend to come in runs of one kind, so the last one chooses.
    cdef int status = cu.PointerGetAttributes(
        5 if last_was_known else 3, POINTER_ATTRIBUTES, answers, address
    )
    if memory_type and not last_was_known:
        status = cu.PointerGetAttributes(5, POINTER_ATTRIBUTES, answers, address)
    last_was_known = memory_type != 0
    # The driver's host pools report a start that belongs to something else.
    if status != SUCCESS or <uintptr_t>address - allocation.start >= allocation.size:
        allocation.size = 0
    if status != SUCCESS or memory_type == 0:
        return HOST
    if managed:
        return from_code(MANAGED, 0)
    return LOCKED if memory_type == HOST_MEMORY else from_code(CUDA, gpu)


cdef Device locate_host(char* start, char* stop):
    """The kind of a range that the CPU can read. Partly page-locked counts as pageable."""
    cdef Allocation allocation
    cdef Device device = locate(start, &allocation)
    if allocation.size and <uintptr_t>stop > allocation.start + allocation.size:
        return HOST
    return device


def device_of(ptr):
    """The device where an address lives. It is `cpu` until the process has started CUDA."""
    cdef Allocation allocation
    return locate(<void*>as_address(ptr), &allocation)
