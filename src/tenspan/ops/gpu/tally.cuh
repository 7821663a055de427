// Gathering one lane's figures.
//
// All arithmetic is float64's. It is cheap enough because a typical pair is only tested against the
// extremes so far, which the lanes of a warp share, so that a new extreme soon becomes rare.
#include "figures.cuh"
#include "pairs.cuh"

// Only the squares of float64 values can leave float64's range.
constexpr bool SCALED = ARITHMETIC == IN_DOUBLE || ARITHMETIC == IN_COMPLEX;
constexpr int FIRST_EXPONENT = SCALED ? ScaledSquares::LOWEST_EXPONENT : 0;

// A bit for each slot of a group.
struct Verdicts {
    u32 mismatched, finite;
};

// Out of line, since it is long, seldom needed, and would be repeated for every slot.
__device__ __noinline__ double larger_ratio(double ratio, double error, double reference) {
    return fmax(ratio, error / reference);
}

// IN_ORDER: each lane's indices ascend, as they need not in a walk in the order of memory.
template <bool IN_ORDER>
struct Tally {
    Figures figures = {{}, Extremes::none(), Products::none(FIRST_EXPONENT)};
    LowestIndices first_mismatches;
    bool has_news = false;  // an extreme that the other lanes have not seen

    // `index` is the first slot's. Pairs that are absent or not finite are left as zeros.
    INLINE Verdicts add(const Comparison &comparison, Pairs &pairs, bool irregular, i64 index) {
        u32 mismatched = 0, finite = WHOLE_GROUP;
        if (irregular) finite = set_aside_nonfinite(pairs, comparison.tolerance, mismatched);

        Extremes &extremes = figures.extremes;
        double error_to_beat = extremes.error;
        if (!IN_ORDER && index < extremes.error_index) {
            error_to_beat = __dsub_rd(error_to_beat, 0x1p-1074);  // an equal error is news too
        }

        Distance distance[GROUP];
        u32 failed = 0;
        bool is_news = false;
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            const Distance d =
                measure(pairs.actual[slot], pairs.expected[slot], comparison.tolerance);
            if (!d.passes) failed |= 1u << slot;
            is_news |= (d.error > error_to_beat) | (d.excess > extremes.passing_atol) |
                       (d.error > extremes.relative_error * d.reference);
            add_products(pairs.actual[slot], pairs.expected[slot], d);
            distance[slot] = d;
        }
        if (is_news && finite) {
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                if (!(finite >> slot & 1)) continue;
                raise_extremes(distance[slot], index + slot * comparison.layout.step[INDEX]);
            }
            has_news = true;
        }
        mismatched |= failed & finite;
        figures.counts.mismatches += __popc(mismatched);
        return {mismatched, finite};
    }

    // For the whole warp, after each lane has added its groups.
    INLINE void share(const Comparison &comparison, const u32 (&mismatched)[UNROLL],
                      const i64 (&index)[UNROLL]) {
        u32 unlisted = 0;
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            const i64 limit = first_mismatches.limit;
            if (IN_ORDER ? limit == NO_INDEX : index[turn] < limit) {
                unlisted |= mismatched[turn] << turn * GROUP;
            }
        }
        if (!any_lane(has_news || unlisted)) return;
        if (any_lane(has_news)) figures.extremes = merged_across_lanes(figures.extremes);
        has_news = false;
        for (; any_lane(unlisted); unlisted &= unlisted - 1) {
            const int bit = __ffs(unlisted) - 1;
            i64 offered = NO_INDEX;
            UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
                if (!unlisted || bit / GROUP != turn) continue;
                offered = index[turn] + bit % GROUP * comparison.layout.step[INDEX];
            }
            first_mismatches.offer(offered);
        }
    }

    // For the whole warp.
    INLINE void report(const Comparison &comparison) const {
        global<Report>(comparison.reports)[warp_in_grid()].write(figures, first_mismatches);
    }

   private:
    // Judges the pairs that are not finite, and zeroes them and the absent ones, so that they add
    // nothing to the sums. Returns a bit for each of the others.
    INLINE u32 set_aside_nonfinite(Pairs &pairs, const Tolerance &tolerance, u32 &mismatched) {
        u32 finite = 0, some_nan = 0, both_nan = 0, equal = 0;
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            Value &actual = pairs.actual[slot], &expected = pairs.expected[slot];
            const u32 bit = 1u << slot;
            if (is_nan(actual) | is_nan(expected)) some_nan |= bit;
            if (is_nan(actual) & is_nan(expected)) both_nan |= bit;
            if (are_equal(actual, expected)) equal |= bit;
            const bool present = pairs.present & bit;
            if (present & is_finite(actual) & is_finite(expected)) finite |= bit;
            else actual = expected = Value{};
        }
        mismatched = pairs.present & ~(finite | equal | (tolerance.equal_nan ? both_nan : 0));
        figures.counts.nan_pairs += __popc(some_nan);
        figures.counts.both_nan_pairs += __popc(both_nan);
        figures.counts.nonfinite_mismatches += __popc(mismatched);
        return finite;
    }

    INLINE void raise_extremes(const Distance &d, i64 index) {
        Extremes &extremes = figures.extremes;
        extremes.offer_error(d.error, index);
        if (d.excess > extremes.passing_atol) extremes.passing_atol = d.excess;
        if (d.error > extremes.relative_error * d.reference && d.reference != 0) {
            extremes.relative_error = larger_ratio(extremes.relative_error, d.error, d.reference);
        }
    }

    INLINE void add_products(Value actual, Value expected, const Distance &d) {
        Products &sums = figures.products;
        Complex a = {real_part(actual), imaginary_part(actual)};
        Complex e = {real_part(expected), imaginary_part(expected)};
        double error = d.error;
        if constexpr (SCALED) {
            const int of_error = exponent_of(error);
            const int of_actual = max(exponent_of(a.real), exponent_of(a.imaginary));
            const int of_expected = max(exponent_of(e.real), exponent_of(e.imaginary));
            // Values may outgrow the scale by this much, so that it seldom has to change.
            constexpr int HEADROOM = 100;
            if ((of_error > sums.error.exponent + HEADROOM) |
                (of_actual > sums.actual.exponent + HEADROOM) |
                (of_expected > sums.expected.exponent + HEADROOM)) {
                constexpr int HIGHEST = ScaledSquares::HIGHEST_EXPONENT;
                sums.raise_exponents(min(of_error, HIGHEST), min(of_actual, HIGHEST),
                                     min(of_expected, HIGHEST));
            }
            error *= power_of_two(-sums.error.exponent);
            a = scaled(a, power_of_two(-sums.actual.exponent));
            e = scaled(e, power_of_two(-sums.expected.exponent));
        }
        sums.error.sum = fma(error, error, sums.error.sum);
        add_part(a.real, e.real);
        if constexpr (ARITHMETIC == IN_COMPLEX) add_part(a.imaginary, e.imaginary);
    }

    INLINE void add_part(double actual, double expected) {
        Products &sums = figures.products;
        sums.actual.sum = fma(actual, actual, sums.actual.sum);
        sums.expected.sum = fma(expected, expected, sums.expected.sum);
        sums.cross = fma(actual, expected, sums.cross);
    }

    static INLINE int exponent_of(double x) { return (__double2hiint(x) >> 20 & 0x7FF) - 1023; }
    static INLINE Complex scaled(Complex z, double by) { return {z.real * by, z.imaginary * by}; }
};
