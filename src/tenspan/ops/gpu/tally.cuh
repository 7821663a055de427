// Gathering one lane's metrics.
//
// Verdicts and extremes are those of float64. That is cheap because a typical group is only tested
// against the extremes so far, which the lanes of a warp share, so that a new one is soon rare.
// A group that may have one is read again, so nothing is kept in registers for it.
#include "screen.cuh"

constexpr bool SCREENED = ARITHMETIC == IN_FLOAT;
// Only the squares of float64 values can leave float64's range.
constexpr bool SCALED = ARITHMETIC == IN_DOUBLE || ARITHMETIC == IN_COMPLEX;
constexpr int FIRST_EXPONENT = SCALED ? ScaledSquares::LOWEST_EXPONENT : 0;

// Of one group.
struct Verdicts {
    u32 mismatches;
    u32 finite;  // a bit for each slot
};

// Out of line, since it is long, seldom needed, and would be repeated for every slot.
__device__ __noinline__ double larger_ratio(double ratio, double error, double reference) {
    return fmax(ratio, error / reference);
}

// IN_ORDER: each lane's indices ascend, as they need not in a walk in the order of memory.
template <bool IN_ORDER>
struct Tally {
    Metrics metrics = {{}, Extremes::none(), Products::none(FIRST_EXPONENT)};
    LowestIndices first_mismatches;
    Screen screen;
    u32 to_review = 0;  // a bit for each turn

    INLINE Tally(const Comparison &comparison) : screen(comparison.tolerance) {}

    // Judges the pairs that are not finite, and zeroes them and the absent ones, so that they add
    // nothing to the sums.
    INLINE Verdicts set_aside_nonfinite(const Comparison &comparison, Pairs &pairs) {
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
        const u32 excused = finite | equal | (comparison.tolerance.equal_nan ? both_nan : 0);
        const u32 mismatches = __popc(pairs.present & ~excused);
        metrics.counts.nan_pairs += __popc(some_nan);
        metrics.counts.both_nan_pairs += __popc(both_nan);
        metrics.counts.nonfinite_mismatches += mismatches;
        return {mismatches, finite};
    }

    // Counts the mismatches of a group, from which the others in `found` have been set aside.
    INLINE Screening judge(const Comparison &comparison, const Pairs &pairs, Verdicts found,
                           int turn, const Place &place) {
        const Extremes &extremes = metrics.extremes;
        const i64 index = comparison.index(place);
        const bool wins_ties = !IN_ORDER && index < extremes.error_index;
        Screening result = {};
        if constexpr (SCREENED) {
            result = screen(pairs, wins_ties);
        } else {
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                const Distance d =
                    measure(pairs.actual[slot], pairs.expected[slot], comparison.tolerance);
                result.mismatches += !d.passes;
                result.is_in_doubt |= is_news(d, wins_ties);
            }
        }
        result.mismatches += found.mismatches;
        const i64 limit = first_mismatches.limit;
        const bool may_list = IN_ORDER ? limit == NO_INDEX : index < limit;
        if ((result.is_in_doubt & (found.finite != 0)) | (may_list & (result.mismatches != 0))) {
            to_review |= 1u << turn;
        }
        metrics.counts.mismatches += result.mismatches;
        return result;
    }

    INLINE void add_products(const Comparison &comparison, const Pairs &pairs) {
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            const Value actual = pairs.actual[slot], expected = pairs.expected[slot];
            add_products(actual, expected, measure(actual, expected, comparison.tolerance));
        }
    }

    // For the whole warp, after each lane has judged its groups. Returns the mismatches that this
    // lane's screening missed, less those that it imagined.
    template <class PlaceOf>
    INLINE int settle(const Comparison &comparison, PlaceOf place_of, bool whole) {
        if (!any_lane(to_review)) return 0;
        int correction = 0;
        bool has_news = false;
        ROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            if (!any_lane(to_review >> turn & 1)) continue;
            correction += review(comparison, place_of(turn), whole, has_news);
        }
        if (any_lane(has_news)) {
            metrics.extremes = merged_across_lanes(metrics.extremes);
            screen.follow(metrics.extremes);
        }
        to_review = 0;
        metrics.counts.mismatches += correction;
        return correction;
    }

    // For the whole block.
    INLINE void report(const Comparison &comparison) const {
        report_block(comparison.reports + blockIdx.x * sizeof(Report), [&](Report &own) {
            const Metrics of_warp = {merged_across_lanes(metrics.counts), metrics.extremes,
                                     merged_across_lanes(metrics.products)};
            own.write(of_warp, first_mismatches);
        });
    }

   private:
    INLINE bool is_news(const Distance &d, bool wins_ties) const {
        const Extremes &extremes = metrics.extremes;
        return (wins_ties ? d.error >= extremes.error : d.error > extremes.error) |
               (d.excess > extremes.passing_atol) |
               ((d.error > extremes.relative_error * d.reference) & (d.reference != 0));
    }

    // For the whole warp: raises the extremes by a group of each lane's, and lists its mismatches.
    INLINE int review(const Comparison &comparison, const Place &place, bool whole,
                      bool &has_news) {
        Fetched group[1];
        comparison.fetch([&](int) { return place; }, whole, group);
        const Pairs pairs = comparison.decoded(group[0]);
        const i64 index = comparison.index(place), step = comparison.layout.step[INDEX];
        const bool wins_ties = !IN_ORDER && index < metrics.extremes.error_index;
        u32 unlisted = 0;
        int correction = 0;
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            const Value actual = pairs.actual[slot], expected = pairs.expected[slot];
            const Distance d = measure(actual, expected, comparison.tolerance);
            bool passes = d.passes;
            if (is_finite(actual) & is_finite(expected) & pairs.present >> slot) {
                if (SCREENED) {
                    correction += !passes - screen.fails(real_part(actual), real_part(expected));
                }
                if (is_news(d, wins_ties)) {
                    raise_extremes(d, index + slot * step);
                    has_news = true;
                }
            } else {
                const bool both_nan = is_nan(actual) & is_nan(expected);
                passes = are_equal(actual, expected) | (both_nan && comparison.tolerance.equal_nan);
            }
            if (!passes) unlisted |= 1u << slot;
        }
        unlisted &= pairs.present;
        // The lowest indices are in the first lanes, so one lane's are offered before the next's.
        const i64 &limit = first_mismatches.limit;
        while (const u32 offering = __ballot_sync(ALL_LANES, unlisted && index < limit)) {
            const int chosen = __ffs(offering) - 1;
            const i64 first = __shfl_sync(ALL_LANES, index, chosen);
            const u32 slots = __shfl_sync(ALL_LANES, unlisted, chosen);
            first_mismatches.offer(slots >> lane() & 1 ? first + lane() * step : NO_INDEX);
            if (lane() == chosen) unlisted = 0;
        }
        return correction;
    }

    INLINE void raise_extremes(const Distance &d, i64 index) {
        Extremes &extremes = metrics.extremes;
        extremes.offer_error(d.error, index);
        if (d.excess > extremes.passing_atol) extremes.passing_atol = d.excess;
        if (d.error > extremes.relative_error * d.reference && d.reference != 0) {
            extremes.relative_error = larger_ratio(extremes.relative_error, d.error, d.reference);
        }
    }

    INLINE void add_products(Value actual, Value expected, const Distance &d) {
        Products &sums = metrics.products;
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
        Products &sums = metrics.products;
        sums.actual.sum = fma(actual, actual, sums.actual.sum);
        sums.expected.sum = fma(expected, expected, sums.expected.sum);
        sums.cross = fma(actual, expected, sums.cross);
    }

    static INLINE int exponent_of(double x) { return (__double2hiint(x) >> 20 & 0x7FF) - 1023; }
    static INLINE Complex scaled(Complex z, double by) { return {z.real * by, z.imaginary * by}; }
};
