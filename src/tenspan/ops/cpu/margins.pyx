"""The squared error and the squared size of every row and column of a pair of matrices."""

cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc

from tenspan._core.device cimport HOST
from tenspan._core.handle cimport Handle
from tenspan._core.threads cimport run_parallel

from tenspan.ops.cpu.kernels import simd_target
from tenspan.ops.tally import Tally


cdef extern from "margins.h" nogil:
    ctypedef enum ts_dtype:
        FLOAT32, FLOAT64, BFLOAT16

    ctypedef struct ts_matrix:
        const char* data
        int64_t row_bytes
        ts_dtype type

    ctypedef struct ts_squares:
        double* errors
        double* sizes

    ctypedef struct ts_totals:
        bint finite
        double actuals, products, worst
        int64_t worst_row, worst_column

    ctypedef struct ts_tile:
        ts_matrix actual, expected
        int64_t height, width
        ts_squares rows, columns

    int64_t size_of(ts_dtype type)
    int64_t divide_up(int64_t a, int64_t b)
    ts_totals ts_square_tile(ts_tile tile, bint avx2)


cdef enum:
    LEAST_TILE = 1 << 15  # elements
    LEAST_TILE_HEIGHT = 32  # fewer rows would not repay a tile's own column sums
    TILE_COLUMNS = 1 << 13  # their sums stay in the cache


# Each tile has sums of its own, so the totals are the same on any number of threads.
cdef struct Job:
    ts_matrix actual
    ts_matrix expected
    bint avx2
    int64_t height, width, tile_height, tile_width, tiles_across, tiles_down
    double* rows  # (tiles across, 2, height)
    double* columns  # (tiles down, 2, width)
    ts_totals* totals  # (tiles down, tiles across)
    int64_t tiles_end  # counting on from those of the jobs before it


cdef str NO_MEMORY = "no memory is left for the sums of rows and columns"

cnp.import_array()


def squares(Handle actual not None, Handle expected not None):
    """Σ (a − e)² and Σ e² over finite pairs, as arrays of shape (2, rows) and (2, columns).

    Both are cpu matrices with dense rows: of float32 or bfloat16, or both of float64 whose squares
    do not overflow. Last comes a tally with their norms and worst error, if every pair is finite.
    """
    return squares_of_each([(actual, expected)])[0]


def squares_of_each(pairs):
    """`squares` of each pair. One alone may be too little work for the threads."""
    pairs = tuple(pairs)
    cdef list held = []
    cdef Py_ssize_t count = len(pairs), number
    cdef int64_t tiles = 0, elements = 0, tile
    cdef bint avx2 = simd_target().startswith("avx")
    cdef Handle actual, expected
    cdef Job* jobs = <Job*>calloc(count + 1, sizeof(Job))
    if jobs == NULL:
        raise MemoryError(NO_MEMORY)
    try:
        for number in range(count):
            actual, expected = pairs[number]
            if actual is None or expected is None:
                raise TypeError("squares takes tensors")
            plan(&jobs[number], actual, expected)
            held.append(actual.storage)
            held.append(expected.storage)
            tiles += jobs[number].tiles_down * jobs[number].tiles_across
            elements += expected.count
            jobs[number].tiles_end, jobs[number].avx2 = tiles, avx2
        with nogil:
            if elements > LEAST_TILE:
                run_parallel(square_tile, jobs, tiles)
            else:
                for tile in range(tiles):
                    square_tile(jobs, tile)
        return [results_of(&jobs[number]) for number in range(count)]
    finally:
        for number in range(count):
            free(jobs[number].rows)
        free(jobs)


cdef int plan(Job* job, Handle actual, Handle expected) except -1:
    job.actual, job.expected = as_matrix(actual), as_matrix(expected)
    job.height, job.width = expected.c_shape[0], expected.c_shape[1]
    is_like = actual.c_shape[0] == job.height and actual.c_shape[1] == job.width
    if not is_like or (job.actual.type == FLOAT64) != (job.expected.type == FLOAT64):
        raise ValueError("squares takes two matrices of one shape, both of float64 or neither")
    job.tile_width = min(job.width, TILE_COLUMNS)
    job.tiles_across = divide_up(job.width, job.tile_width)
    job.tiles_down = max(job.height // max(LEAST_TILE // job.tile_width, LEAST_TILE_HEIGHT), 1)
    job.tile_height = divide_up(job.height, job.tiles_down)
    job.tiles_down = divide_up(job.height, job.tile_height)
    cdef int64_t tiles = job.tiles_down * job.tiles_across
    cdef int64_t sums = 2 * (job.tiles_across * job.height + job.tiles_down * job.width)
    job.rows = <double*>malloc(sums * sizeof(double) + tiles * sizeof(ts_totals))
    if job.rows == NULL:
        raise MemoryError(NO_MEMORY)
    job.columns = job.rows + 2 * job.tiles_across * job.height
    job.totals = <ts_totals*>(job.rows + sums)
    return 0


cdef tuple results_of(Job* job):
    rows = added_up(job.rows, job.tiles_across, job.height)
    columns = added_up(job.columns, job.tiles_down, job.width)
    return rows, columns, tally_of(job, <double*>cnp.PyArray_DATA(rows))


cdef ts_matrix as_matrix(Handle t) except *:
    cdef ts_dtype type = <ts_dtype>t.element.onnx
    has_rows = t.rank == 2 and t.count and (t.c_shape[1] == 1 or t.c_strides[1] == 1)
    if not (has_rows and t.storage.device is HOST and type in (FLOAT32, FLOAT64, BFLOAT16)):
        raise ValueError("squares takes cpu matrices of bfloat16 or wider floats, rows dense")
    return ts_matrix(t.data, t.c_strides[0] * size_of(type), type)


cdef void square_tile(void* context, int64_t number) noexcept nogil:
    cdef Job* job = <Job*>context
    while number >= job.tiles_end:
        job += 1
    number -= job.tiles_end - job.tiles_down * job.tiles_across
    cdef int64_t down = number // job.tiles_across, across = number % job.tiles_across
    cdef int64_t top = down * job.tile_height, left = across * job.tile_width
    cdef ts_matrix actual = job.actual, expected = job.expected
    actual.data += top * actual.row_bytes + left * size_of(actual.type)
    expected.data += top * expected.row_bytes + left * size_of(expected.type)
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
    job.totals[number] = ts_square_tile(tile, job.avx2)
    job.totals[number].worst_row += top
    job.totals[number].worst_column += left


cdef cnp.ndarray added_up(const double* parts, int64_t count, cnp.npy_intp length):
    cdef cnp.npy_intp[2] shape = [2, length]
    cdef cnp.ndarray whole = cnp.PyArray_ZEROS(2, shape, cnp.NPY_DOUBLE, 0)
    cdef double* sums = <double*>cnp.PyArray_DATA(whole)
    cdef int64_t place
    for _ in range(count):
        for place in range(length):  # errors and sizes at once, which hides the loop's own cost
            sums[place] += parts[place]
            sums[length + place] += parts[length + place]
        parts += 2 * length
    return whole


cdef object tally_of(Job* job, const double* rows):
    cdef double errors = 0, sizes = 0, actuals = 0, products = 0, worst = -1
    cdef int64_t number, place, worst_place = 0
    cdef ts_totals* tile
    for number in range(job.tiles_down * job.tiles_across):
        tile = job.totals + number
        if not tile.finite:
            return None
        actuals += tile.actuals
        products += tile.products
        place = tile.worst_row * job.width + tile.worst_column
        if tile.worst > worst or (tile.worst == worst and place < worst_place):
            worst, worst_place = tile.worst, place
    for number in range(job.height):
        errors += rows[number]
        sizes += rows[job.height + number]
    tally = Tally()
    # The root of a rounded square is the number itself.
    tally.max_abs_error, tally.max_abs_index = sqrt(worst), worst_place
    tally.error_norm, tally.actual_norm = sqrt(errors), sqrt(actuals)
    tally.expected_norm = sqrt(sizes)
    tally.cosine = products / sqrt(actuals) / sqrt(sizes) if actuals and sizes else 0.0
    return tally
