// One lane's share of the KL divergence of a row, gathered in a single pass.
//
// With logits measured from the row's peaks,
//     KL = log(sum exp(a) / sum exp(e)) - sum exp(e) (a - e) / sum exp(e).
// Where a and e nearly agree, float32's errors in the first two sums would swamp the result. For
// those tokens exp(a) is taken as exp(e) + exp(e) expm1(a - e), so that the errors cancel.
#include "rows.cuh"
#include "screen.cuh"

// What one lane holds of one side in a step.
typedef Real Logits[UNROLL][GROUP];

// The sums over a few tokens, short enough for `Real` to hold well.
struct Terms {
    // A power of two that keeps gaps as large as the lowest float32, a common mask, in range.
    static constexpr float GAP_SCALE = 1.0f / (2 * GROUP * UNROLL);
    static constexpr float LOG2_E = 1.44269504f, SERIES_LIMIT = 0.1875f;

    Real shared, actual, expected;  // `shared` belongs to both of the others
    Real scaled_gap;

    // expm1(gap) / gap, below the limit.
    static INLINE float series(float gap) {
        const float tail = fmaf(gap, fmaf(gap, 1.0f / 120, 1.0f / 24), 1.0f / 6);
        return fmaf(gap, fmaf(gap, tail, 1.0f / 2), 1.0f);
    }

    // Masked tokens must be given as finite numbers.
    INLINE void add(float a, float e) {
        const float q = rough_exp2(a * LOG2_E), p = rough_exp2(e * LOG2_E);
        const float gap = a - e, weighted = p * gap;
        const bool is_near = fabsf(gap) < SERIES_LIMIT;
        if (is_near) shared += p;
        if (is_near) actual = fmaf(weighted, series(gap), actual);
        if (!is_near) actual += q;
        if (!is_near) expected += p;
        scaled_gap = fmaf(weighted, GAP_SCALE, scaled_gap);
    }

    INLINE void add_near(float gap, float e) {
        const float p = rough_exp2(e * LOG2_E), weighted = p * gap;
        shared += p;
        actual = fmaf(weighted, series(gap), actual);
        scaled_gap = fmaf(weighted, GAP_SCALE, scaled_gap);
    }

    INLINE void add(double a, double e) {
        const double q = exp(a), p = exp(e);
        actual += q;
        expected += p;
        if (p > 0) scaled_gap += p * (a - e) * GAP_SCALE;
    }
};

// A peak so far. All lanes of a warp hold the same one.
struct RunningPeak {
    Real value = NOT_A_NUMBER;  // until a logit that is not NaN has been seen
    i64 column = NO_INDEX;

    INLINE Peak peak() const { return {fmax(value, (Real)-INFINITE), column}; }

    // What logits are measured from. While all are masked, anything finite will do.
    INLINE Real base() const { return value > -INFINITE ? value : 0; }

    INLINE bool is_passed_by(Real logit) const { return !(logit <= value); }

    // For the whole warp. `highest` is the greatest of this lane's logits. Returns the rise.
    INLINE double raise(Real highest, const Logits &logits, i64 start, i64 length) {
        if (!any_lane(is_passed_by(highest))) return 0;
        highest = across_lanes(highest, [](Real x, Real y) { return fmax(x, y); });
        constexpr int NOWHERE = 1 << 30;
        int offset = NOWHERE;  // from `start`, the first lane's first column
        UNROLLED for (int turn = UNROLL - 1; turn >= 0; --turn) {
            UNROLLED for (int slot = GROUP - 1; slot >= 0; --slot) {
                if (logits[turn][slot] == highest) offset = turn * LANES * GROUP + slot;
            }
        }
        offset = across_lanes(offset + lane() * GROUP, [](int x, int y) { return min(x, y); });
        const i64 found = start + offset;
        if (offset >= NOWHERE || found >= length) return 0;  // it saw only NaNs
        const double risen = rise(value, highest);
        value = highest;
        column = found;
        return risen;
    }
};

struct Divergence {
    RunningPeak actual_peak, expected_peak;
    SoftmaxSums sums = {};

    // For the whole warp, before the terms of these logits are added.
    INLINE void raise_peaks(const Logits &actual, const Logits &expected, i64 start, i64 length) {
        const Real highest_actual = highest(actual), highest_expected = highest(expected);
        if (!any_lane(actual_peak.is_passed_by(highest_actual) |
                      expected_peak.is_passed_by(highest_expected))) {
            return;
        }
        const double actual_by = actual_peak.raise(highest_actual, actual, start, length);
        const double expected_by = expected_peak.raise(highest_expected, expected, start, length);
        if (any_lane(sums.actual != 0 || sums.expected != 0)) sums.lower(actual_by, expected_by);
    }

    INLINE void add(Terms &terms, const Real (&actual)[GROUP], const Real (&expected)[GROUP],
                    bool irregular) const {
        constexpr float LOWEST = -3.40282347e38f;
        Real a[GROUP], e[GROUP];
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            a[slot] = actual[slot] - actual_peak.base();
            e[slot] = expected[slot] - expected_peak.base();
        }
        if (ARITHMETIC == IN_FLOAT && irregular) {
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                a[slot] = fmaxf(a[slot], LOWEST);
                e[slot] = fmaxf(e[slot], LOWEST);
            }
        }
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) terms.add(a[slot], e[slot]);
    }

    // For the whole warp, on finite logits that differ by `largest_error` at most. In a run that is
    // close to its golden, no token needs the second exponential.
    INLINE void add_finite(const Logits &actual, const Logits &expected, float largest_error) {
        const float shift = actual_peak.value - expected_peak.value;
        const bool is_far = !(largest_error + fabsf(shift) < Terms::SERIES_LIMIT);
        Terms terms = {};
        if (ARITHMETIC != IN_FLOAT || any_lane(is_far)) {
            UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
                add(terms, actual[turn], expected[turn], false);
            }
        } else {
            UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
                UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                    const float a = actual[turn][slot], e = expected[turn][slot];
                    terms.add_near(difference(a, e) - shift, e - expected_peak.value);
                }
            }
        }
        collect(terms);
    }

    INLINE void collect(const Terms &terms) {
        const double shared = terms.shared;
        sums.actual += shared + terms.actual;
        sums.expected += shared + terms.expected;
        sums.gap = fma((double)terms.scaled_gap, 1.0 / Terms::GAP_SCALE, sums.gap);
    }

   private:
    static INLINE Real highest(const Logits &logits) {
        Real value = -INFINITE;
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                value = fmax(value, logits[turn][slot]);
            }
        }
        return value;
    }
};
