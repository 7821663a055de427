"""Finding the plan for two tensors, and launching it. On small tensors this is the whole cost."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from tenspan._core.driver cimport Launch, queue_kernel
from tenspan._core.geometry cimport MAX_RANK
from tenspan._core.handle cimport Handle
from tenspan._core.ordering cimport queue_write
from tenspan._core.stream cimport StreamRef

from tenspan.ops.gpu.kernels import PLANS_KEPT
from tenspan.ops.gpu.layout import Operand

cdef enum:
    PHASES = 32  # the positions in the widest load: 16 bytes of nibbles
    # What a plan depends on: these, then the shape and each tensor's strides.
    GPU = 0
    VARIANT = 1
    FIRST = 2  # its dtype's code, its bits and its phase
    SECOND = 5
    AXES = 8


cdef inline int64_t position_of(Handle t) noexcept:
    """Of the first element: an address in bytes, or in nibbles for a 4-bit dtype."""
    return 2 * <int64_t>t.data + t.nibble if t.element.bits == 4 else <int64_t>t.data


cdef inline void describe(Handle t, int64_t* facts, int64_t* strides) noexcept:
    facts[0], facts[1], facts[2] = t.element.onnx, t.element.bits, position_of(t) % PHASES
    memcpy(strides, t.c_strides, t.rank * sizeof(int64_t))


@cython.final
cdef class Kernel:
    """A launch whose argument is the operation's own part, then `origin`, then `description`.

    The origin is the Positions of the two tensors' first elements, moved by `offsets`.
    """

    cdef Launch shape
    cdef bytes description
    cdef int64_t first_offset
    cdef int64_t second_offset

    def __init__(
        self, uintptr_t function, unsigned blocks, unsigned threads, bytes description not None,
        offsets=(0, 0),
    ):
        self.shape = Launch(<void*>function, [blocks, 1, 1], threads, 0)
        self.description = description
        self.first_offset, self.second_offset = offsets

    @property
    def blocks(self):
        return self.shape.grid[0]

    cpdef queue(self, bytes own, int64_t first, int64_t second, StreamRef stream):
        """Call it inside `Queued`."""
        cdef int64_t[3] origin = [first + self.first_offset, second + self.second_offset, 0]
        cdef size_t head = len(own), tail = len(self.description)
        cdef bytes arguments = PyBytes_FromStringAndSize(NULL, head + sizeof(origin) + tail)
        cdef char* packed = PyBytes_AS_STRING(arguments)
        memcpy(packed, PyBytes_AS_STRING(own), head)
        memcpy(packed + head, origin, sizeof(origin))
        memcpy(packed + head + sizeof(origin), PyBytes_AS_STRING(self.description), tail)
        queue_kernel(&self.shape, stream.raw, packed)


cdef struct Write:
    PyObject* kernel
    PyObject* own
    int64_t to
    int64_t origin


cdef int submit(void* work, StreamRef stream) except -1:
    cdef Write* write = <Write*>work
    (<Kernel>write.kernel).queue(<bytes>write.own, write.to, write.origin, stream)
    return 0


@cython.final
cdef class Plans:
    """The latest results of `planner(gpu, shape, first, second, variant)`, which takes Operands."""

    cdef object planner
    cdef dict kept

    def __init__(self, planner):
        self.planner, self.kept = planner, {}

    def find(self, Handle first not None, Handle second not None, StreamRef stream not None,
             int variant):
        """The plan, and the position of each tensor's first element."""
        cdef int64_t at_first = position_of(first), at_second = position_of(second)
        return self.plan_for(first, second, stream, variant), at_first, at_second

    def write(self, Handle dst not None, Handle src, StreamRef stream not None, int variant,
              bytes own not None):
        """Queues the planned Kernel, which writes `dst` and reads `src` unless that is None."""
        cdef Handle second = dst if src is None else src
        cdef Kernel kernel = self.plan_for(dst, second, stream, variant)
        cdef Write write = Write(
            <PyObject*>kernel, <PyObject*>own, position_of(dst), position_of(second)
        )
        queue_write(dst, src, stream, submit, &write)

    cdef object plan_for(self, Handle first, Handle second, StreamRef stream, int variant):
        cdef int64_t facts[AXES + 3 * MAX_RANK]
        cdef int rank = first.rank
        cdef size_t axes_bytes = rank * sizeof(int64_t)
        if second.rank != rank:
            raise ValueError(f"a kernel cannot pair shape {first.shape} with {second.shape}")
        facts[GPU], facts[VARIANT] = stream.device.index, variant
        memcpy(facts + AXES, first.c_shape, axes_bytes)
        describe(first, facts + FIRST, facts + AXES + rank)
        describe(second, facts + SECOND, facts + AXES + 2 * rank)
        key = PyBytes_FromStringAndSize(<char*>facts, AXES * sizeof(int64_t) + 3 * axes_bytes)
        plan = self.kept.get(key)
        if plan is None:
            plan = self.make(tuple(memoryview(key).cast("q")), rank)
            if len(self.kept) >= PLANS_KEPT:
                self.kept.pop(next(iter(self.kept)), None)
            self.kept[key] = plan
        return plan

    cdef object make(self, tuple facts, int rank):
        cdef tuple axes = facts[AXES:]
        first = Operand(facts[FIRST], facts[FIRST + 1], axes[rank:2 * rank], facts[FIRST + 2])
        second = Operand(facts[SECOND], facts[SECOND + 1], axes[2 * rank:], facts[SECOND + 2])
        return self.planner(facts[GPU], axes[:rank], first, second, facts[VARIANT])
