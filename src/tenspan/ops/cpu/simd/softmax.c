/* The sums behind the KL divergence and the scale fit of a run of logits, in float64. */
#include "vectors.h"

typedef struct {
    f64v actual_weights, expected_weights, gaps;
    f64v actual, expected, products, squares; /* of live tokens, measured from the pivots */
    i64v live, masked_actual_only, masked_expected_only, invalid;
} lane_sums;

/* What is subtracted from the logits of one side. */
typedef struct {
    double max;   /* before exp, so that it cannot overflow */
    double pivot; /* before squaring: a live logit, so that the variance does not cancel */
} origin;

/* exp(x) for x ≤ 0, within 5e-11 of its value; 0 for NaN and wherever it would underflow. */
INLINE f64v exp_nonpositive(f64v x) {
    /* The minimax fit to 2^r for |r| ≤ ½ among those exact at 0, highest power first. */
    static const double FIT[] = {1.5196156849538872e-5, 1.546675633343885e-4, 1.333393505442839e-3,
                                 9.618038132007165e-3,  5.55041036599255e-2,  0.24022651066561507,
                                 0.6931471807045322,    1};
    const f64v log2_e = SPLAT(f64v, 1.4426950408889634), rounder = SPLAT(f64v, 0x1.8p52);
    f64v whole = multiply_add(x, log2_e, rounder); /* its low bits hold the nearest integer */
    f64v r = multiply_add(x, log2_e, rounder - whole);
    f64v power = SPLAT(f64v, FIT[0]);
    for (int k = 1; k < 8; k++) power = multiply_add(power, r, SPLAT(f64v, FIT[k]));
    return keep_f64((i64v)(x > -700), (f64v)((u64v)power + ((u64v)whole << 52)));
}

INLINE void add_moments(lane_sums *sums, f64v a, f64v e) {
    sums->actual += a;
    sums->expected += e;
    sums->products = multiply_add(a, e, sums->products);
    sums->squares = multiply_add(e, e, sums->squares);
}

INLINE void add_weights(lane_sums *sums, f64v a, f64v e, i64v live) {
    f64v weight = exp_nonpositive(e);
    sums->actual_weights += exp_nonpositive(a);
    sums->expected_weights += weight;
    sums->gaps = multiply_add(weight, keep_f64(live, e - a), sums->gaps);
}

INLINE void add_any(lane_sums *sums, f64v a, f64v e, i64v present, origin a0, origin e0) {
    const f64v masked = SPLAT(f64v, -(double)INFINITY);
    a = SELECT(present, a, masked);
    e = SELECT(present, e, masked);
    i64v a_masked = (i64v)(a == masked), e_masked = (i64v)(e == masked);
    i64v valid = (i64v)(a < INFINITY) & (i64v)(e < INFINITY);
    i64v live = valid & ~(a_masked | e_masked);
    sums->live += live;
    sums->invalid += ~valid;
    sums->masked_actual_only += a_masked & ~e_masked;
    sums->masked_expected_only += e_masked & ~a_masked;
    add_moments(sums, keep_f64(live, a - a0.pivot), keep_f64(live, e - e0.pivot));
    /* Where e − max overflows, the weight is 0 and the gap must not make a NaN of it. */
    add_weights(sums, a - a0.max, e - e0.max, live & (i64v)(e - e0.max > masked));
}

INLINE double find_max(const double *values, int n) {
    const f64v lowest = SPLAT(f64v, -(double)INFINITY);
    f64v even = lowest, odd = lowest;
    int i = 0;
    for (; i + 2 * LANES64 <= n; i += 2 * LANES64) {
        even = max_f64(LOAD(f64v, values, i), even);
        odd = max_f64(LOAD(f64v, values, i + LANES64), odd);
    }
    for (; i < n; i += LANES64)
        even = max_f64(SELECT(first_lanes(n - i), LOAD(f64v, values, i), lowest), even);
    return max_of_lanes(max_f64(even, odd));
}

INLINE void scan(const double *actual, const double *expected, int n, bool all_finite,
                 ts_logit_sums *totals) {
    origin a0 = {find_max(actual, n), 0}, e0 = {find_max(expected, n), 0};
    lane_sums sums = {0};
    int64_t i = 0;
    if (all_finite) {
        a0.pivot = a0.max;
        e0.pivot = e0.max;
        for (; i + LANES64 <= n; i += LANES64) {
            f64v a = LOAD(f64v, actual, i) - a0.max, e = LOAD(f64v, expected, i) - e0.max;
            add_moments(&sums, a, e);
            add_weights(&sums, a, e, SPLAT(i64v, -1));
        }
    } else {
        int first = 0;
        while (first < n && !(isfinite(actual[first]) && isfinite(expected[first]))) first++;
        if (first < n) {
            a0.pivot = actual[first];
            e0.pivot = expected[first];
        }
    }
    int64_t live = i;
    for (; !all_finite && i + LANES64 <= n; i += LANES64)
        add_any(&sums, LOAD(f64v, actual, i), LOAD(f64v, expected, i), SPLAT(i64v, -1), a0, e0);
    if (i < n)
        add_any(&sums, LOAD(f64v, actual, i), LOAD(f64v, expected, i), first_lanes(n - i), a0, e0);
    live += count_of_lanes(sums.live);

    double a_sum = sum_of_lanes(sums.actual), e_sum = sum_of_lanes(sums.expected);
    double a_mean = a_sum / max64(live, 1), e_mean = e_sum / max64(live, 1);
    *totals = (ts_logit_sums){
        .actual = {a0.max, sum_of_lanes(sums.actual_weights), a0.pivot + a_mean, 0},
        .expected = {e0.max, sum_of_lanes(sums.expected_weights), e0.pivot + e_mean, 0},
        .gaps = sum_of_lanes(sums.gaps),
        .covariance = sum_of_lanes(sums.products) - a_sum * e_mean,
        .variance = sum_of_lanes(sums.squares) - e_sum * e_mean,
        .live = live,
        .masked_actual_only = count_of_lanes(sums.masked_actual_only),
        .masked_expected_only = count_of_lanes(sums.masked_expected_only),
        .invalid = count_of_lanes(sums.invalid),
    };
}

void FOR_TARGET(ts_scan_logits)(const double *actual, const double *expected, int n,
                                bool all_finite, ts_logit_sums *sums) {
    if (all_finite) {
        scan(actual, expected, n, true, sums);
        if (!isnan(sums->gaps)) return; /* else a difference of logits overflowed */
    }
    scan(actual, expected, n, false, sums);
}
