/* Sums of squares along the rows and the columns of a pair of matrices, in one pass.

   Memory sets its pace, so the vectors are the 16-byte ones that every CPU has. */
#pragma once

#include <math.h>
#include <string.h>

#include "dtypes.h"

/* Of one row or column, over the pairs that are finite on both sides. */
typedef struct {
    double errors, expected; /* Σ (a − e)² and Σ e² */
} ts_squares;

/* Rows are dense, at any alignment. */
typedef struct {
    const char *data;
    int64_t row_bytes;
} ts_matrix;

typedef double two_doubles __attribute__((vector_size(16)));
typedef int64_t two_masks __attribute__((vector_size(16)));

INLINE double element_at(const char *row, int64_t column, bool wide) {
    double as_double;
    float as_float;
    if (wide) return memcpy(&as_double, row + 8 * column, 8), as_double;
    return memcpy(&as_float, row + 4 * column, 4), as_float;
}

INLINE two_doubles two_at(const char *row, int64_t column, bool wide) {
    two_doubles doubles;
    float floats[2];
    if (wide) return memcpy(&doubles, row + 8 * column, 16), doubles;
    memcpy(floats, row + 4 * column, 8);
    return (two_doubles){floats[0], floats[1]};
}

INLINE void add_two(double *sums, two_doubles terms) {
    two_doubles old;
    memcpy(&old, sums, sizeof old);
    old += terms;
    memcpy(sums, &old, sizeof old);
}

INLINE ts_squares square_row(const char *actual, const char *expected, int64_t width, bool wide,
                             double *column_errors, double *column_expected) {
    two_doubles errors = {0, 0}, sizes = {0, 0};
    int64_t column = 0;
    for (; column + 2 <= width; column += 2) {
        two_doubles e = two_at(expected, column, wide), d = two_at(actual, column, wide) - e;
        d *= d;
        two_masks finite = (two_masks)(d < INFINITY);
        d = (two_doubles)(finite & (two_masks)d);
        e = (two_doubles)(finite & (two_masks)(e * e));
        errors += d;
        sizes += e;
        add_two(column_errors + column, d);
        add_two(column_expected + column, e);
    }
    ts_squares row = {errors[0] + errors[1], sizes[0] + sizes[1]};
    if (column < width) {
        double e = element_at(expected, column, wide), d = element_at(actual, column, wide) - e;
        if (d * d < INFINITY) {
            row.errors += d * d, column_errors[column] += d * d;
            row.expected += e * e, column_expected[column] += e * e;
        }
    }
    return row;
}

/* Writes each row's sums and adds to each column's. The elements are float64 if `wide`, else
   float32. */
static void ts_square_tile(ts_matrix actual, ts_matrix expected, int64_t height, int64_t width,
                           bool wide, double *row_errors, double *row_expected,
                           double *column_errors, double *column_expected) {
    for (int64_t i = 0; i < height; i++) {
        const char *a = actual.data + i * actual.row_bytes;
        const char *e = expected.data + i * expected.row_bytes;
        ts_squares row = wide ? square_row(a, e, width, true, column_errors, column_expected)
                              : square_row(a, e, width, false, column_errors, column_expected);
        row_errors[i] = row.errors;
        row_expected[i] = row.expected;
    }
}
