// The sums from which a row's scale is fitted, which overlap with those of the Tally.
#include "rows.cuh"
#include "tally.cuh"

// One lane's Moments. The products of float32 values are exact in float64, so the Tally's sums of
// them serve for the row too. Wider values are measured from the row's first, lest a large common
// offset cancel all their digits.
struct RunningMoments {
    static constexpr bool SHARES_TALLY = ARITHMETIC == IN_FLOAT;

    Moments sums = {};
    double actual_pivot = 0, expected_pivot = 0;

    INLINE RunningMoments(const Comparison &comparison, const Positions &row, Products &tally) {
        if constexpr (SHARES_TALLY) {
            exchange(tally);
        } else {
            const Actual &actual = comparison.actual;
            const Expected &expected = comparison.expected;
            const double a = to_double(actual.type(), actual.load(row[ACTUAL]).low);
            const double e = to_double(expected.type(), expected.load(row[EXPECTED]).low);
            if (isfinite(a) && isfinite(e)) actual_pivot = a, expected_pivot = e;
        }
    }

    // A token that is not live must be given as zeros.
    INLINE void add(double actual, double expected, bool live) {
        if constexpr (!SHARES_TALLY) {
            if (!live) return;
            actual -= actual_pivot;
            expected -= expected_pivot;
            sums.cross = fma(actual, expected, sums.cross);
            sums.expected_squared = fma(expected, expected, sums.expected_squared);
        }
        sums.actual += actual;
        sums.expected += expected;
    }

    INLINE Moments finish(Products &tally) {
        if constexpr (SHARES_TALLY) {
            exchange(tally);
            tally.cross += sums.cross;
            tally.expected.sum += sums.expected_squared;
        }
        return sums;
    }

   private:
    INLINE void exchange(Products &tally) {
        const Moments held = sums;
        sums.cross = tally.cross;
        sums.expected_squared = tally.expected.sum;
        tally.cross = held.cross;
        tally.expected.sum = held.expected_squared;
    }
};

// Products of bfloat16 values have 16 bits, which leaves float32 room to add up those of one step.
// That is exact for logits around a large offset, where the fit would magnify any rounding.
constexpr bool HAS_SHORT_PRODUCTS =
    ACTUAL_TYPE == BFLOAT16 && EXPECTED_TYPE == BFLOAT16 && ARITHMETIC == IN_FLOAT;

// One lane's sums over one step of such values.
struct StepSums {
    // Between these, no square that counts is lost.
    static constexpr float MIN_SQUARES = 0x1p-60f, MAX_SQUARES = 0x1p100f;

    float actual_squared = 0, expected_squared = 0;

    INLINE StepSums(const Pairs (&pairs)[UNROLL]) {
        each_pair(pairs, [&](float a, float e) {
            actual_squared = fmaf(a, a, actual_squared);
            expected_squared = fmaf(e, e, expected_squared);
        });
    }

    // If so, all pairs are finite too.
    INLINE bool are_in_range() const {
        return (fminf(actual_squared, expected_squared) > MIN_SQUARES) &
               (actual_squared + expected_squared < MAX_SQUARES);
    }

    INLINE void add_to(Products &products, Moments &moments, const Pairs (&pairs)[UNROLL],
                       bool has_errors) const {
        float actual = 0, expected = 0, cross = 0, error_squared = 0;
        each_pair(pairs, [&](float a, float e) {
            actual += a;
            expected += e;
            cross = fmaf(a, e, cross);
            error_squared = fmaf(difference(a, e), difference(a, e), error_squared);
        });
        moments.actual += actual;
        moments.expected += expected;
        products.actual.sum += actual_squared;
        products.expected.sum += expected_squared;
        products.cross += cross;
        if ((error_squared > MIN_SQUARES) | !has_errors) {
            products.error.sum += error_squared;
        } else {
            each_pair(pairs, [&](float a, float e) {
                const double error = difference(a, e);
                products.error.sum = fma(error, error, products.error.sum);
            });
        }
    }

   private:
    template <class Visit>
    static INLINE void each_pair(const Pairs (&pairs)[UNROLL], Visit visit) {
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                visit(real_part(pairs[turn].actual[slot]), real_part(pairs[turn].expected[slot]));
            }
        }
    }
};
