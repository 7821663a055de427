/* The elementwise comparison of real numbers, all in float64, so that the verdict is float64's. */
#include "vectors.h"

typedef struct {
    f64v max_error, max_excess;
    f64v error_squares, actual_squares, expected_squares, products;
} lane_sums;

INLINE f64v load_wide(const void *values, int64_t i, ts_dtype type) {
    return type == FLOAT64 ? LOAD(f64v, values, i) : widen_f32(LOAD(f32h, values, i));
}

INLINE f64v load_side(ts_side side, int64_t i, ts_dtype type) {
    __builtin_prefetch(side.upcoming + i * side.stored_size);
    return load_wide(side.values, i, type);
}

INLINE i64v is_outside(f64v error, f64v e, ts_tolerance tolerance) {
    return ~(i64v)(error <= tolerance.atol + tolerance.rtol * abs_f64(e));
}

INLINE f64v relative_error(f64v error, f64v e) {
    return keep_f64((i64v)(e != 0), error / abs_f64(e));
}

/* Adds finite pairs to all the sums but `max_error`, and returns their errors. */
INLINE f64v add_pairs(lane_sums *sums, f64v a, f64v e, ts_tolerance tolerance) {
    f64v error = abs_f64(a - e);
    sums->max_excess = max_f64(error - tolerance.rtol * abs_f64(e), sums->max_excess);
    sums->error_squares = multiply_add(error, error, sums->error_squares);
    sums->actual_squares = multiply_add(a, a, sums->actual_squares);
    sums->expected_squares = multiply_add(e, e, sums->expected_squares);
    sums->products = multiply_add(a, e, sums->products);
    return error;
}

INLINE void note_errors(lane_sums *sums, ts_pair_results *results, int64_t i, f64v error) {
    sums->max_error = max_f64(error, sums->max_error);
    STORE(results->errors, i, error);
}

INLINE void total(const lane_sums *sums, ts_pair_sums *totals) {
    totals->max_error = max_of_lanes(sums->max_error);
    totals->max_excess = max_of_lanes(sums->max_excess);
    totals->error_squares = sum_of_lanes(sums->error_squares);
    totals->actual_squares = sum_of_lanes(sums->actual_squares);
    totals->expected_squares = sum_of_lanes(sums->expected_squares);
    totals->products = sum_of_lanes(sums->products);
}

/* For whole vectors of finite pairs; false if it meets another. The verdicts and the divisions
   would double the work, and most chunks can be shown to need neither. */
INLINE bool scan_finite(ts_pairs pairs, ts_dtype type, ts_tolerance tolerance,
                        ts_pair_results *results, ts_pair_sums *totals) {
    /* A step above the record, so that a pair which merely repeats it does not count. */
    const f64v record = SPLAT(f64v, pairs.known_rel_error * (1 + 0x1p-52));
    lane_sums sums = {0};
    i64v headroom = {0}; /* negative once a pair has beaten the record */
    for (int64_t i = 0; i < pairs.count; i += LANES64) {
        f64v a = load_side(pairs.actual, i, type), e = load_side(pairs.expected, i, type);
        f64v error = add_pairs(&sums, a, e, tolerance);
        note_errors(&sums, results, i, error);
        headroom |= (i64v)multiply_add(record, abs_f64(e), -error);
    }
    *totals = (ts_pair_sums){0};
    total(&sums, totals);
    if (!isfinite(totals->error_squares)) return false; /* any NaN or infinity reaches this sum */

    /* Rounding keeps order, so an excess that is below atol after rounding was below it before. */
    bool all_pass = totals->max_excess < tolerance.atol || totals->max_excess == 0;
    if (!all_pass) {
        i64v mismatches = {0};
        for (int64_t i = 0; i < pairs.count; i += LANES64) {
            f64v e = load_wide(pairs.expected.values, i, type);
            i64v fails = is_outside(LOAD(f64v, results->errors, i), e, tolerance);
            STORE(results->fails, i, fails);
            mismatches += fails;
        }
        totals->mismatches = count_of_lanes(mismatches);
    }
    if (any_negative(headroom)) {
        f64v max = {0};
        for (int64_t i = 0; i < pairs.count; i += LANES64) {
            f64v e = load_wide(pairs.expected.values, i, type);
            max = max_f64(relative_error(LOAD(f64v, results->errors, i), e), max);
        }
        totals->max_rel_error = max_of_lanes(max);
    }
    return true;
}

/* The last, partial vector of a side, filled up with zeros. */
INLINE f64v load_rest(ts_side side, int64_t i, int count, ts_dtype type) {
    char padded[VECTOR_BYTES] = {0};
    memcpy(padded, side.values + i * size_of(type), count * size_of(type));
    return load_wide(padded, 0, type);
}

typedef struct {
    lane_sums finite;
    f64v max_rel_error;
    i64v mismatches, nonfinite_pairs, nan_pairs, both_nan_pairs, nonfinite_mismatches;
} all_lane_sums;

/* Lanes outside `present` hold zeros. Pairs that are not finite join the sums as zeros too. */
INLINE void add_any(all_lane_sums *sums, f64v a, f64v e, i64v present, ts_tolerance tolerance,
                    ts_pair_results *results, int64_t i) {
    i64v finite = (i64v)(abs_f64(a) < INFINITY) & (i64v)(abs_f64(e) < INFINITY);
    i64v a_nan = (i64v)(a != a), e_nan = (i64v)(e != e);
    i64v fails = ~(finite | (i64v)(a == e) | (a_nan & e_nan & -(int64_t)tolerance.equal_nan));
    sums->nonfinite_pairs += ~finite;
    sums->nan_pairs += a_nan | e_nan;
    sums->both_nan_pairs += a_nan & e_nan;
    sums->nonfinite_mismatches += fails;

    e = keep_f64(finite, e);
    f64v error = add_pairs(&sums->finite, keep_f64(finite, a), e, tolerance);
    sums->max_rel_error = max_f64(relative_error(error, e), sums->max_rel_error);
    finite &= present;
    note_errors(&sums->finite, results, i, SELECT(finite, error, SPLAT(f64v, -1.0)));
    fails |= finite & is_outside(error, e, tolerance);
    STORE(results->fails, i, fails);
    sums->mismatches += fails;
}

INLINE void scan_any(ts_pairs pairs, ts_dtype type, ts_tolerance tolerance,
                     ts_pair_results *results, ts_pair_sums *totals) {
    all_lane_sums sums = {.finite.max_error = SPLAT(f64v, -1.0)};
    int64_t i = 0;
    for (; i + LANES64 <= pairs.count; i += LANES64)
        add_any(&sums, load_side(pairs.actual, i, type), load_side(pairs.expected, i, type),
                SPLAT(i64v, -1), tolerance, results, i);
    if (i < pairs.count) {
        int rest = pairs.count - i;
        add_any(&sums, load_rest(pairs.actual, i, rest, type),
                load_rest(pairs.expected, i, rest, type), first_lanes(rest), tolerance, results, i);
    }
    total(&sums.finite, totals);
    totals->max_rel_error = max_of_lanes(sums.max_rel_error);
    totals->mismatches = count_of_lanes(sums.mismatches);
    totals->nonfinite_pairs = count_of_lanes(sums.nonfinite_pairs);
    totals->nan_pairs = count_of_lanes(sums.nan_pairs);
    totals->both_nan_pairs = count_of_lanes(sums.both_nan_pairs);
    totals->nonfinite_mismatches = count_of_lanes(sums.nonfinite_mismatches);
}

INLINE void scan(ts_pairs pairs, ts_dtype type, ts_tolerance tolerance, ts_pair_results *results,
                 ts_pair_sums *totals) {
    bool worth_trying = !pairs.expect_nonfinite && pairs.count % LANES64 == 0;
    if (!worth_trying || !scan_finite(pairs, type, tolerance, results, totals))
        scan_any(pairs, type, tolerance, results, totals);
}

void FOR_TARGET(ts_scan_pairs)(const ts_pairs *pairs, const ts_tolerance *tolerance,
                               ts_pair_results *results, ts_pair_sums *sums) {
    if (pairs->type == FLOAT64)
        scan(*pairs, FLOAT64, *tolerance, results, sums);
    else
        scan(*pairs, FLOAT32, *tolerance, results, sums);
}

int FOR_TARGET(ts_find)(const double *values, int n, double wanted) {
    int i = 0;
    while (i < n && !any_negative((i64v)(LOAD(f64v, values, i) == wanted))) i += LANES64;
    while (i < n && values[i] != wanted) i++;
    return min64(i, n);
}
