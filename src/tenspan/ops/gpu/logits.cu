// Compares rows of logits. A warp takes one piece of a row at a time, which is the layout's span.
// A row of one piece gets its record here; finish.cu joins the others, and merges the Reports.
//
// Macros: RESIDENT_BLOCKS (how many must fit on a multiprocessor at once) and PREFETCH_STEPS.
#include "divergence.cuh"
#include "tally.cuh"

constexpr int STRETCH = LANES * UNROLL * GROUP;  // the columns that a warp takes in one step

struct Arguments {
    u64 records, pieces;  // addresses
    i64 piece_length;     // a multiple of STRETCH
    Comparison comparison;
};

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

// Counts the masked and invalid tokens of a group, and masks the slots beyond the row.
INLINE void count_irregular(Real (&actual)[GROUP], Real (&expected)[GROUP], u32 present,
                            TokenCounts<u32> &counts) {
    u32 masked_actual = 0, masked_expected = 0, invalid = 0;
    UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
        const u32 bit = 1u << slot;
        if (!(present & bit)) actual[slot] = expected[slot] = -INFINITE;
        if (actual[slot] == -INFINITE) masked_actual |= bit;
        if (expected[slot] == -INFINITE) masked_expected |= bit;
        if (!(actual[slot] < INFINITE) | !(expected[slot] < INFINITE)) invalid |= bit;
    }
    counts.masked_in_actual += __popc(masked_actual & ~masked_expected);
    counts.masked_in_expected += __popc(masked_expected & ~masked_actual);
    counts.invalid += __popc(invalid);
}

// For the whole warp, whose lanes all get the result.
INLINE RowPiece scan_piece(const Comparison &comparison, const Positions &row, i64 start, i64 end,
                           Tally<true> &tally) {
    Divergence divergence;
    RunningMoments moments(comparison, row, tally.figures.products);
    TokenCounts<u32> counts = {};
    for (; start < end; start += STRETCH) {
        Places places;
        i64 index[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            places.row[turn] = row;
            places.column[turn] = start + (turn * LANES + lane()) * GROUP;
            index[turn] = row[INDEX] + places.column[turn];
        }
        Pairs pairs[UNROLL];
        comparison.load(places, comparison.are_whole(start, start + STRETCH - GROUP), pairs);
        // Few warps fit on a multiprocessor, too few to cover each other's waits for memory.
        if (PREFETCH_STEPS && start <= end - (PREFETCH_STEPS + 1) * STRETCH) {
            comparison.prefetch(places, PREFETCH_STEPS * STRETCH);
        }

        Logits actual, expected;
        bool irregular[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            Pairs &group = pairs[turn];
            irregular[turn] = may_be_irregular(group);
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                actual[turn][slot] = real_part(group.actual[slot]);
                expected[turn][slot] = real_part(group.expected[slot]);
            }
            if (irregular[turn]) {
                count_irregular(actual[turn], expected[turn], group.present, counts);
            }
        }
        divergence.raise_peaks(actual, expected, places, comparison.layout.row_length);

        Terms terms = {};
        u32 mismatched[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            Pairs &group = pairs[turn];
            divergence.add(terms, actual[turn], expected[turn], irregular[turn]);
            if constexpr (ARITHMETIC == IN_FLOAT) {
                // They differ only in absent slots, which the tally ignores. This frees registers.
                memcpy(group.actual, actual[turn], sizeof actual[turn]);
                memcpy(group.expected, expected[turn], sizeof expected[turn]);
            }
            const Verdicts verdicts = tally.add(comparison, group, irregular[turn], index[turn]);
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                moments.add(real_part(group.actual[slot]), real_part(group.expected[slot]),
                            verdicts.finite >> slot & 1);
            }
            mismatched[turn] = verdicts.mismatched;
            counts.mismatches += __popc(verdicts.mismatched);
            counts.live += __popc(verdicts.finite);
        }
        divergence.collect(terms);
        tally.share(comparison, mismatched, index);
    }
    const RowSums of_lane = {
        divergence.sums,
        moments.finish(tally.figures.products),
        {counts.mismatches, counts.live, counts.masked_in_actual, counts.masked_in_expected,
         counts.invalid},
    };
    return {divergence.actual_peak.peak(), divergence.expected_peak.peak(),
            merged_across_lanes(of_lane)};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    logits(ARGUMENTS Arguments arguments) {
    const Comparison &comparison = arguments.comparison;
    const Layout &layout = comparison.layout;
    Tally<true> tally;
    for (u64 number = warp_in_grid(); number < layout.spans; number += warps_in_grid()) {
        const Span span = layout.span(comparison.origin, number);
        const i64 start = span.number * arguments.piece_length;
        const i64 end = min(start + arguments.piece_length, layout.row_length);
        const RowPiece piece = scan_piece(comparison, span.start, start, end, tally);
        if (layout.spans_per_row.value == 1) piece.write_record(arguments.records, span.row);
        else if (lane() == 0) global<RowPiece>(arguments.pieces)[number] = piece;
    }
    tally.report(comparison);
}
