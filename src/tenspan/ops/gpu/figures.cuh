// The figures of a comparison, each with its rule for merging two parts of the data.
#include "warp.cuh"

constexpr i64 NO_INDEX = 0x7FFFFFFFFFFFFFFFll;

struct Counts {
    u64 mismatches, nan_pairs, both_nan_pairs, nonfinite_mismatches;

    INLINE void merge(const Counts &other) {
        mismatches += other.mismatches;
        nan_pairs += other.nan_pairs;
        both_nan_pairs += other.both_nan_pairs;
        nonfinite_mismatches += other.nonfinite_mismatches;
    }
};

struct Extremes {
    double error, relative_error, passing_atol;
    i64 error_index;

    static INLINE Extremes none() { return {-1, 0, 0, NO_INDEX}; }

    INLINE void offer_error(double candidate, i64 index) {
        if (candidate > error || (candidate == error && index < error_index)) {
            error = candidate;
            error_index = index;
        }
    }

    INLINE void merge(const Extremes &other) {
        offer_error(other.error, other.error_index);
        relative_error = fmax(relative_error, other.relative_error);
        passing_atol = fmax(passing_atol, other.passing_atol);
    }
};

INLINE double power_of_two(int exponent) {
    return exponent < -1022 ? 0 : __longlong_as_double((i64)(exponent + 1023) << 52);
}

// The sum of (x / 2^exponent)^2. Squares of float64 values would overflow or vanish unscaled.
struct ScaledSquares {
    double sum;
    int exponent;

    static constexpr int LOWEST_EXPONENT = -1022, HIGHEST_EXPONENT = 1022;

    // Returns the factor by which scaled values shrank.
    INLINE double raise_exponent(int at_least) {
        const double factor = power_of_two(min(exponent - at_least, 0));
        if (!isinf(sum)) sum = sum * factor * factor;  // an error can overflow, and inf * 0 is NaN
        exponent = max(exponent, at_least);
        return factor;
    }
};

struct Products {
    ScaledSquares error, actual, expected;
    double cross;  // the sum of actual * expected, each scaled as for its squares

    static INLINE Products none(int exponent) {
        return {{0, exponent}, {0, exponent}, {0, exponent}, 0};
    }

    INLINE void raise_exponents(int of_error, int of_actual, int of_expected) {
        error.raise_exponent(of_error);
        cross *= actual.raise_exponent(of_actual) * expected.raise_exponent(of_expected);
    }

    INLINE void merge(Products other) {
        raise_exponents(other.error.exponent, other.actual.exponent, other.expected.exponent);
        other.raise_exponents(error.exponent, actual.exponent, expected.exponent);
        error.sum += other.error.sum;
        actual.sum += other.actual.sum;
        expected.sum += other.expected.sum;
        cross += other.cross;
    }
};

struct Figures {
    Counts counts;
    Extremes extremes;
    Products products;

    INLINE void merge(const Figures &other) {
        counts.merge(other.counts);
        extremes.merge(other.extremes);
        products.merge(other.products);
    }
};

// The LISTED (a macro) lowest indices that a warp has been offered, ascending, one to a lane.
struct LowestIndices {
    i64 mine = NO_INDEX;
    i64 limit = NO_INDEX;  // the last of them: only lower ones are of interest

    // For the whole warp. Each lane brings one index, or NO_INDEX.
    INLINE void offer(i64 index) {
        while (const u32 offering = __ballot_sync(ALL_LANES, index < limit)) {
            const int chosen = __ffs(offering) - 1;
            const i64 entry = __shfl_sync(ALL_LANES, index, chosen);
            const i64 below = __shfl_up_sync(ALL_LANES, mine, 1);
            if (entry < mine) mine = lane() > 0 && entry < below ? below : entry;
            if (lane() == chosen) index = NO_INDEX;
            limit = __shfl_sync(ALL_LANES, mine, LISTED - 1);
        }
    }
};

// What one warp found, and in the end what all did. reduction.py reads it.
struct Report {
    Figures figures;
    i64 first_mismatches[LISTED];

    // For the whole warp.
    INLINE void write(const Figures &of_lane, const LowestIndices &mismatches) {
        const Figures of_warp = merged_across_lanes(of_lane);
        if (lane() == 0) figures = of_warp;
        if (lane() < LISTED) first_mismatches[lane()] = mismatches.mine;
    }
};
