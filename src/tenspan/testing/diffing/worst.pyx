"""The worst of the rows, or of the columns, from their sums of squares.

Sums come as two rows of doubles or long doubles: the squared errors, then the squared expected
values. In NumPy, the dozen calls for each would outweigh reading a small tensor.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt, sqrtl
from libc.stdint cimport int64_t

cdef enum:
    MAX_TOKEN_BINS = 128

ctypedef long double extended

ctypedef fused real:
    double
    extended

cnp.import_array()


cdef class Worst:
    cdef readonly double ratio  # the largest relative error
    cdef readonly int64_t place
    cdef readonly double loudest_error  # the largest norm of an error
    cdef readonly int64_t loudest_place


@cython.final
cdef class WorstRow(Worst):
    """`by_token` has the worst row of each token, or of each run of them."""

    cdef readonly int64_t tokens
    cdef readonly cnp.ndarray by_token

    def __cinit__(self, int64_t tokens):
        if tokens < 1:
            raise ValueError("rows belong to one token or more")
        cdef cnp.npy_intp bins = min(tokens, MAX_TOKEN_BINS)
        self.tokens, self.by_token = tokens, cnp.PyArray_ZEROS(1, &bins, cnp.NPY_DOUBLE, 0)

    def note(self, size_t first, sums):
        cdef cnp.ndarray both = as_sums(sums)
        if cnp.PyArray_TYPE(both) == cnp.NPY_DOUBLE:
            note_rows(self, first, <double*>cnp.PyArray_DATA(both), both.shape[1])
        else:
            note_rows(self, first, <extended*>cnp.PyArray_DATA(both), both.shape[1])

    def spoil(self, rows):
        """Marks the tokens of these rows, in which a NaN or an infinity mismatches, with NaN."""
        self.by_token[rows % self.tokens * len(self.by_token) // self.tokens] = float("nan")


@cython.final
cdef class WorstColumn(Worst):
    cdef readonly double largest  # squared size
    cdef extended floor

    def take_floor_from(self, sums):
        """From now on, no column counts as smaller than the median of these."""
        self.floor = floor_of(as_sums(sums))

    def note(self, int64_t first, sums):
        cdef cnp.ndarray both = as_sums(sums)
        if cnp.PyArray_TYPE(both) == cnp.NPY_DOUBLE:
            note_columns(self, first, <double*>cnp.PyArray_DATA(both), both.shape[1])
        else:
            note_columns(self, first, <extended*>cnp.PyArray_DATA(both), both.shape[1])


cdef cnp.ndarray as_sums(cnp.ndarray sums):
    if (
        sums is None
        or sums.ndim != 2
        or sums.shape[0] != 2
        or sums.shape[1] == 0
        or cnp.PyArray_TYPE(sums) not in (cnp.NPY_DOUBLE, cnp.NPY_LONGDOUBLE)
    ):
        raise ValueError("sums of squares are two rows of doubles or long doubles")
    return cnp.PyArray_GETCONTIGUOUS(sums)


cdef void note_rows(WorstRow worst, int64_t first, real* errors, int64_t count) noexcept:
    cdef double* by_token = <double*>cnp.PyArray_DATA(worst.by_token)
    cdef int64_t bins = worst.by_token.shape[0], token = first % worst.tokens, row, own
    cdef double ratio
    for row in range(count):
        ratio = note_ratio(worst, first + row, errors[row], errors[count + row])
        own = token if bins == worst.tokens else token * bins // worst.tokens
        if ratio > by_token[own] or ratio != ratio:
            by_token[own] = ratio
        token = token + 1 if token + 1 < worst.tokens else 0
    note_loudest(worst, first, errors, count)


cdef void note_columns(WorstColumn worst, int64_t first, real* errors, int64_t count) noexcept:
    cdef real least = <real>worst.floor, largest = 0, size
    cdef double bar = 0  # a squared ratio safely under the worst, which spares most a division
    cdef int64_t column
    for column in range(count):
        size = max(errors[count + column], least)
        if not errors[column] < bar * size:
            note_ratio(worst, first + column, errors[column], size)
            bar = 0.999 * worst.ratio * worst.ratio if 1e-150 < worst.ratio < 1e150 else 0
        largest = max(largest, errors[count + column])
    worst.largest = max(worst.largest, <double>largest)
    note_loudest(worst, first, errors, count)


cdef inline double note_ratio(Worst worst, int64_t place, real error, real size) noexcept:
    cdef real square = error / size if error else 0  # 0 / 0 is no error
    cdef double ratio
    if 1e-300 < square < 1e300 or not error:
        ratio = sqrt(<double>square)
    else:
        ratio = <double>(sqrtl(error) / sqrtl(size))
    if ratio > worst.ratio:
        worst.ratio, worst.place = ratio, place
    return ratio


cdef void note_loudest(Worst worst, int64_t first, real* errors, int64_t count) noexcept:
    cdef int64_t place, loudest = 0
    cdef real most = errors[0]
    for place in range(count):
        if errors[place] > most:
            most, loudest = errors[place], place
    cdef double error = <double>sqrtl(most)
    if error > worst.loudest_error:
        worst.loudest_error, worst.loudest_place = error, first + loudest


cdef extended floor_of(cnp.ndarray sums) except? -1:
    """The square of the columns' median norm, lest a nearly dead column make noise look large."""
    cdef cnp.ndarray sizes = cnp.PyArray_NewCopy(sums[1], cnp.NPY_CORDER)
    if cnp.PyArray_TYPE(sizes) == cnp.NPY_DOUBLE:
        return squared_median(sizes, <double*>cnp.PyArray_DATA(sizes))
    return squared_median(sizes, <extended*>cnp.PyArray_DATA(sizes))


cdef real squared_median(cnp.ndarray array, real* sizes) except *:
    """Where most are exactly dead, as after a ReLU, it is the median of the others."""
    cdef int64_t count = array.shape[0], dead = 0, place
    for place in range(count):
        dead += sizes[place] == 0
    if not count // 2 < dead < count:
        dead = 0
    cdef int64_t middle = dead + (count - dead) // 2
    array.partition(middle)
    cdef real high = sizes[middle], low = high, median
    if (count - dead) % 2 == 0:
        low = 0
        for place in range(middle):
            low = max(low, sizes[place])
    if real is double:
        median = (sqrt(low) + sqrt(high)) / 2
    else:
        median = (sqrtl(low) + sqrtl(high)) / 2
    return median * median
