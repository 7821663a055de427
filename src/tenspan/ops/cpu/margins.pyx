"""The squared error and the squared size of every row and column of a pair of matrices."""

from libc.stdint cimport int64_t

from tenspan._core.handle cimport Handle
from tenspan._core.threads cimport run_parallel

import numpy as np


cdef extern from "margins.h" nogil:
    ctypedef struct ts_matrix:
        const char* data
        int64_t row_bytes

    ctypedef struct ts_squares:
        double* errors
        double* sizes

    ctypedef struct ts_tile:
        ts_matrix actual, expected
        int64_t height, width
        ts_squares rows, columns

    void ts_square_tile(ts_tile tile, bint wide)


cdef enum:
    LEAST_TILE = 1 << 15  # elements
    LEAST_TILE_HEIGHT = 32  # fewer rows would not repay a tile's own column sums
    TILE_COLUMNS = 1 << 13  # their sums stay in the cache


# Each tile has sums of its own, so the totals are the same on any number of threads.
cdef struct Job:
    ts_matrix actual
    ts_matrix expected
    int64_t height, width, item_bytes, tile_height, tile_width, tiles_across
    double* rows  # (tiles across, 2, height)
    double* columns  # (tiles down, 2, width)


cdef void square_tile(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef int64_t down = number // job.tiles_across, across = number % job.tiles_across
    cdef int64_t top = down * job.tile_height, left = across * job.tile_width
    cdef ts_matrix actual = job.actual, expected = job.expected
    actual.data += top * actual.row_bytes + left * job.item_bytes
    expected.data += top * expected.row_bytes + left * job.item_bytes
    cdef double* rows = job.rows + 2 * across * job.height + top
    cdef double* columns = job.columns + 2 * down * job.width + left
    cdef ts_tile tile = ts_tile(
        actual,
        expected,
        min(job.tile_height, job.height - top),
        min(job.tile_width, job.width - left),
        ts_squares(rows, rows + job.height),
        ts_squares(columns, columns + job.width),
    )
    ts_square_tile(tile, job.item_bytes == 8)


def squares(Handle actual not None, Handle expected not None):
    """Σ (a − e)² and Σ e² over finite pairs, as arrays of shape (2, rows) and (2, columns).

    Both are cpu matrices with dense rows, of float32 or of float64 whose squares do not overflow.
    """
    _held = (actual.storage, expected.storage)
    for t in (actual, expected):
        is_like = t.shape == expected.shape and t.dtype is expected.dtype and t.device.kind == "cpu"
        has_rows = t.ndim == 2 and t.size and (t.shape[1] == 1 or t.strides[1] == 1)
        if not (is_like and has_rows and t.dtype.name in ("float32", "float64")):
            raise ValueError("squares takes two cpu matrices of one shape and type, rows dense")
    cdef Job job
    job.height, job.width = expected.shape
    job.item_bytes = expected.element.bits // 8
    job.actual = ts_matrix(actual.data, actual.steps[0] * job.item_bytes)
    job.expected = ts_matrix(expected.data, expected.steps[0] * job.item_bytes)
    job.tile_width = min(job.width, TILE_COLUMNS)
    job.tile_height = max(LEAST_TILE // job.tile_width, LEAST_TILE_HEIGHT)
    job.tiles_across = (job.width - 1) // job.tile_width + 1
    cdef int64_t tiles_down = (job.height - 1) // job.tile_height + 1
    rows = np.empty((job.tiles_across, 2, job.height))
    columns = np.empty((tiles_down, 2, job.width))
    cdef double[:, :, ::1] row_sums = rows, column_sums = columns
    job.rows, job.columns = &row_sums[0, 0, 0], &column_sums[0, 0, 0]
    with nogil:
        run_parallel(square_tile, &job, tiles_down * job.tiles_across)
    return rows.sum(0), columns.sum(0)
