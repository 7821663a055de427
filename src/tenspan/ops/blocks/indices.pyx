"""The loops over a copy's indices. PCIe is idle until they end, and NumPy takes 0.1 ms."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint64_t

cnp.import_array()


cdef cnp.ndarray new_array(cnp.npy_intp rows, cnp.npy_intp columns=0):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2 if columns else 1, shape, cnp.NPY_INT64, 0)


cdef bint is_plain(cnp.ndarray array):
    return array.descr.kind == b"i" and array.itemsize == 8 and cnp.PyArray_ISCARRAY_RO(array)


cdef uint64_t highest(cnp.ndarray index) except? 0:
    """A negative entry counts as huge."""
    cdef uint64_t* values = <uint64_t*>entries(index)
    cdef uint64_t found = 0
    cdef Py_ssize_t place
    for place in range(len(index)):
        found = max(found, values[place])
    return found


cdef int64_t* entries(cnp.ndarray array) except? NULL:
    if not is_plain(array):
        raise TypeError("indices and addresses must be contiguous int64 arrays")
    return <int64_t*>cnp.PyArray_DATA(array)


def plain_indices(given, uint64_t blocks):
    """A copy of a list, tuple or int64 array of ints from 0 to below `blocks`, or else None."""
    if type(given) is cnp.ndarray and is_plain(given) and given.ndim == 1:
        given = given.copy()
        return given if highest(given) < blocks else None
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
    cdef uint64_t words = highest(index) // 64 + 1
    return by_bits(index, words) if words <= 4 * <uint64_t>len(index) else by_hashes(index)


cdef object by_bits(cnp.ndarray index, uint64_t words):
    cdef uint64_t* values = <uint64_t*>entries(index)
    cdef cnp.ndarray table = new_array(words)
    cnp.PyArray_FILLWBYTE(table, 0)
    cdef uint64_t* seen = <uint64_t*>entries(table)
    cdef uint64_t bit
    cdef Py_ssize_t place
    for place in range(len(index)):
        bit = <uint64_t>1 << values[place] % 64
        if seen[values[place] // 64] & bit:
            return values[place]
        seen[values[place] // 64] |= bit
    return None


cdef object by_hashes(cnp.ndarray index):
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
    """The runs of adjacent blocks, as rows of destinations, sources and bytes; None if over `most`.

    Layers may happen to touch, but the driver refuses a copy across two allocations.
    """
    most = min(most, len(starts))
    cdef cnp.ndarray runs = new_array(3, most)
    cdef int64_t* run = entries(runs)
    cdef int64_t* row = entries(starts)
    cdef int64_t* end
    cdef int64_t dst, src, nbytes
    cdef Py_ssize_t count = 0
    for _ in range(layers):
        end = row + 2 * (len(starts) // layers)
        while row < end:
            if count == most:
                return None
            dst, src, nbytes = row[0], row[1], 0
            while row < end and row[0] == dst + nbytes and row[1] == src + nbytes:
                nbytes += size
                row += 2
            run[count], run[most + count], run[2 * most + count] = dst, src, nbytes
            count += 1
    return runs[:, :count]


def address_bits(cnp.ndarray starts not None):
    """Every bit that is set in any address."""
    cdef int64_t* addresses = entries(starts)
    cdef int64_t bits = 0
    cdef Py_ssize_t place
    for place in range(cnp.PyArray_SIZE(starts)):
        bits |= addresses[place]
    return bits
