/* Sums of squares along the rows and the columns of a pair of matrices, in one pass.

   On AVX2 it is quicker than reading the two from a file, so it is built for nothing wider. */
#pragma once

#include <fenv.h>
#include <math.h>
#include <string.h>

#include "dtypes.h"

/* Rows are dense, at any alignment. Both sides are FLOAT64, or each is FLOAT32 or BFLOAT16. */
typedef struct {
    const char *data;
    int64_t row_bytes;
    ts_dtype type;
} ts_matrix;

/* For each row or each column: Σ (a − e)² and Σ e². */
typedef struct {
    double *errors, *sizes;
} ts_squares;

/* Of a whole tile. They hold only if every pair is `finite`. */
typedef struct {
    bool finite;
    double actuals, products;        /* Σ a² and Σ a·e */
    double worst;                    /* the largest (a − e)² */
    int64_t worst_row, worst_column; /* of the first pair that has it */
} ts_totals;

typedef struct {
    ts_matrix actual, expected;
    int64_t height, width;
    ts_squares rows, columns;
} ts_tile;

typedef struct {
    double errors, sizes, actuals, products, worst;
} row_sums;

/* Rows taken together share each load and store of a column's sums. */
enum { BAND = 2 };

/* In the vector types of margins_band.h. */
#define LOAD_WIDENED(matrix, row, column)                                        \
    ({                                                                           \
        const char *at = matrix.data + (row) * matrix.row_bytes;                 \
        at += column * size_of(matrix.type);                                     \
        doubles d;                                                               \
        floats f;                                                                \
        halves h;                                                                \
        if (matrix.type == FLOAT64) memcpy(&d, at, sizeof d);                    \
        if (matrix.type == FLOAT32) memcpy(&f, at, sizeof f);                    \
        if (matrix.type == BFLOAT16)                                             \
            memcpy(&h, at, sizeof h), f = (floats)((words){EACH_LANE(h)} << 16); \
        matrix.type == FLOAT64 ? d : (doubles){EACH_LANE(f)};                    \
    })

#define SQUARE_VECTORS square_singles
#define LANES 1
#define EACH_LANE(v) v[0]
#include "margins_band.h"

#define SQUARE_VECTORS square_twos
#define LANES 2
#define EACH_LANE(v) v[0], v[1]
#include "margins_band.h"

#define SQUARE_VECTORS square_fours
#define LANES 4
#define EACH_LANE(v) v[0], v[1], v[2], v[3]
#include "margins_band.h"

INLINE void square_band(ts_tile tile, int64_t top, int height, bool avx2, bool masked,
                        ts_totals *totals) {
    row_sums rows[BAND] = {0};
    const int64_t rest = avx2 ? square_fours(tile, top, height, 0, masked, rows)
                              : square_twos(tile, top, height, 0, masked, rows);
    square_singles(tile, top, height, rest, masked, rows);
#pragma GCC unroll 2
    for (int i = 0; i < height; i++) {
        tile.rows.errors[top + i] = rows[i].errors, tile.rows.sizes[top + i] = rows[i].sizes;
        totals->finite &= rows[i].errors < INFINITY;
        totals->actuals += rows[i].actuals, totals->products += rows[i].products;
        if (rows[i].worst > totals->worst)
            totals->worst = rows[i].worst, totals->worst_row = top + i;
    }
}

INLINE ts_totals square_bands(ts_tile tile, bool avx2, bool masked) {
    memset(tile.columns.errors, 0, tile.width * sizeof(double));
    memset(tile.columns.sizes, 0, tile.width * sizeof(double));
    ts_totals totals = {.finite = !masked};
    int64_t top = 0;
    for (; top + BAND <= tile.height && (totals.finite || masked); top += BAND)
        square_band(tile, top, BAND, avx2, masked, &totals);
    for (; top < tile.height && (totals.finite || masked); top++)
        square_band(tile, top, 1, avx2, masked, &totals);
    return totals;
}

/* Most tiles have only finite pairs, so the first try does not look for others. */
INLINE ts_totals square_as(ts_tile tile, ts_dtype actual, ts_dtype expected, bool avx2) {
    tile.actual.type = actual, tile.expected.type = expected; /* constants from here on */
    const ts_totals totals = square_bands(tile, avx2, false);
    return totals.finite ? totals : square_bands(tile, avx2, true);
}

INLINE ts_totals square_any(ts_tile tile, bool avx2) {
    if (tile.actual.type == FLOAT64) return square_as(tile, FLOAT64, FLOAT64, avx2);
    if (tile.actual.type == FLOAT32)
        return tile.expected.type == FLOAT32 ? square_as(tile, FLOAT32, FLOAT32, avx2)
                                             : square_as(tile, FLOAT32, BFLOAT16, avx2);
    return tile.expected.type == FLOAT32 ? square_as(tile, BFLOAT16, FLOAT32, avx2)
                                         : square_as(tile, BFLOAT16, BFLOAT16, avx2);
}

#ifdef __x86_64__
__attribute__((target("avx2,fma")))
#endif
static ts_totals square_with_avx2(ts_tile tile) {
    return square_any(tile, true);
}

INLINE double element_of(ts_matrix matrix, const char *row, int64_t column) {
    double wide;
    float narrow;
    uint16_t half;
    if (matrix.type == FLOAT64) return memcpy(&wide, row + 8 * column, 8), wide;
    if (matrix.type == FLOAT32) return memcpy(&narrow, row + 4 * column, 4), narrow;
    memcpy(&half, row + 2 * column, 2);
    return memcpy(&narrow, &(uint32_t){(uint32_t)half << 16}, 4), narrow;
}

/* The column of the first pair in `totals.worst_row` that has the worst error. */
static int64_t worst_column(ts_tile tile, ts_totals totals) {
    const char *actual = tile.actual.data + totals.worst_row * tile.actual.row_bytes;
    const char *expected = tile.expected.data + totals.worst_row * tile.expected.row_bytes;
    for (int64_t column = 0; column < tile.width; column++) {
        double error =
            element_of(tile.actual, actual, column) - element_of(tile.expected, expected, column);
        if (error * error == totals.worst) return column;
    }
    return 0; /* someone has written to the row since */
}

/* The rows' and the columns' sums are over the pairs that are finite on both sides. */
static ts_totals ts_square_tile(ts_tile tile, bool avx2) {
    fenv_t mode; /* a framework may have told this thread to read subnormals as zero */
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    ts_totals totals = avx2 ? square_with_avx2(tile) : square_any(tile, false);
    totals.worst_column = totals.finite ? worst_column(tile, totals) : 0;
    fesetenv(&mode);
    return totals;
}
