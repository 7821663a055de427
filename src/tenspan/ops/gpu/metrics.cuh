// The metrics of a comparison, each with its rule for merging two parts of the data.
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
        if ((error.exponent != other.error.exponent) | (actual.exponent != other.actual.exponent) |
            (expected.exponent != other.expected.exponent)) {
            raise_exponents(other.error.exponent, other.actual.exponent, other.expected.exponent);
            other.raise_exponents(error.exponent, actual.exponent, expected.exponent);
        }
        error.sum += other.error.sum;
        actual.sum += other.actual.sum;
        expected.sum += other.expected.sum;
        cross += other.cross;
    }
};

struct Metrics {
    Counts counts;
    Extremes extremes;
    Products products;

    INLINE void merge(const Metrics &other) {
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

// What one warp or block found, and in the end what all did. reduction.py reads it.
struct Report {
    Metrics metrics;
    i64 first_mismatches[LISTED];

    // For the whole warp, whose first lane has the metrics.
    INLINE void write(const Metrics &merged, const LowestIndices &mismatches) {
        if (lane() == 0) metrics = merged;
        if (lane() < LISTED) first_mismatches[lane()] = mismatches.mine;
    }

    // For the whole warp. Its lanes take every `stride`th report, starting from their own `first`.
    INLINE void write_merged(const Report *reports, u32 count, u32 first, u32 stride) {
        Metrics merged = {{}, Extremes::none(), Products::none(ScaledSquares::LOWEST_EXPONENT)};
        LowestIndices mismatches;
        ROLLED for (u32 number = first; any_lane(number < count); number += stride) {
            const bool exists = number < count;
            if (exists && number == first) merged = reports[number].metrics;
            else if (exists) merged.merge(reports[number].metrics);
            ROLLED for (int rank = 0; rank < LISTED; ++rank) {
                const i64 index = exists ? reports[number].first_mismatches[rank] : NO_INDEX;
                if (!any_lane(index < mismatches.limit)) break;
                mismatches.offer(index);
            }
        }
        write(merged_across_lanes(merged, min(count, (u32)LANES)), mismatches);
    }
};

// For the whole block. Each warp fills a Report with `write_own`; their merger goes to `address`.
template <class Write>
INLINE void report_block(u64 address, Write write_own) {
    __shared__ Report of_warp[WARPS];
    write_own(of_warp[threadIdx.x / LANES]);
    __syncthreads();
    if (threadIdx.x < LANES) global<Report>(address)->write_merged(of_warp, WARPS, lane(), LANES);
}
