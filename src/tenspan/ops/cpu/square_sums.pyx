"""The squared error and the squared size of every row and column of a pair of matrices."""

from libc.stdint cimport int64_t

from tenspan._core.device cimport HOST
from tenspan._core.handle cimport Handle
from tenspan._core.threads cimport run_parallel

import numpy as np

from tenspan.ops.cpu.kernels import simd_target


cdef extern from "square_sums.h" nogil:
    ctypedef enum ts_dtype:
        FLOAT32, FLOAT64

    ctypedef struct ts_matrix:
        const char* data
        int64_t row_bytes

    ctypedef struct ts_sums:
        double* errors
        double* sizes

    ctypedef struct ts_tile:
        ts_matrix actual, expected
        ts_dtype type
        int64_t height, width
        ts_sums rows, columns

    int64_t size_of(ts_dtype type)
    int64_t divide_up(int64_t a, int64_t b)
    void ts_sum_tile(ts_tile tile, bint avx2)


cdef enum:
    MIN_TILE_ELEMENTS = 1 << 16
    MIN_TILE_HEIGHT = 32  # Fewer rows would not repay a tile's own column sums.
    TILE_COLUMNS = 1 << 13  # The sums of this many columns stay in the cache.


# Each tile has sums of its own, so the totals are the same on any number of threads.
cdef struct Job:
    ts_matrix actual
    ts_matrix expected
    ts_dtype type
    bint avx2
    int64_t height, width, tile_height, tile_width, tiles_across
    double* rows  # The shape is (tiles across, 2, height).
    double* columns  # The shape is (tiles down, 2, width).


def square_sums(Handle actual not None, Handle expected not None):
    """Σ (a − e)² and Σ e² over finite pairs, as arrays of shape (2, rows) and (2, columns).

    Both are cpu matrices with dense rows, of float32, or of float64 whose squares do not overflow.
    """
    cdef Job job
    job.actual, job.expected = as_matrix(actual), as_matrix(expected)
    if actual.shape != expected.shape or actual.element is not expected.element:
        raise ValueError("square_sums takes two matrices of one shape and dtype")
    held = actual.storage, expected.storage  # Another thread may release the handles.
    job.type, job.avx2 = <ts_dtype>expected.element.onnx, simd_target().startswith("avx")
    job.height, job.width = expected.shape
    job.tile_width = min(job.width, TILE_COLUMNS)
    job.tile_height = max(MIN_TILE_ELEMENTS // job.tile_width, MIN_TILE_HEIGHT)
    job.tiles_across = divide_up(job.width, job.tile_width)
    cdef int64_t tiles_down = divide_up(job.height, job.tile_height)

    rows = np.zeros((job.tiles_across, 2, job.height))
    columns = np.zeros((tiles_down, 2, job.width))
    job.rows, job.columns = <double*><size_t>rows.ctypes.data, <double*><size_t>columns.ctypes.data
    with nogil:
        run_parallel(sum_tile, &job, tiles_down * job.tiles_across)
    del held
    return rows.sum(0), columns.sum(0)


cdef ts_matrix as_matrix(Handle t) except *:
    cdef ts_dtype type = <ts_dtype>t.element.onnx
    has_rows = t.ndim == 2 and t.size and (t.shape[1] == 1 or t.strides[1] == 1)
    if not (has_rows and t.storage.device is HOST and type in (FLOAT32, FLOAT64)):
        raise ValueError("square_sums takes cpu matrices of float32 or float64, with dense rows")
    return ts_matrix(t.data, t.strides[0] * size_of(type))


cdef void sum_tile(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef int64_t down = number // job.tiles_across, across = number % job.tiles_across
    cdef int64_t top = down * job.tile_height, left = across * job.tile_width
    cdef ts_matrix actual = job.actual, expected = job.expected
    actual.data += top * actual.row_bytes + left * size_of(job.type)
    expected.data += top * expected.row_bytes + left * size_of(job.type)
    cdef double* rows = job.rows + 2 * across * job.height + top
    cdef double* columns = job.columns + 2 * down * job.width + left
    cdef ts_tile tile = ts_tile(
        actual,
        expected,
        job.type,
        min(job.tile_height, job.height - top),
        min(job.tile_width, job.width - left),
        ts_sums(rows, rows + job.height),
        ts_sums(columns, columns + job.width),
    )
    ts_sum_tile(tile, job.avx2)
