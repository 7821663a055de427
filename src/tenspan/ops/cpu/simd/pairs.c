/* The elementwise comparison of real numbers, all in float64, so that the verdict is float64's. */
#include "vectors.h"

typedef struct {
    i64v mismatches, nonfinite_pairs, nan_pairs, both_nan_pairs, nonfinite_mismatches;
    f64v max_error, max_rel_error, max_excess;
    f64v error_squares, actual_squares, expected_squares, products;
} lane_sums;

typedef struct {
    f64v atol, rtol;
    i64v equal_nan;
} lane_tolerance;

typedef struct {
    f64v error;
    i64v fails;
} verdict;

INLINE f64v load_pair_side(const void *values, int64_t i, ts_dtype type) {
    return type == FLOAT64 ? LOAD(f64v, values, i) : widen_f32(LOAD(f32h, values, i));
}

INLINE verdict add_finite(lane_sums *sums, f64v a, f64v e, lane_tolerance tolerance) {
    f64v error = abs_f64(a - e), size = abs_f64(e), slack = tolerance.rtol * size;
    sums->max_excess = max_f64(error - slack, sums->max_excess);
    sums->max_rel_error = max_f64(keep_f64((i64v)(e != 0), error / size), sums->max_rel_error);
    sums->error_squares = multiply_add(error, error, sums->error_squares);
    sums->actual_squares = multiply_add(a, a, sums->actual_squares);
    sums->expected_squares = multiply_add(e, e, sums->expected_squares);
    sums->products = multiply_add(a, e, sums->products);
    return (verdict){error, ~(i64v)(error <= tolerance.atol + slack)};
}

/* Lanes outside `present` hold zeros. Pairs that are not finite join the sums as zeros too. */
INLINE verdict add_any(lane_sums *sums, f64v a, f64v e, i64v present, lane_tolerance tolerance) {
    i64v finite = (i64v)(abs_f64(a) < INFINITY) & (i64v)(abs_f64(e) < INFINITY);
    i64v a_nan = (i64v)(a != a), e_nan = (i64v)(e != e);
    i64v nonfinite_fails = ~(finite | (i64v)(a == e) | (a_nan & e_nan & tolerance.equal_nan));
    sums->nonfinite_pairs += ~finite;
    sums->nan_pairs += a_nan | e_nan;
    sums->both_nan_pairs += a_nan & e_nan;
    sums->nonfinite_mismatches += nonfinite_fails;

    verdict v = add_finite(sums, keep_f64(finite, a), keep_f64(finite, e), tolerance);
    finite &= present;
    return (verdict){SELECT(finite, v.error, SPLAT(f64v, -1.0)),
                     (v.fails & finite) | nonfinite_fails};
}

INLINE void mark(lane_sums *sums, ts_marks *marks, int64_t i, verdict v) {
    sums->mismatches += v.fails;
    sums->max_error = max_f64(v.error, sums->max_error);
    STORE(marks->errors, i, v.error);
    STORE(marks->fails, i, v.fails);
}

INLINE void scan(ts_pairs pairs, ts_dtype type, const ts_tolerance *given, bool assume_finite,
                 ts_marks *marks, ts_pair_sums *totals) {
    const char *actual = pairs.actual.values, *expected = pairs.expected.values;
    const int n = pairs.count;
    const lane_tolerance tolerance = {SPLAT(f64v, given->atol), SPLAT(f64v, given->rtol),
                                      SPLAT(i64v, -(int64_t)given->equal_nan)};
    lane_sums sums = {.max_error = SPLAT(f64v, -1.0)};
    int64_t i = 0;
    for (; i + LANES64 <= n; i += LANES64) {
        __builtin_prefetch(pairs.actual.upcoming + i * pairs.actual.stored_size);
        __builtin_prefetch(pairs.expected.upcoming + i * pairs.expected.stored_size);
        f64v a = load_pair_side(actual, i, type), e = load_pair_side(expected, i, type);
        mark(&sums, marks, i,
             assume_finite ? add_finite(&sums, a, e, tolerance)
                           : add_any(&sums, a, e, SPLAT(i64v, -1), tolerance));
    }
    if (i < n) {
        char a[VECTOR_BYTES] = {0}, e[VECTOR_BYTES] = {0};
        memcpy(a, actual + i * size_of(type), (n - i) * size_of(type));
        memcpy(e, expected + i * size_of(type), (n - i) * size_of(type));
        mark(&sums, marks, i,
             add_any(&sums, load_pair_side(a, 0, type), load_pair_side(e, 0, type),
                     first_lanes(n - i), tolerance));
    }
    *totals = (ts_pair_sums){
        .mismatches = count_of_lanes(sums.mismatches),
        .nonfinite_pairs = count_of_lanes(sums.nonfinite_pairs),
        .nan_pairs = count_of_lanes(sums.nan_pairs),
        .both_nan_pairs = count_of_lanes(sums.both_nan_pairs),
        .nonfinite_mismatches = count_of_lanes(sums.nonfinite_mismatches),
        .max_error = max_of_lanes(sums.max_error),
        .max_rel_error = max_of_lanes(sums.max_rel_error),
        .max_excess = max_of_lanes(sums.max_excess),
        .error_squares = sum_of_lanes(sums.error_squares),
        .actual_squares = sum_of_lanes(sums.actual_squares),
        .expected_squares = sum_of_lanes(sums.expected_squares),
        .products = sum_of_lanes(sums.products),
    };
}

void FOR_TARGET(ts_scan_pairs)(const ts_pairs *pairs, const ts_tolerance *tolerance,
                               ts_marks *marks, ts_pair_sums *sums) {
    if (!pairs->expect_nonfinite) {
        if (pairs->type == FLOAT64)
            scan(*pairs, FLOAT64, tolerance, true, marks, sums);
        else
            scan(*pairs, FLOAT32, tolerance, true, marks, sums);
        /* A NaN or an infinity on either side would have reached this sum. */
        if (isfinite(sums->error_squares)) return;
    }
    if (pairs->type == FLOAT64)
        scan(*pairs, FLOAT64, tolerance, false, marks, sums);
    else
        scan(*pairs, FLOAT32, tolerance, false, marks, sums);
}

int FOR_TARGET(ts_find)(const double *values, int n, double wanted) {
    int i = 0;
    while (i < n && !any_lane((i64v)(LOAD(f64v, values, i) == wanted))) i += LANES64;
    while (i < n && values[i] != wanted) i++;
    return min64(i, n);
}
