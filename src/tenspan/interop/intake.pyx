"""Taking in anything that holds an array: which protocol to use, and when to copy."""

cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_CheckExact
from libc.stdint cimport int64_t, uintptr_t

from tenspan._core.access cimport note_arrival
from tenspan._core.device cimport CUDA, HOST, PINNED
from tenspan._core.dlpack_abi cimport FLAG_COPIED, ExchangeTable, Versioned
from tenspan._core.dlpack_in cimport import_versioned, table_of
from tenspan._core.driver cimport current_gpu
from tenspan._core.dtype cimport DType, as_dtype
from tenspan._core.frameworks cimport framework_of_table
from tenspan._core.geometry cimport MAX_RANK
from tenspan._core.handle cimport snapshot
from tenspan._core.objects cimport read_small_int
from tenspan._core.shortcut cimport MAX_PARAMETERS, Signature, add_shortcut, bind, has_no_options
from tenspan._core.stream cimport wrap_stream
from tenspan.interop cimport with_torch
from tenspan.interop.with_numpy cimport from_ndarray
from tenspan.interop.with_torch cimport from_torch, is_torch_tensor
from tenspan.ops.copy cimport converted, is_unchanged_by
from tenspan.ops.fill cimport new_scalar

import contextlib

import numpy as np

from tenspan._core.errors import CopyRefusedError
from tenspan.interop import cuda_array, dlpack, host_array
from tenspan.interop.with_arrow import is_arrow_array
from tenspan.interop.with_cupy import from_cupy, is_cupy_array
from tenspan.interop.with_jax import is_jax_array
from tenspan.interop.with_numpy import to_numpy

cnp.import_array()

cdef tuple LITERALS = (bool, int, float, complex, list, tuple, range, np.generic)
cdef DType FLOAT64 = as_dtype("float64"), INT64 = as_dtype("int64")


cdef Handle from_table(ExchangeTable* table, object source, bint may_copy):
    cdef Versioned* managed
    cdef void* stream = NULL
    try:
        table.export(source, &managed)
    except (TypeError, RuntimeError) as error:
        raise BufferError(
            f"this {type(source).__name__} cannot share its memory ({error}); "
            "convert it in its own library"
        ) from error
    cdef Handle t = import_versioned(managed, None)
    if managed.flags & FLAG_COPIED and not may_copy:
        raise CopyRefusedError(
            f"this {type(source).__name__} gives a copy, not its memory; copy=True accepts that"
        )
    cdef int gpu
    if t.storage.device is not HOST:
        gpu = t.storage.device.index if t.storage.device.code == CUDA else current_gpu()
        table.current_stream(t.storage.device.code, t.storage.device.index, &stream)
        # A library may hold pinned memory though it has no CUDA streams to ask for later.
        framework = 0 if t.storage.device.code == PINNED else framework_of_table(table)
        note_arrival(t.storage, wrap_stream(<uintptr_t>stream, gpu), framework)
    return t


cdef Handle from_literal(object value, object target):
    """`target` is the dtype that the value is meant for, if there is one."""
    try:
        array = np.asarray(value)
    except (TypeError, BufferError):
        array = np.asarray(with_arrays_for_tensors(value))
    if array.dtype == object or (
        array.dtype == np.float64 and array.ndim and (array >= 2.0**63).any()
    ):
        array = with_large_integers(np.asarray(value, object), array, target)
    return from_ndarray(array, True)


cdef object with_arrays_for_tensors(value, int depth=0):
    """NumPy cannot read a list's tensors if they are on a GPU, or of a dtype that it lacks."""
    if depth > MAX_RANK:
        raise ValueError(f"these lists are more than {<int>MAX_RANK} deep, or contain themselves")
    if isinstance(value, (list, tuple)):
        return [with_arrays_for_tensors(item, depth + 1) for item in value]
    return to_numpy(value, copy=True) if isinstance(value, Handle) else value


cdef object with_large_integers(object items, object array, object target):
    """NumPy rounds a list with integers past int64 to float64, or leaves them as objects."""
    if not all([isinstance(item, (int, float, np.integer)) for item in items.flat]):
        return array
    if any([isinstance(item, float) for item in items.flat]):
        return items.astype(np.float64)
    if all([0 <= item < 1 << 64 for item in items.flat]):
        return items.astype(np.uint64)
    if target is not None and as_dtype(target)._category in ("float", "complex"):
        return items.astype(np.float64)
    raise ValueError("these integers fit neither int64 nor uint64; write one as a float")


cdef Handle from_other(object source, bint may_copy, object stream):
    cdef ExchangeTable* table = table_of(type(source))
    cdef Handle t
    if table != NULL:
        return from_table(table, source, may_copy)
    if is_cupy_array(source):
        return from_cupy(source, may_copy)
    if hasattr(source, "__dlpack__"):
        try:
            t = dlpack.from_producer(source, may_copy, stream)
        except BufferError:
            if may_copy and hasattr(source, "__array__"):
                with contextlib.suppress(TypeError):  # DLPack's refusal says more than NumPy's
                    return from_ndarray(np.asarray(source), True)
            raise
        t.c_readonly |= <bint>(is_jax_array(source) or is_arrow_array(source))
        return t
    if PyCapsule_CheckExact(source):
        return dlpack.from_bare_capsule(source, stream)
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is not None:
        return cuda_array.from_interface(source, interface, may_copy)
    if PyObject_CheckBuffer(source):
        return from_ndarray(host_array.from_buffer(source, may_copy), may_copy)
    interface = getattr(source, "__array_interface__", None)
    if interface is not None:
        return from_ndarray(host_array.from_interface(source, interface), may_copy)
    if hasattr(source, "__array_struct__") or (may_copy and hasattr(source, "__array__")):
        return from_ndarray(np.asarray(source), may_copy)
    raise TypeError(
        f"a {type(source).__name__} offers no memory to share: pass an array, a buffer, a list or "
        "a number, wrap an address with from_blob, or try copy=True"
    )


cdef inline Handle share(object source, bint may_copy, object stream):
    """None for lists and scalars, which have no memory to share."""
    if type(source) is cnp.ndarray:
        return from_ndarray(source, may_copy)
    if type(source) is with_torch.tensor_type:
        return from_torch(source, may_copy)
    if isinstance(source, Handle):
        return snapshot(<Handle>source)
    if is_torch_tensor(source):
        return from_torch(source, may_copy)
    if cnp.PyArray_Check(source):
        return from_ndarray(source, may_copy)
    if isinstance(source, LITERALS):
        return None
    return from_other(source, may_copy, stream)


def asarray(obj, dtype=None, *, device=None, copy=None, stream=None):
    """A tensor on the memory of any array, buffer or DLPack capsule.

    It copies only lists and scalars, for another `dtype` or `device`, or for `copy=True`;
    `copy=False` forbids those. Memory that a tensor cannot describe raises `BufferError` unless
    `copy=True`.
    """
    return take_in(obj, dtype, device, copy, stream)


cdef object call_asarray(PyObject* function, PyObject** given, size_t count, PyObject* names):
    cdef PyObject* v[MAX_PARAMETERS]
    if has_no_options(&ASARRAY, count, names):
        return take_in(<object>given[0], None, None, None, None)
    if not bind(&ASARRAY, given, count, names, v):
        return ASARRAY.general(function, given, count, names)
    return take_in(<object>v[0], <object>v[1], <object>v[2], <object>v[3], <object>v[4])


cdef Signature ASARRAY
add_shortcut(asarray, call_asarray, &ASARRAY)


cdef inline Handle take_in(obj, dtype, device, copy, stream):
    cdef Handle t = share(obj, copy is not None and copy, stream)
    if t is not None and dtype is None and device is None and copy is None:
        return t
    return as_asked(t, obj, dtype, device, copy, stream)


cdef Handle as_asked(Handle t, obj, dtype, device, copy, stream):
    if t is not None and not copy and is_unchanged_by(t, device, dtype):
        return t
    if copy is not None and not copy:
        source = f"a {type(obj).__name__}" if t is None else f"{t.dtype} on {t.device}"
        raise CopyRefusedError(
            f"making this tensor from {source} needs a copy, which copy=False forbids; "
            "leave copy out to allow it"
        )
    return converted(from_literal(obj, dtype) if t is None else t, device, dtype, False, stream)


def from_dlpack(x, /, *, device=None, copy=None, stream=None):
    """`asarray`, for DLPack producers and capsules alone. The options are those of `asarray`."""
    if not (hasattr(x, "__dlpack__") or PyCapsule_CheckExact(x) or table_of(type(x)) != NULL):
        raise TypeError(f"a {type(x).__name__} does not speak DLPack; use tenspan.asarray")
    return take_in(x, None, device, copy, stream)


def lasts_without_import(obj):
    """An import takes over a capsule, and some array interfaces give new bytes each time."""
    if isinstance(obj, Handle) or hasattr(obj, "__dlpack__") or PyObject_CheckBuffer(obj):
        return True
    if hasattr(obj, "__array_interface__"):
        return isinstance(obj.__array_interface__.get("data"), tuple)
    return not (PyCapsule_CheckExact(obj) or hasattr(obj, "__array_struct__"))


cpdef Handle operand(obj, stream=None, target=None):
    """A private handle on a value that will only be read, copied if it cannot be shared."""
    cdef Py_ssize_t whole
    cdef Handle t
    if type(obj) is float:  # as `from_literal` would have it, without NumPy's cost
        t = new_scalar(FLOAT64)
        (<double*>t.data)[0] = obj
    elif read_small_int(<PyObject*>obj, &whole):
        t = new_scalar(INT64)
        (<int64_t*>t.data)[0] = whole
    else:
        t = share(obj, True, stream)
    return from_literal(obj, target) if t is None else t
