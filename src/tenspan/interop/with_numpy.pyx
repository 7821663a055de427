"""Sharing memory with NumPy and ml_dtypes."""

cimport numpy as cnp
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF

from tenspan._core.access cimport wait_on_host
from tenspan._core.buffer cimport visible_address
from tenspan._core.device cimport CUDA, locate_host
from tenspan._core.dtype cimport DType, from_numpy_dtype
from tenspan._core.geometry cimport Geometry, bytes_for, measure_span, steps_from_bytes
from tenspan._core.handle cimport new_handle, snapshot
from tenspan._core.storage cimport Storage, hold_page_lock, new_borrowed, new_export, new_storage

import sys

import numpy as np

from tenspan._core.errors import CopyRefusedError, UnknownDTypeError
from tenspan.ops.copy import converted

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    # Both steal the reference to their object argument.
    object PyArray_NewFromDescr(
        PyTypeObject* cls, cnp.dtype dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, void* parent,
    )
    int PyArray_SetBaseObject(cnp.ndarray array, object base) except -1

cdef enum:
    TYPE_NUMBERS = 512  # NumPy's own, and those that ml_dtypes is given from 256 on

cdef list by_type_number = [None] * TYPE_NUMBERS


cdef inline DType dtype_of(cnp.ndarray array):
    """Ignores the byte order."""
    cdef unsigned number = cnp.PyArray_TYPE(array)
    if number < TYPE_NUMBERS and by_type_number[number] is not None:
        return <DType>by_type_number[number]
    cdef DType element = from_numpy_dtype(array.dtype.newbyteorder("="))
    if element is None:
        raise UnknownDTypeError(
            f"tenspan has no dtype for NumPy's {array.dtype}; use astype() or view() first"
        )
    if number < TYPE_NUMBERS:
        by_type_number[number] = element
    return element


cdef Handle from_ndarray(object source, bint may_copy):
    cdef cnp.ndarray array = <cnp.ndarray>source
    cdef DType element = dtype_of(array)
    cdef Geometry g
    cdef char* start
    cdef char* stop
    if not cnp.PyArray_CheckExact(array):
        refuse_mask(array)
    g.data, g.nibble, g.rank = <char*>cnp.PyArray_DATA(array), 0, cnp.PyArray_NDIM(array)
    g.bits, g.count = max(element.bits, 8), 1
    for axis in range(g.rank):
        g.shape[axis] = cnp.PyArray_DIM(array, axis)
        g.strides[axis] = cnp.PyArray_STRIDE(array, axis)
        g.count *= g.shape[axis]  # NumPy has checked that the bytes fit in 63 bits
    if steps_from_bytes(&g) >= 0 or element.bits == 4 or not cnp.PyArray_ISNOTSWAPPED(array):
        return copy_of_undescribable(array, element, may_copy)
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        start, stop = g.data, g.data + bytes_for(g.count, g.bits)
    else:
        measure_span(&g, &start, &stop)
    cdef Storage storage
    if cnp.PyArray_CheckExact(array):
        storage = new_storage(locate_host(start, stop), None, array)
    else:  # its attributes may hold the tensor
        storage = new_borrowed(locate_host(start, stop), array)
    storage.start = start
    hold_page_lock(storage, g.data)
    return new_handle(storage, element, &g, not cnp.PyArray_ISWRITEABLE(array))


cdef int refuse_mask(object array) except -1:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(array):
        raise BufferError("a tensor cannot carry this array's mask; pass array.filled(value)")
    return 0


cdef Handle copy_of_undescribable(object array, DType element, bint may_copy):
    if may_copy:
        wide = array.astype("float32" if element.bits == 4 else element.as_numpy(), order="C")
        return converted(from_ndarray(wide, False), dtype=element)
    if element.bits == 4:
        obstacle = f"ml_dtypes gives each {element} a byte, where tenspan packs two"
    elif not array.dtype.isnative:
        obstacle = f"its bytes are swapped ({array.dtype.str})"
    else:
        obstacle = f"its strides {array.strides} are not whole {array.itemsize}-byte elements"
    raise BufferError(f"cannot share this array: {obstacle}; pass copy=True for a copy")


cdef object share(Handle t):
    cdef Geometry g
    cdef cnp.npy_intp shape[64]
    cdef cnp.npy_intp strides[64]
    cdef Storage storage = t.read(&g)
    if storage.device.code == CUDA:
        raise CopyRefusedError(
            f"NumPy cannot read memory on {storage.device}; pass copy=True, or call to('cpu')"
        )
    if g.bits == 4:
        raise CopyRefusedError(
            f"ml_dtypes gives each {t.element} a byte, where tenspan packs two; "
            "pass copy=True to unpack"
        )
    wait_on_host(storage, not t.c_readonly)
    for axis in range(g.rank):
        shape[axis], strides[axis] = g.shape[axis], g.strides[axis] * (g.bits >> 3)
    dtype = t.element.as_numpy()
    export = new_export(storage)
    Py_INCREF(dtype)
    array = PyArray_NewFromDescr(
        &PyArray_Type, <cnp.dtype>dtype, g.rank, shape, strides, visible_address(&g),
        0 if t.c_readonly else cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    Py_INCREF(export)
    PyArray_SetBaseObject(<cnp.ndarray>array, export)
    return array


def to_numpy(Handle self not None, *, copy=False, stream=None):
    """A NumPy array on the same memory, once pending work has finished.

    Low-precision types come as ml_dtypes arrays. GPU memory and packed 4-bit types raise
    `BufferError`, unless `copy=True` asks for an independent array.
    """
    if not copy:
        return share(self)
    if self.element.bits == 4:
        wide = converted(snapshot(self), "cpu", "float32", stream=stream)
        return share(wide).astype(self.element.as_numpy())
    return share(converted(snapshot(self), "cpu", stream=stream))


def as_array(Handle self not None, dtype=None, copy=None):
    """NumPy's `__array__`."""
    return np.asarray(to_numpy(self, copy=copy), dtype, copy=False if copy is False else None)
