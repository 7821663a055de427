/* Sums of squares along the rows and the columns of a pair of matrices, in one pass.

   It takes about as long as reading the two from a file, even on the 16-byte vectors that every
   CPU has, so it is built only once. */
#pragma once

#include <math.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "dtypes.h"

/* Rows are dense, at any alignment. */
typedef struct {
    const char *data;
    int64_t row_bytes;
} ts_matrix;

/* For each row or each column: Σ (a − e)² and Σ e². */
typedef struct {
    double *errors, *sizes;
} ts_squares;

typedef struct {
    ts_matrix actual, expected;
    int64_t height, width;
    ts_squares rows, columns;
} ts_tile;

typedef double two_doubles __attribute__((vector_size(16)));
typedef int64_t two_masks __attribute__((vector_size(16)));

/* Rows taken together share each load and store of a column's sums. */
enum { BAND = 4 };

/* `count` is 1 or 2, and a missing element is 0. */
INLINE two_doubles load(ts_matrix matrix, int64_t row, int64_t column, int count, bool wide) {
    const void *start = matrix.data + row * matrix.row_bytes + column * (wide ? 8 : 4);
    two_doubles doubles = {0, 0};
    float floats[2] = {0, 0};
    if (wide) return memcpy(&doubles, start, 8 * count), doubles;
#ifdef __SSE2__ /* compilers convert the two floats one by one */
    if (count == 2) return _mm_cvtps_pd(_mm_castsi128_ps(_mm_loadl_epi64(start)));
#endif
    memcpy(floats, start, 4 * count);
    return (two_doubles){floats[0], floats[1]};
}

INLINE void add_to(double *sums, two_doubles terms, int count) {
    two_doubles old = {0, 0};
    memcpy(&old, sums, 8 * count);
    old += terms;
    memcpy(sums, &old, 8 * count);
}

INLINE void square_columns(ts_tile tile, int64_t top, int height, int64_t column, int count,
                           bool wide, bool masked, two_doubles *errors, two_doubles *sizes) {
    two_doubles column_errors = {0, 0}, column_sizes = {0, 0};
#pragma GCC unroll 4
    for (int i = 0; i < height; i++) {
        two_doubles e = load(tile.expected, top + i, column, count, wide);
        two_doubles d = load(tile.actual, top + i, column, count, wide) - e;
        d *= d, e *= e;
        if (masked) {
            two_masks finite = (two_masks)(d < INFINITY);
            d = (two_doubles)(finite & (two_masks)d), e = (two_doubles)(finite & (two_masks)e);
        }
        errors[i] += d, sizes[i] += e;
        column_errors = i ? column_errors + d : d, column_sizes = i ? column_sizes + e : e;
    }
    add_to(tile.columns.errors + column, column_errors, count);
    add_to(tile.columns.sizes + column, column_sizes, count);
}

/* Gives whether every sum is finite. */
INLINE bool square_band(ts_tile tile, int64_t top, int height, bool wide, bool masked) {
    two_doubles errors[BAND] = {{0}}, sizes[BAND] = {{0}};
    int64_t column = 0;
    for (; column + 2 <= tile.width; column += 2)
        square_columns(tile, top, height, column, 2, wide, masked, errors, sizes);
    if (column < tile.width)
        square_columns(tile, top, height, column, 1, wide, masked, errors, sizes);
    bool finite = true;
#pragma GCC unroll 4
    for (int i = 0; i < height; i++) {
        tile.rows.errors[top + i] = errors[i][0] + errors[i][1];
        tile.rows.sizes[top + i] = sizes[i][0] + sizes[i][1];
        finite &= tile.rows.errors[top + i] < INFINITY;
    }
    return finite;
}

INLINE bool square_bands(ts_tile tile, bool wide, bool masked) {
    memset(tile.columns.errors, 0, tile.width * sizeof(double));
    memset(tile.columns.sizes, 0, tile.width * sizeof(double));
    int64_t top = 0;
    for (; top + BAND <= tile.height; top += BAND)
        if (!square_band(tile, top, BAND, wide, masked) && !masked) return false;
    for (; top < tile.height; top++)
        if (!square_band(tile, top, 1, wide, masked) && !masked) return false;
    return true;
}

/* Sums over the pairs that are finite on both sides: float64 ones if `wide`, else float32. Most
   tiles have no other pairs, so the first try does not look for them. */
static void ts_square_tile(ts_tile tile, bool wide) {
    if (wide) {
        if (!square_bands(tile, true, false)) square_bands(tile, true, true);
    } else {
        if (!square_bands(tile, false, false)) square_bands(tile, false, true);
    }
}
