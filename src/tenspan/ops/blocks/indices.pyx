"""The loops over a copy's indices. PCIe is idle until they end, and NumPy takes 0.1 ms."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint64_t

cnp.import_array()


cdef cnp.ndarray new_array(cnp.npy_intp rows, cnp.npy_intp columns=0):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2 if columns else 1, shape, cnp.NPY_INT64, 0)


cdef int64_t* entries(cnp.ndarray array) except? NULL:
    if array.descr.kind != b"i" or array.itemsize != 8 or not cnp.PyArray_ISCARRAY_RO(array):
        raise TypeError("indices and addresses must be contiguous int64 arrays")
    return <int64_t*>cnp.PyArray_DATA(array)


def plain_indices(given, uint64_t blocks):
    """A list or tuple of ints from 0 to below `blocks`, as an array. None for anything else."""
    if type(given) is not list and type(given) is not tuple:
        return None
    cdef tuple items = tuple(given)
    cdef cnp.ndarray index = new_array(len(items))
    cdef int64_t* values = entries(index)
    cdef int overflow
    cdef Py_ssize_t place
    for place in range(len(items)):
        item = items[place]
        if type(item) is not int:
            return None
        values[place] = PyLong_AsLongLongAndOverflow(item, &overflow)  # -1 if it does
        if <uint64_t>values[place] >= blocks:
            return None
    return index


def first_repeat(cnp.ndarray index not None):
    """The first entry that an earlier one equals, or None. No entry is negative."""
    cdef int64_t* values = entries(index)
    cdef int bits = (4 * len(index) + 1).bit_length()
    cdef cnp.ndarray table = new_array(<int64_t>1 << bits)
    cnp.PyArray_FILLWBYTE(table, 0xFF)
    cdef int64_t* seen = entries(table)
    cdef uint64_t slot, last = (<uint64_t>1 << bits) - 1
    cdef Py_ssize_t place
    for place in range(len(index)):
        slot = <uint64_t>values[place] * 0x9E3779B97F4A7C15ULL >> 64 - bits  # Fibonacci hashing
        while seen[slot] >= 0:
            if seen[slot] == values[place]:
                return values[place]
            slot = (slot + 1) & last
        seen[slot] = values[place]
    return None


def block_starts(layers, walk, cnp.ndarray dst_index not None, cnp.ndarray src_index not None):
    """The destination's and the source's address, for each block of each layer."""
    cdef Py_ssize_t place, count = min(len(dst_index), len(src_index))
    cdef cnp.ndarray starts = new_array(len(layers) * count, 2)
    cdef int64_t* row = entries(starts)
    cdef int64_t* to = entries(dst_index)
    cdef int64_t* origin = entries(src_index)
    cdef int64_t dst, src, dst_stride = walk.dst_stride, src_stride = walk.src_stride
    for layer in layers:
        dst, src = layer.dst.ptr, layer.src.ptr
        for place in range(count):
            row[0], row[1] = dst + to[place] * dst_stride, src + origin[place] * src_stride
            row += 2
    return starts


def merged_runs(cnp.ndarray starts not None, Py_ssize_t layers, int64_t size, Py_ssize_t most):
    """(destination, source, bytes) for each run of adjacent blocks; None if there are over `most`.

    Layers may happen to touch, but the driver refuses a copy across two allocations.
    """
    cdef int64_t* row = entries(starts)
    cdef int64_t* end
    cdef int64_t dst, src, nbytes
    cdef list runs = []
    for _ in range(layers):
        end = row + 2 * (len(starts) // layers)
        while row < end:
            if len(runs) == most:
                return None
            dst, src, nbytes = row[0], row[1], 0
            while row < end and row[0] == dst + nbytes and row[1] == src + nbytes:
                nbytes += size
                row += 2
            runs.append((dst, src, nbytes))
    return runs


def address_bits(cnp.ndarray starts not None):
    """Every bit that is set in any address."""
    cdef int64_t* addresses = entries(starts)
    cdef int64_t bits = 0
    cdef Py_ssize_t place
    for place in range(cnp.PyArray_SIZE(starts)):
        bits |= addresses[place]
    return bits
