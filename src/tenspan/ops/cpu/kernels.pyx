"""Copy, cast, power and comparison of host-visible tensors. Callers order them after GPU work."""

cimport numpy as cnp
from cpython.exc cimport PyErr_Occurred
from cpython.pystate cimport PyThreadState
from libc.math cimport sqrtl
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from tenspan._core.handle cimport Handle
from tenspan._core.geometry cimport bytes_for
from tenspan._core.threads cimport Task, run_parallel

import numpy as np

from tenspan.ops import tally as records


cdef extern from "Python.h":
    int PyErr_CheckSignals()
    bint Py_IsInitialized() nogil
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state) nogil


cdef extern from "kernels.h" nogil:
    ctypedef int ts_dtype
    ctypedef bint c_bool "bool"

    ctypedef struct ts_view:
        char* data
        int64_t origin
        ts_dtype type
        int rank
        int64_t* shape
        int64_t* strides

    ctypedef struct ts_tolerance:
        double atol, rtol
        bint equal_nan

    ctypedef struct ts_tally:
        int64_t mismatches, nan_pairs, both_nan_pairs, nonfinite_mismatches
        int64_t* first_mismatches
        int listed
        int64_t max_abs_index
        double max_abs_error, max_rel_error, passing_atol
        long double error_squares, actual_squares, expected_squares, products

    ctypedef struct ts_row_metrics:
        pass

    bint is_integer(ts_dtype type)
    bint is_complex(ts_dtype type)
    bint ts_convert(ts_view* dst, ts_view* src, bint saturate, bint uncached)
    bint ts_float_power(ts_view* dst, ts_view* src, double exponent)
    bint ts_integer_power(ts_view* dst, ts_view* src, uint64_t exponent)
    void ts_copy_uncached(char* dst, const char* src, int64_t bytes)
    bint ts_compare(ts_view* actual, ts_view* expected, ts_tolerance tolerance, ts_tally* tally)
    bint ts_compare_logits(
        ts_view* actual, ts_view* expected, ts_tolerance tolerance, ts_tally* tally,
        ts_row_metrics* rows,
    )
    void ts_use_hooks(
        void (*run)(Task, void*, int64_t) noexcept nogil, c_bool (*interrupted)() noexcept nogil
    )
    const char* ts_target_name(int number)
    const char* ts_current_target()
    void ts_use_target(int number)


cdef enum:
    # Elements. Less work takes microseconds, and winning back the GIL can take milliseconds.
    LONG_WORK = 1 << 14


cdef struct Pair:
    ts_view first
    ts_view second
    int64_t count


cnp.import_array()
ts_use_hooks(run_parallel, is_interrupted)


cpdef convert(Handle dst, Handle src, bint saturate=False, bint uncached=False):
    """Copy `src` to `dst`, which it must not overlap, casting if their dtypes differ."""
    cdef Pair pair
    _first, _second = hold(dst), hold(src)
    describe_pair(&pair, dst, src)
    convert_pair(&pair, saturate, uncached)


cdef fill(Handle dst, Handle value):
    """Cast the only element of `value`, which may lie in `dst`, to every element of `dst`."""
    cdef Pair pair
    cdef char[WIDEST_ELEMENT] element
    memcpy(element, value.data, bytes_for(1, value.element.bits))
    _first = hold(dst)
    describe_pair(&pair, dst, dst)
    pair.second.data, pair.second.origin = element, value.nibble
    pair.second.type = value.element.onnx
    for axis in range(dst.rank):
        pair.second.strides[axis] = 0
    convert_pair(&pair, False, False)


cdef inline int convert_pair(Pair* pair, bint saturate, bint uncached) except -1:
    if pair.count == 0:
        return 0
    cdef PyThreadState* state = release_gil(pair.count)
    cdef bint done = ts_convert(&pair.first, &pair.second, saturate, uncached)
    restore_gil(state)
    return require_done(done)


cdef void copy_uncached(char* dst, const char* src, int64_t nbytes) noexcept nogil:
    ts_copy_uncached(dst, src, nbytes)


cpdef power(Handle dst, Handle src, exponent):
    """Write `src ** exponent` to `dst`. Integers need a whole exponent from 0 to 2⁶⁴ − 1."""
    if dst.element is not src.element:
        raise TypeError(f"a power of {src.element.name} cannot be stored as {dst.element.name}")
    cdef bint exact = is_integer(src.element.onnx)
    cdef uint64_t whole = exponent if exact else 0
    cdef double real = 0 if exact else exponent
    cdef Pair pair
    _first, _second = hold(dst), hold(src)
    describe_pair(&pair, dst, src)
    if pair.count == 0:
        return
    cdef PyThreadState* state = release_gil(pair.count)
    if exact:
        done = ts_integer_power(&pair.first, &pair.second, whole)
    else:
        done = ts_float_power(&pair.first, &pair.second, real)
    restore_gil(state)
    require_done(done)


def compare(
    Handle actual not None, Handle expected not None, double atol, double rtol, bint equal_nan
):
    """Judge every pair of elements."""
    cdef Pair pair
    _first, _second = hold(actual), hold(expected)
    describe_pair(&pair, actual, expected)
    if pair.count == 0:
        return records.Tally()
    cdef ts_tolerance tolerance = ts_tolerance(atol, rtol, equal_nan)
    cdef ts_tally tally
    cdef PyThreadState* state = release_gil(pair.count)
    cdef bint done = ts_compare(&pair.first, &pair.second, tolerance, &tally)
    restore_gil(state)
    require_done(done)
    return to_tally(&tally)


def compare_logits(Handle actual not None, Handle expected not None, double atol, double rtol):
    """Judge every pair of elements, and give the ROW_METRICS of each row of the last axis."""
    cdef Pair pair
    _first, _second = hold(actual), hold(expected)
    describe_pair(&pair, actual, expected)
    if pair.first.rank == 0 or is_complex(pair.first.type) or is_complex(pair.second.type):
        raise ValueError("logits must be real and have at least one axis")
    if pair.count == 0:
        return records.Tally(), np.empty(0, records.ROW_METRICS)
    cdef int64_t columns = pair.first.shape[pair.first.rank - 1]
    rows = np.empty(pair.count // columns, records.ROW_METRICS)
    cdef ts_row_metrics* metrics = <ts_row_metrics*>cnp.PyArray_DATA(rows)
    cdef ts_tolerance tolerance = ts_tolerance(atol, rtol, False)
    cdef ts_tally tally
    cdef PyThreadState* state = release_gil(pair.count)
    cdef bint done = ts_compare_logits(&pair.first, &pair.second, tolerance, &tally, metrics)
    restore_gil(state)
    require_done(done)
    return to_tally(&tally), rows


def simd_target():
    """The instruction set that the kernels use."""
    return ts_current_target().decode()


def simd_targets():
    """The instruction sets that this CPU can run, slowest first."""
    names = []
    while ts_target_name(len(names)):
        names.append(ts_target_name(len(names)).decode())
    return names


def use_simd_target(name):
    """Make the kernels use one of `simd_targets()`, in every thread."""
    names = simd_targets()
    if name not in names:
        raise ValueError(f"this CPU cannot run the SIMD target {name!r}: choose one of {names}")
    ts_use_target(names.index(name))


cdef inline object hold(Handle t):
    """The caller keeps the result, lest another thread release the memory."""
    return t.storage


cdef int describe_pair(Pair* pair, Handle first, Handle second) except -1:
    cdef bint same_shape = first.rank == second.rank
    cdef int axis
    for axis in range(first.rank):
        same_shape = same_shape and first.c_shape[axis] == second.c_shape[axis]
    if not same_shape:
        raise ValueError(f"the shapes {first.shape} and {second.shape} must be equal")
    describe(&pair.first, first)
    describe(&pair.second, second)
    pair.count = first.count
    return 0


cdef void describe(ts_view* view, Handle t) noexcept:
    view.data = t.data
    view.origin = t.nibble
    view.type = t.element.onnx
    view.rank = t.rank
    cdef int axis
    for axis in range(t.rank):
        view.shape[axis] = t.c_shape[axis]
        view.strides[axis] = t.c_strides[axis]


cdef inline PyThreadState* release_gil(int64_t count) noexcept:
    return PyEval_SaveThread() if count >= LONG_WORK else NULL


cdef inline void restore_gil(PyThreadState* state) noexcept nogil:
    if state:
        PyEval_RestoreThread(state)


cdef c_bool is_interrupted() noexcept nogil:
    """Leaves a signal handler's exception set, for `require_done`."""
    # At exit, asking for the GIL this way would crash a daemon thread. A finaliser's work goes on.
    if not Py_IsInitialized():
        return False
    with gil:
        return PyErr_CheckSignals() != 0


cdef int require_done(bint done) except -1:
    if done:
        return 0
    if PyErr_Occurred():
        return -1
    raise MemoryError("no memory is left for the partial results of a comparison")


cdef object to_tally(const ts_tally* tally):
    cdef long double norms = sqrtl(tally.actual_squares * tally.expected_squares)
    cdef double cosine = <double>(tally.products / norms) if norms else 0.0
    return records.Tally(
        tally.mismatches,
        tally.nan_pairs,
        tally.both_nan_pairs,
        tally.nonfinite_mismatches,
        [tally.first_mismatches[i] for i in range(tally.listed)],
        tally.max_abs_error,
        tally.max_abs_index,
        tally.max_rel_error,
        tally.passing_atol,
        <double>sqrtl(tally.error_squares),
        <double>sqrtl(tally.actual_squares),
        <double>sqrtl(tally.expected_squares),
        cosine,
    )
