"""The compiled base of `Tensor`: a storage seen with a dtype, a shape and strides."""

cimport cython
from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBUF_WRITABLE
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uintptr_t

from tenspan._core cimport indexing, reshaping
from tenspan._core.buffer cimport export_buffer
from tenspan._core.device cimport HOST
from tenspan._core.dtype cimport as_dtype
from tenspan._core.geometry cimport (
    advance, as_tuple, bytes_for, is_row_major, measure_span, read_ints, read_shape,
)
from tenspan._core.objects cimport is_tracked, reference_count, track, untrack
from tenspan._core.storage cimport Borrowed, new_export, new_storage


cdef extern from *:
    """
    #define instantiate(type, arguments) (type)->tp_new(type, arguments, NULL)
    """
    object instantiate(PyTypeObject* type, tuple arguments)
    # A cast from `object` would count a reference and drop one, which stalls on Python 3.12.
    Handle take_spare_handle "take_spare"(Spares* spares)

LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC")

tensor_class = Handle
cdef Storage NO_STORAGE = new_storage(HOST, None, None)
cdef DType DEFAULT_DTYPE = as_dtype("float32")


cdef inline Handle blank_handle():
    """One that the cycle collector does not know of."""
    if spare_handles.count:
        return take_spare_handle(&spare_handles)
    cdef Handle t = <Handle>instantiate(<PyTypeObject*>tensor_class, ())
    untrack(<void*>t)
    return t


cdef inline void attach(Handle t, Storage storage) noexcept:
    """Only a borrowed storage can lead back to its handle, so only then need the collector look."""
    if type(storage) is Borrowed and not is_tracked(t):
        track(<void*>t)
    t.storage = storage


cdef int layout_label(object layout) except -1:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    return LAYOUTS.index(layout)


cdef inline void write_inline_axes(Handle t, Geometry* g) noexcept:
    cdef int axis
    t.c_shape, t.c_strides = t.inline_axes, t.inline_axes + INLINE_RANK
    for axis in range(g.rank):
        t.inline_axes[axis], t.inline_axes[INLINE_RANK + axis] = g.shape[axis], g.strides[axis]


cdef int write_outlying_axes(Handle t, Geometry* g) except -1:
    # Calling `bytearray` could start a collection, whose finalisers could release the handle.
    t.outlying_axes = PyByteArray_FromStringAndSize(NULL, 2 * g.rank * sizeof(int64_t))
    t.c_shape = <int64_t*><char*>t.outlying_axes
    t.c_strides = t.c_shape + g.rank
    for axis in range(g.rank):
        t.c_shape[axis], t.c_strides[axis] = g.shape[axis], g.strides[axis]
    return 0


cdef Handle new_handle(Storage storage, DType element, Geometry* g, bint readonly):
    cdef Handle t = blank_handle()
    t.write(g)
    attach(t, storage)
    if t.element is not element:
        t.element = element
    t.c_capacity, t.c_readonly = g.count, readonly
    return moved_handle(t)


cdef inline Handle derive(Handle parent, Storage storage, Geometry* g, bint same_axes):
    cdef Handle t = new_handle(storage, parent.element, g, parent.c_readonly)
    if same_axes:
        t.label = parent.label
    return moved_handle(t)


cdef inline Handle on_a_byte(Handle t):
    if t.nibble and t.count:
        raise ValueError(
            f"a view of {t.element} must start on a byte, but this one starts at an odd element; "
            "start at an even one, or unpack with astype()"
        )
    t.nibble = 0
    return t


cdef Handle snapshot(Handle t):
    cdef Geometry g
    cdef Storage storage = t.read(&g)
    return derive(t, storage, &g, True)


cdef Handle select(Handle t, object key):
    """`t[key]`, but a 4-bit view may start inside a byte."""
    cdef Geometry old, new
    cdef Storage storage = t.read(&old)
    cdef bint same_axes = indexing.apply_key(&old, key, &new)
    return derive(t, storage, &new, same_axes)


cdef int reshape_in_place(Handle t, Geometry* g) except -1:
    cdef int rank = t.rank
    t.write(g)
    if g.rank != rank:
        t.label = 0
    return 0


cdef object one_or_many(tuple values):
    return values[0] if len(values) == 1 else values


# The collector never clears a handle: its storage breaks any cycle, and stays safe to read.
@cython.no_gc_clear
cdef class Handle:
    """Describing and viewing a tensor.

    Reading an argument can run any Python code, so each method works on its own copy of the
    geometry, taken by `read`.
    """

    def __cinit__(self):
        self.storage, self.element, self.rank = NO_STORAGE, DEFAULT_DTYPE, 1
        self.c_shape, self.c_strides = self.inline_axes, self.inline_axes + INLINE_RANK

    def __init__(self, *arguments, **options):
        raise TypeError("make a tensor with tenspan.empty, zeros, full, asarray or from_blob")

    def __del__(self):
        self.never_reused = True  # Python finalises an object only once
        if type(self.storage) is Borrowed:
            (<Borrowed>self.storage).release_if_unreachable(self)

    cdef Storage read(self, Geometry* g):
        g.data, g.nibble, g.bits = self.data, self.nibble, self.element.bits
        g.rank, g.count = self.rank, self.count
        for axis in range(self.rank):
            g.shape[axis], g.strides[axis] = self.c_shape[axis], self.c_strides[axis]
        return self.storage

    cdef int write(self, Geometry* g) except -1:
        if g.rank > INLINE_RANK:
            write_outlying_axes(self, g)
        else:
            write_inline_axes(self, g)
        self.data, self.nibble, self.rank, self.count = g.data, g.nibble, g.rank, g.count
        return 0

    @property
    def shape(self):
        """The length of each axis."""
        cdef Geometry g
        self.read(&g)
        return as_tuple(g.shape, g.rank)

    @property
    def strides(self):
        """The distance between neighbours along each axis, in elements."""
        cdef Geometry g
        self.read(&g)
        return as_tuple(g.strides, g.rank)

    @property
    def dtype(self):
        """The type of the elements."""
        return self.element

    @property
    def device(self):
        """Where the memory lives."""
        return self.storage.device

    @property
    def ndim(self):
        """The number of axes."""
        return self.rank

    @property
    def size(self):
        """The number of elements."""
        return self.count

    @property
    def nbytes(self):
        """The bytes that the elements fill."""
        return bytes_for(self.count, self.element.bits)

    @property
    def capacity(self):
        """The elements that `resize` can reach without more memory."""
        return self.c_capacity

    @property
    def ptr(self):
        """The first element's address; 0 when there is none. See also `tenspan.data_ptr`."""
        return <uintptr_t>self.data if self.count else 0

    @property
    def readonly(self):
        """Whether writes are refused."""
        return self.c_readonly != 0

    @property
    def is_contiguous(self):
        """Whether the elements lie in row-major order, with no gaps."""
        return is_row_major(self.c_shape, self.c_strides, self.rank)

    @property
    def layout(self):
        """A label for what the axes mean, such as "NHWC". It never alters strides."""
        return LAYOUTS[self.label]

    def __len__(self):
        if self.rank == 0:
            raise TypeError("a tensor of rank 0 has no length; item() gives its element")
        return self.c_shape[0]

    def __iter__(self):
        cdef Handle whole = snapshot(self)
        return map(whole.__getitem__, range(len(whole)))

    def __getitem__(self, key):
        return on_a_byte(select(self, key))

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Geometry g
        cdef Storage storage = self.read(&g)
        # np.ndarray(buffer=t) asks like this, then drops the buffer and keeps only the handle.
        if flags | PyBUF_WRITABLE == PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE:
            self._hold_storage(storage)
        export_buffer(storage, self.element, &g, self.c_readonly, view, flags)

    def __releasebuffer__(self, Py_buffer* view):
        pass  # without this slot, np.frombuffer would hold the handle and not the buffer

    def slice(self, offsets, size=None):
        """A view in which all `offsets` but the last pick an index, and the last starts a run.

        The run has `size` elements, by default the rest of its axis. Nothing is clamped.
        """
        cdef Geometry old, new
        cdef Storage storage = self.read(&old)
        cdef bint same_axes = indexing.apply_offsets(&old, offsets, size, &new)
        return on_a_byte(derive(self, storage, &new, same_axes))

    def reshape(self, *shape):
        """A view of another shape, in which one length may be -1. Never a copy."""
        cdef Geometry old, new
        cdef Storage storage = self.read(&old)
        cdef bint same_axes = reshaping.reshape(&old, one_or_many(shape), &new)
        return derive(self, storage, &new, same_axes)

    def permute(self, *axes):
        """A view with the axes in this order."""
        cdef Geometry old, new
        cdef Storage storage = self.read(&old)
        cdef bint same_axes = reshaping.permute(&old, one_or_many(axes), &new)
        return derive(self, storage, &new, same_axes)

    def flatten(self):
        """A view of rank 1. Never a copy."""
        return self.reshape(-1)

    def squeeze(self, dim):
        """A view without the axis `dim`, whose length must be 1."""
        cdef Geometry g
        cdef Storage storage = self.read(&g)
        reshaping.squeeze(&g, dim)
        return derive(self, storage, &g, False)

    def unsqueeze(self, dim):
        """A view with a new axis of length 1 at `dim`."""
        cdef Geometry g
        cdef Storage storage = self.read(&g)
        reshaping.unsqueeze(&g, dim)
        return derive(self, storage, &g, False)

    def broadcast_to(self, shape):
        """A read-only view that repeats axes of length 1, by NumPy's rules."""
        cdef Geometry old, new
        cdef Storage storage = self.read(&old)
        cdef bint same_axes = reshaping.broadcast(&old, shape, &new)
        cdef Handle t = derive(self, storage, &new, same_axes)
        t.c_readonly = True
        return t

    def view(self, dtype):
        """A view of the same bytes as another dtype. Another width changes the last axis."""
        cdef DType element = as_dtype(dtype)
        cdef Geometry g
        cdef Storage storage = self.read(&g)
        reshaping.reinterpret(&g, element.bits)
        cdef Handle t = derive(self, storage, &g, True)
        t.element = element
        return t

    def as_readonly(self):
        """A view that refuses writes."""
        cdef Handle t = snapshot(self)
        t.c_readonly = True
        return t

    def release(self):
        """Releases the memory, leaving shape `(0,)`. Views and exports keep it alive."""
        cdef Geometry g
        cdef Storage nothing = new_storage(self.storage.device, None, None)
        read_shape(0, self.element.bits, &g)
        self.write(&g)
        self.c_capacity = 0
        self.storage = nothing  # last: this may run a deleter, which may use the handle

    @property
    def _storage(self):
        return self.storage

    @property
    def _origin(self):
        return self.origin

    @property
    def _nibble(self):
        return self.nibble

    @property
    def _span(self):
        cdef Geometry g
        cdef char* start
        cdef char* stop
        self.read(&g)
        measure_span(&g, &start, &stop)
        return <uintptr_t>start, <uintptr_t>stop

    @property
    def _is_sole_user(self):
        return self.c_capacity == 0 or reference_count(<PyObject*>self.storage) == 1

    def _snapshot(self):
        return snapshot(self)

    def _select(self, key):
        return select(self, key)

    def _restride(self, shape, strides, int64_t offset=0):
        cdef Geometry old, new
        cdef Storage storage = self.read(&old)
        read_shape(shape, old.bits, &new)
        read_ints(strides, new.strides, "strides")
        new.data, new.nibble = old.data, old.nibble
        advance(&new, offset)
        return derive(self, storage, &new, False)

    def _set_layout(self, layout):
        self.label = layout_label(layout)

    def _set_shape(self, shape, Storage extended=None):
        """Resizes within the capacity; False, with nothing changed, beyond it.

        `extended` is a storage that has just grown to hold the shape.
        """
        cdef Geometry g
        read_shape(shape, self.element.bits, &g)
        if not self.is_contiguous:
            raise ValueError(
                f"cannot resize shape {self.shape} with strides {self.strides}, which is not "
                "contiguous; resize a copy()"
            )
        if g.count > self.c_capacity and extended is not self.storage:
            return False
        g.data = self.data
        reshape_in_place(self, &g)
        self.c_capacity = max(self.c_capacity, g.count)
        return True

    def _adopt(self, Handle other not None, bint if_sole_user=False):
        """Becomes what `other` is. No thread can make a view between the condition and that."""
        cdef Geometry g
        cdef Storage storage = other.read(&g)
        if if_sole_user and not self._is_sole_user:
            return False
        reshape_in_place(self, &g)
        self.element, self.c_readonly = other.element, other.c_readonly
        self.c_capacity = other.c_capacity
        attach(self, storage)
        return True

    def _hold_storage(self, Storage storage not None):
        """Counts as an export of `storage` until this handle is collected."""
        if self.held is None:
            self.held, self.never_reused = {}, True
        self.held[storage] = new_export(storage)
