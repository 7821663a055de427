"""Taking in anything that holds an array: which protocol to use, and when to copy."""

cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.pycapsule cimport PyCapsule_CheckExact
from libc.stdint cimport uintptr_t

from tenspan._core.access cimport note_arrival
from tenspan._core.device cimport CUDA, HOST
from tenspan._core.dlpack_abi cimport ExchangeTable, Versioned
from tenspan._core.dlpack_in cimport import_versioned, table_of
from tenspan._core.driver cimport current_gpu
from tenspan._core.dtype cimport as_dtype
from tenspan._core.handle cimport Handle, snapshot
from tenspan._core.stream cimport wrap_stream
from tenspan.interop.with_numpy cimport from_ndarray
from tenspan.interop.with_torch cimport from_torch, is_torch_tensor

import numpy as np

from tenspan._core.errors import CopyRefusedError
from tenspan.interop import cuda_array, dlpack
from tenspan.interop.with_arrow import is_arrow_array
from tenspan.interop.with_cupy import from_cupy, is_cupy_array
from tenspan.interop.with_jax import is_jax_array
from tenspan.ops.copy import converted, is_unchanged_by

cnp.import_array()

cdef tuple LITERALS = (bool, int, float, complex, list, tuple, range, np.generic)


cdef Handle from_table(ExchangeTable* table, object source):
    cdef Versioned* managed
    cdef void* stream = NULL
    try:
        table.export(source, &managed)
    except RuntimeError as error:
        raise BufferError(
            f"this {type(source).__name__} cannot share its memory ({error}); "
            "convert it in its own library"
        ) from error
    cdef Handle t = import_versioned(managed, None)
    cdef int gpu
    if t.storage.device is not HOST:
        gpu = t.storage.device.index if t.storage.device.code == CUDA else current_gpu()
        table.current_stream(t.storage.device.code, t.storage.device.index, &stream)
        note_arrival(t.storage, wrap_stream(<uintptr_t>stream, gpu))
    return t


cdef Handle from_literal(object value, object target):
    """`target` is the dtype that the value is meant for, if there is one."""
    array = np.asarray(value)
    if array.dtype == object or (
        array.dtype == np.float64 and array.ndim and (array >= 2.0**63).any()
    ):
        array = with_large_integers(np.asarray(value, object), array, target)
    return from_ndarray(array, True)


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


cdef Handle from_buffer(object source, bint may_copy):
    array = np.asarray(memoryview(source))  # the memoryview stops a bytearray from moving
    return from_ndarray(array.view(np.uint8) if array.dtype == "S1" else array, may_copy)


cdef Handle from_other(object source, bint may_copy, object stream):
    cdef ExchangeTable* table = table_of(type(source))
    cdef Handle t
    if table != NULL:
        return from_table(table, source)
    if is_cupy_array(source):
        return from_cupy(source, may_copy)
    if hasattr(source, "__dlpack__"):
        try:
            t = dlpack.from_producer(source, may_copy, stream)
        except BufferError:
            if not (may_copy and hasattr(source, "__array__")):
                raise
            return from_ndarray(np.asarray(source), True)
        t.frozen |= <bint>(is_jax_array(source) or is_arrow_array(source))
        return t
    if PyCapsule_CheckExact(source):
        return dlpack.from_bare_capsule(source, stream)
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is not None:
        return cuda_array.from_interface(source, interface)
    if PyObject_CheckBuffer(source):
        return from_buffer(source, may_copy)
    if hasattr(source, "__array_interface__") or (may_copy and hasattr(source, "__array__")):
        return from_ndarray(np.asarray(source), may_copy)
    raise TypeError(
        f"a {type(source).__name__} offers no memory to share: pass an array, a buffer, a list or "
        "a number, wrap an address with from_blob, or try copy=True"
    )


cdef Handle share(object source, bint may_copy, object stream):
    """None for lists and scalars, which have no memory to share."""
    if type(source) is cnp.ndarray:
        return from_ndarray(source, may_copy)
    if isinstance(source, Handle):
        return snapshot(source)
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
    cdef Handle t = share(obj, copy, stream)
    if t is not None and not copy:
        if (dtype is None and device is None) or is_unchanged_by(t, device, dtype):
            return t
    if copy is not None and not copy:
        source = f"a {type(obj).__name__}" if t is None else f"{t.dtype} on {t.device}"
        raise CopyRefusedError(
            f"making this tensor from {source} needs a copy, which copy=False forbids; "
            "leave copy out to allow it"
        )
    return converted(from_literal(obj, dtype) if t is None else t, device, dtype, stream=stream)


def from_dlpack(x, /, *, device=None, copy=None, stream=None):
    """`asarray`, for DLPack producers and capsules alone."""
    if not (hasattr(x, "__dlpack__") or PyCapsule_CheckExact(x) or table_of(type(x)) != NULL):
        raise TypeError(f"a {type(x).__name__} does not speak DLPack; use tenspan.asarray")
    return asarray(x, device=device, copy=copy, stream=stream)


def lasts_without_import(obj):
    """An import takes over a capsule, and some array interfaces give new bytes each time."""
    if isinstance(obj, Handle) or hasattr(obj, "__dlpack__") or PyObject_CheckBuffer(obj):
        return True
    interface = getattr(obj, "__array_interface__", {"data": ()})
    return not PyCapsule_CheckExact(obj) and isinstance(interface.get("data"), tuple)


def operand(obj, stream=None, target=None):
    """A private handle on a value that will only be read, copied if it cannot be shared."""
    cdef Handle t = share(obj, True, stream)
    return from_literal(obj, target) if t is None else t
