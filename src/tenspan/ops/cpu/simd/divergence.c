/* The sums of softmax.c for a run of ordinary logits, in float32, which has twice the lanes.

   Summing exp(a) and exp(e) apart would leave errors of 1e-7 in a divergence of any size. Instead,
   with weights p = exp(e) and drifts d = a − e, whose mean under those weights is c,
       Σ exp(a) = exp(c)·(Σ p + Σ p·bend(d − c)),   where bend(x) = exp(x) − 1 − x.
   The run's divergence is log(1 + Σ p·bend / Σ p). No term of it is negative, so nothing cancels
   and rounding errors shrink with the divergence. Logits are measured from their side's maximum.
   A token that both sides mask is absent, like the lanes beyond the run. */
#include "vectors.h"

/* Lower logits weigh as much as this one. Even after the widest drift that is only exp(−30). */
static const float LOWEST_LOGIT = -70, WIDEST_DRIFT = 40;
static const float SERIES_LIMIT = 0.35f; /* just over ½ ln 2 */

/* ---- Lanes ---- */

INLINE double sum_of_floats(f32v x) { return sum_of_lanes(sum_of_halves(x)); }
INLINE float max_of_floats(f32v x) {
    return max_of_lanes(max_f64(widen_half(x, 0), widen_half(x, 1)));
}

/* ---- Exponentials ---- */

/* bend(x) / x² for |x| ≤ SERIES_LIMIT, within 2e-7 of its value. */
INLINE f32v series(f32v x) {
    static const float FIT[] = {0.5f, 0.16666573f, 0.041666955f, 0.008363718f, 0.0013893929f};
    f32v low = multiply_add_f32(x, SPLAT(f32v, FIT[1]), SPLAT(f32v, FIT[0]));
    f32v high = multiply_add_f32(x, SPLAT(f32v, FIT[3]), SPLAT(f32v, FIT[2]));
    return multiply_add_f32(x * x, multiply_add_f32(x * x, SPLAT(f32v, FIT[4]), high), low);
}

/* exp(x) = power·exp(rest), for |x| < 87. */
typedef struct {
    f32v power, rest;
} reduced;

INLINE reduced reduce(f32v x) {
    const f32v rounder = SPLAT(f32v, 0x1.8p23f + 127); /* leaves an exponent in the low bits */
    f32v whole = multiply_add_f32(x, SPLAT(f32v, (float)M_LOG2E), rounder);
    return (reduced){(f32v)((u32v)whole << 23),
                     multiply_add_f32(rounder - whole, SPLAT(f32v, (float)M_LN2), x)};
}

INLINE f32v exp_reduced(reduced y) {
    return y.power * multiply_add_f32(y.rest * y.rest, series(y.rest), y.rest + 1);
}

INLINE f32v bend(f32v x, bool is_small) {
    if (is_small) return x * x * series(x);
    reduced y = reduce(x);
    f32v straight = multiply_add_f32(y.power, y.rest, -x) + (y.power - 1); /* 0 if x is small */
    return multiply_add_f32(y.power * (y.rest * y.rest), series(y.rest), straight);
}

/* ---- Passes ---- */

/* What one pass leaves for the next, in whole vectors. A weight's exponential is split between two
   passes, since a CPU overlaps short chains of operations better than long ones. */
typedef struct {
    _Alignas(64) float logits[CHUNK], drifts[CHUNK], powers[CHUNK], rests[CHUNK], weights[CHUNK];
    int32_t present[CHUNK]; /* only if there are masks */
} tokens;

typedef struct {
    f32v logits, drifts, lowest_drift, highest_drift;
    i32v present;
} plain_sums;

/* A run's last vector ends with the run, so it may overlap the one before: these lanes do not. */
INLINE i32v fresh_lanes(int n) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return LOAD(i32v, NUMBERS, 0) >= (-n & (LANES32 - 1));
}

INLINE float find_max(const char *values, int n) {
    f32v even = LOAD(f32v, values, n - LANES32); /* these two cover what the loop leaves */
    f32v odd = LOAD(f32v, values, max64(n - 2 * LANES32, 0));
    for (int64_t i = 0; i + 2 * LANES32 <= n; i += 2 * LANES32) {
        even = max_f32(LOAD(f32v, values, i), even);
        odd = max_f32(LOAD(f32v, values, i + LANES32), odd);
    }
    return max_of_floats(max_f32(even, odd));
}

INLINE void measure(plain_sums *sums, tokens *run, int64_t i, f32v a, float a_max, f32v e,
                    float e_max, i32v present, bool masks) {
    if (masks) {
        present &= (a != -INFINITY) | (e != -INFINITY);
        STORE(run->present, i, present);
        sums->present += present;
    }
    a = keep_f32(present, a - a_max);
    e = keep_f32(present, e - e_max);
    f32v drift = a - e;
    STORE(run->logits, i, e);
    STORE(run->drifts, i, drift);
    reduced weight = reduce(max_f32(e, SPLAT(f32v, LOWEST_LOGIT)));
    STORE(run->powers, i, weight.power);
    STORE(run->rests, i, weight.rest);
    sums->logits += e;
    sums->drifts += drift;
    sums->lowest_drift = min_f32(drift, sums->lowest_drift);
    sums->highest_drift = max_f32(drift, sums->highest_drift);
}

typedef struct {
    f32v weights, drifts;
} weighted_sums;

INLINE void weigh(weighted_sums *sums, tokens *run, int64_t i, i32v present) {
    reduced parts = {LOAD(f32v, run->powers, i), LOAD(f32v, run->rests, i)};
    f32v weight = keep_f32(present, exp_reduced(parts));
    STORE(run->weights, i, weight);
    sums->weights += weight;
    sums->drifts = multiply_add_f32(weight, LOAD(f32v, run->drifts, i), sums->drifts);
}

INLINE double sum_bends(const tokens *run, int n, float centre, bool are_small) {
    f32v sum = {0};
    for (int64_t i = 0; i < n; i += LANES32)
        sum = multiply_add_f32(LOAD(f32v, run->weights, i),
                               bend(LOAD(f32v, run->drifts, i) - centre, are_small), sum);
    return sum_of_floats(sum);
}

typedef struct {
    f32v logits, squares, products; /* of logits less their mean; the products are with drifts */
} moment_sums;

INLINE void add_moments(moment_sums *sums, const tokens *run, int64_t i, i32v present, float mean) {
    f32v logit = keep_f32(present, LOAD(f32v, run->logits, i) - mean);
    sums->logits += logit;
    sums->squares = multiply_add_f32(logit, logit, sums->squares);
    sums->products = multiply_add_f32(logit, LOAD(f32v, run->drifts, i), sums->products);
}

/* ---- Runs ---- */

INLINE bool scan_run(const char *a, const char *e, int n, bool masks, ts_logit_sums *sums) {
    const float a_max = find_max(a, n), e_max = find_max(e, n);
    const int64_t last = (n - 1) / LANES32 * LANES32;
    const i32v all = SPLAT(i32v, -1), fresh = fresh_lanes(n);
    tokens *run = SCRATCH(tokens, 1);

    plain_sums plain = {0};
    for (int64_t i = 0; i < last; i += LANES32)
        measure(&plain, run, i, LOAD(f32v, a, i), a_max, LOAD(f32v, e, i), e_max, all, masks);
    measure(&plain, run, last, LOAD(f32v, a, n - LANES32), a_max, LOAD(f32v, e, n - LANES32),
            e_max, fresh, masks);
    const int live = masks ? count_of_lanes32(plain.present) : n;
    if (live == 0) {
        *sums = (ts_logit_sums){.actual.max = -INFINITY, .expected.max = -INFINITY};
        return true;
    }
    const float lowest = -max_of_floats(-plain.lowest_drift);
    const float highest = max_of_floats(plain.highest_drift);
    const float pivot = sum_of_floats(plain.logits) / live;
    const double mean_drift = sum_of_floats(plain.drifts) / live;
    /* The bound on the mean logit keeps every square in range. */
    if (!(highest - lowest <= WIDEST_DRIFT && pivot > -1e15f && isfinite(mean_drift))) return false;

    weighted_sums weighted = {0};
    moment_sums moments = {0};
    for (int64_t i = 0; i < last; i += LANES32) {
        const i32v present = masks ? LOAD(i32v, run->present, i) : all;
        weigh(&weighted, run, i, present);
        add_moments(&moments, run, i, present, pivot);
    }
    const i32v present = masks ? LOAD(i32v, run->present, last) : fresh;
    weigh(&weighted, run, last, present);
    add_moments(&moments, run, last, present, pivot);

    const double weights = sum_of_floats(weighted.weights);
    const float centre = sum_of_floats(weighted.drifts) / weights;
    const double bends = larger(highest - centre, centre - lowest) <= SERIES_LIMIT
                             ? sum_bends(run, n, centre, true)
                             : sum_bends(run, n, centre, false);

    const double residue = sum_of_floats(moments.logits), e_mean = pivot + residue / live;
    const double variance = sum_of_floats(moments.squares) - residue * residue / live;
    *sums = (ts_logit_sums){
        .actual = {a_max, exp(centre) * (weights + bends), a_max + (e_mean + mean_drift), 0},
        .expected = {e_max, weights, e_max + e_mean, 0},
        .gaps = -centre * weights,
        .covariance = variance + sum_of_floats(moments.products) - residue * mean_drift,
        .variance = variance,
        .live = live,
    };
    return true;
}

static bool scan(const char *a, const char *e, int n, bool all_finite, ts_logit_sums *sums) {
    return all_finite ? scan_run(a, e, n, false, sums) : scan_run(a, e, n, true, sums);
}

static int find(const char *values, int n, float wanted) {
    int64_t i = 0;
    while (i + LANES32 < n && !any_set(LOAD(f32v, values, i) == wanted)) i += LANES32;
    while (i + 1 < n && LOAD(VECTOR(float, 1), values, i)[0] != wanted) i++;
    return i;
}

const ts_float_logits FOR_TARGET(ts_float_logits) = {scan, find};
