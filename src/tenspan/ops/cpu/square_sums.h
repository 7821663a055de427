/* Sums of squares along the rows and the columns of a pair of matrices, in one pass.

   On AVX2 it is quicker than reading the two from a file, so it is built for nothing wider. */
#pragma once

#include <fenv.h>
#include <math.h>
#include <string.h>

#include "dtypes.h"

/* Rows are dense, at any alignment. */
typedef struct {
    const char *data;
    int64_t row_bytes;
} ts_matrix;

/* These hold Σ (a − e)² and Σ e² for each row, or for each column. */
typedef struct {
    double *errors, *sizes;
} ts_sums;

typedef struct {
    ts_matrix actual, expected;
    ts_dtype type; /* Both sides are FLOAT32, or both are FLOAT64. */
    int64_t height, width;
    ts_sums rows, columns;
} ts_tile;

enum { LANES = 4 };
typedef double doubles __attribute__((vector_size(8 * LANES)));
typedef int64_t lane_flags __attribute__((vector_size(8 * LANES)));

typedef struct {
    doubles errors, sizes;
} row_sums;

/* Reads `count` elements from `column` on. The other lanes stay zero. */
INLINE void load(doubles *into, const char *row, ts_dtype type, int64_t column, int count) {
    float narrow[LANES] = {0};
    memcpy(type == FLOAT64 ? (void *)into : narrow, row + column * size_of(type),
           count * size_of(type));
    if (type == FLOAT32) *into = (doubles){narrow[0], narrow[1], narrow[2], narrow[3]};
}

INLINE void add_to(double *sums, const doubles *more, int count) {
    doubles total = {0};
    memcpy(&total, sums, count * sizeof(double));
    total += *more;
    memcpy(sums, &total, count * sizeof(double));
}

INLINE void add_elements(ts_tile tile, int64_t row, int64_t column, int count, row_sums *sums) {
    doubles a = {0}, e = {0};
    load(&a, tile.actual.data + row * tile.actual.row_bytes, tile.type, column, count);
    load(&e, tile.expected.data + row * tile.expected.row_bytes, tile.type, column, count);
    doubles errors = (a - e) * (a - e), sizes = e * e;
    const lane_flags finite = (lane_flags)(errors < INFINITY);
    errors = (doubles)(finite & (lane_flags)errors), sizes = (doubles)(finite & (lane_flags)sizes);
    sums->errors += errors, sums->sizes += sizes;
    add_to(tile.columns.errors + column, &errors, count);
    add_to(tile.columns.sizes + column, &sizes, count);
}

INLINE void sum_as(ts_tile tile, ts_dtype type) {
    tile.type = type; /* The compiler sees a constant from here on. */
    for (int64_t row = 0; row < tile.height; row++) {
        row_sums sums = {0};
        int64_t column = 0;
        for (; column + LANES <= tile.width; column += LANES)
            add_elements(tile, row, column, LANES, &sums);
        for (; column < tile.width; column++) add_elements(tile, row, column, 1, &sums);
        for (int lane = 0; lane < LANES; lane++)
            tile.rows.errors[row] += sums.errors[lane], tile.rows.sizes[row] += sums.sizes[lane];
    }
}

INLINE void sum_any(ts_tile tile) {
    tile.type == FLOAT64 ? sum_as(tile, FLOAT64) : sum_as(tile, FLOAT32);
}

#ifdef __x86_64__
__attribute__((target("avx2,fma")))
#endif
static void sum_with_avx2(ts_tile tile) {
    sum_any(tile);
}

/* Adds the pairs that are finite on both sides to the tile's sums. */
static void ts_sum_tile(ts_tile tile, bool avx2) {
    fenv_t mode; /* A framework may have told this thread to read subnormals as zero. */
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    avx2 ? sum_with_avx2(tile) : sum_any(tile);
    fesetenv(&mode);
}
