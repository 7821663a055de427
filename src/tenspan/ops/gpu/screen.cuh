// Judging pairs in float32, which takes the GPU less than half the time of float64.
//
// Nothing is decided here that float64 could decide otherwise. A group in which a verdict is too
// close to call, or in which an extreme may be new, is in doubt, and the Tally reviews it.
#include "metrics.cuh"
#include "pairs.cuh"

struct Screening {
    u32 mismatches;
    float largest_error;
    bool is_in_doubt;
};

INLINE float difference(float x, float y) { return __fsub_ru(x, y); }

// Below the limit by more than the rounding of an error, so whatever passes the one passes this.
INLINE float safely_below(double limit) { return __double2float_rd(limit * (1 - 0x1p-22)); }

struct Screen {
    float atol, rtol;
    float doubt;  // half the most by which a slack can be off, as a share of the error
    // The extremes. Equal errors are common in narrow dtypes, so the first is not padded: it is
    // rounded down, and errors are rounded up for it.
    float error = -1, relative_error = 0, passing_atol = 0;

    INLINE Screen(const Tolerance &tolerance)
        : atol(fabs(tolerance.atol)),
          rtol(safely_below(fabs(tolerance.rtol))),
          doubt(tolerance.atol == 0 && tolerance.rtol == 0 ? 0 : 0x1p-20f) {}

    INLINE void follow(const Extremes &extremes) {
        error = __double2float_rd(extremes.error);
        relative_error = safely_below(extremes.relative_error);
        passing_atol = safely_below(extremes.passing_atol);
    }

    // 0 or 1, for a finite pair. It can be wrong only in a group that is in doubt.
    INLINE u32 fails(float actual, float expected) const {
        return __float_as_uint(atol - excess(actual, expected, rtol)) >> 31;
    }

    // For finite pairs.
    INLINE Screening operator()(const Pairs &pairs, bool wins_ties) const {
        u32 mismatches = 0;
        float least_slack = INFINITE;
        // Positive floats order as their bits do, and the GPU compares three integers at once.
        int max_error = 0, max_excess = 0, max_relative = 0;
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            const float a = real_part(pairs.actual[slot]), e = real_part(pairs.expected[slot]);
            mismatches += fails(a, e);
            max_error = max(max(max_error, __float_as_int(difference(a, e))),
                             __float_as_int(difference(e, a)));
            least_slack = fminf(least_slack, fabsf(atol - excess(a, e, rtol)));
            max_excess = max(max_excess, __float_as_int(excess(a, e, rtol)));
            max_relative = max(max_relative, __float_as_int(excess(a, e, relative_error)));
        }
        const float largest = __int_as_float(max_error);
        const bool is_in_doubt = (least_slack < 2 * __fmul_ru(largest, doubt)) |
                                 (wins_ties ? largest >= error : largest > error) |
                                 (max_excess > __float_as_int(passing_atol)) | (max_relative > 0);
        return {mismatches, largest, is_in_doubt};
    }

   private:
    static INLINE float excess(float actual, float expected, float share) {
        return __fmaf_ru(-share, fabsf(expected), fabsf(difference(actual, expected)));
    }
};
