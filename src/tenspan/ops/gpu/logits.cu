// Compares rows of logits. A warp takes one piece of a row at a time, which is the layout's span.
// A row of one piece gets its record here; finish.cu joins the others, and merges the Reports.
//
// Macros: RESIDENT_BLOCKS (how many must fit on a multiprocessor at once) and PREFETCH_STEPS.
#include "divergence.cuh"
#include "moments.cuh"

constexpr int STRETCH = LANES * UNROLL * GROUP;  // the columns that a warp takes in one step

struct Arguments {
    Records records;
    u64 pieces;        // an address
    u64 row_starts;    // if not 0, the address of both positions for each row
    i64 piece_length;  // a multiple of STRETCH, below 2^31
    Comparison comparison;
};

// Zeroes the tokens that both sides mask, the usual reason for a group to be irregular. Returns a
// bit for each of the others.
INLINE u32 zero_masked(Pairs &pairs, const Real (&actual)[GROUP], const Real (&expected)[GROUP]) {
    u32 unmasked = WHOLE_GROUP;
    UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
        if ((actual[slot] == -INFINITE) & (expected[slot] == -INFINITE)) {
            pairs.actual[slot] = pairs.expected[slot] = Value{};
            unmasked -= 1u << slot;
        }
    }
    pairs.present = WHOLE_GROUP;
    return unmasked;
}

// Counts the tokens that are invalid, or masked on one side, once `zero_masked` has been applied.
INLINE void count_irregular(const Pairs &pairs, TokenCounts<u32> &counts) {
    UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
        const Real actual = real_part(pairs.actual[slot]);
        const Real expected = real_part(pairs.expected[slot]);
        counts.masked_in_actual += actual == -INFINITE;
        counts.masked_in_expected += expected == -INFINITE;
        counts.invalid += !(actual < INFINITE) | !(expected < INFINITE);
    }
}

// One warp's pass over a piece of a row.
struct Scan {
    const Comparison &comparison;
    Tally<true> &tally;
    const Positions row;
    Divergence divergence;
    RunningMoments moments;
    TokenCounts<u32> counts = {};

    INLINE Scan(const Comparison &comparison, Tally<true> &tally, const Positions &row)
        : comparison(comparison), tally(tally), row(row),
          moments(comparison, row, tally.metrics.products) {}

    // Takes the STRETCH columns from `start` on. `left` steps follow.
    INLINE void step(i64 start, int left) {
        const auto place_of = [&](int turn) -> Place {
            return {row, start + (turn * LANES + lane()) * GROUP};
        };
        const bool whole = comparison.are_whole(start, start + STRETCH - GROUP);
        Fetched fetched[UNROLL];
        comparison.fetch(place_of, whole, fetched);
        Pairs pairs[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            pairs[turn] = comparison.decoded(fetched[turn]);
        }
        // Few warps fit on a multiprocessor, too few to cover each other's waits for memory.
        if (PREFETCH_STEPS && left > PREFETCH_STEPS) {
            comparison.prefetch({row, start + PREFETCH_STEPS * STRETCH + lane() * GROUP * UNROLL});
        }
        // The general kernel has one path, which keeps it small.
        if (ACTUAL_TYPE == ANY_TYPE || any_lane(!whole | !are_plain(pairs))) {
            add_irregular(pairs, start, place_of);
        } else {
            add_plain(pairs, start, place_of);
        }
        counts.mismatches += tally.settle(comparison, place_of, whole);
    }

    // All lanes get the result.
    INLINE RowPiece finish() {
        const RowSums<u32> sums = merged_across_lanes(
            RowSums<u32>{divergence.sums, moments.finish(tally.metrics.products), counts});
        const TokenCounts<u32> &all = sums.counts;
        return {
            divergence.actual_peak.peak(),
            divergence.expected_peak.peak(),
            {sums.softmax,
             sums.moments,
             {all.mismatches, all.live, all.masked_in_actual, all.masked_in_expected, all.invalid}},
        };
    }

   private:
    static INLINE bool are_plain(const Pairs (&pairs)[UNROLL]) {
        if (HAS_SHORT_PRODUCTS) return StepSums(pairs).are_in_range();
        bool irregular = false;
        UNROLLED for (const Pairs &group : pairs) irregular |= may_be_irregular(group);
        return !irregular;
    }

    static INLINE void unpack(const Pairs (&pairs)[UNROLL], Logits &actual, Logits &expected) {
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                actual[turn][slot] = real_part(pairs[turn].actual[slot]);
                expected[turn][slot] = real_part(pairs[turn].expected[slot]);
            }
        }
    }

    INLINE void add_sums(const Pairs &group, u32 live) {
        tally.add_products(comparison, group);
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            const double a = real_part(group.actual[slot]), e = real_part(group.expected[slot]);
            moments.add(a, e, live >> slot & 1);
        }
    }

    // For whole groups of finite pairs.
    template <class PlaceOf>
    INLINE void add_plain(const Pairs (&pairs)[UNROLL], i64 start, PlaceOf place_of) {
        float largest_error = 0;
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            const Screening result =
                tally.judge(comparison, pairs[turn], {0, WHOLE_GROUP}, turn, place_of(turn));
            counts.mismatches += result.mismatches;
            largest_error = fmaxf(largest_error, result.largest_error);
            if (!HAS_SHORT_PRODUCTS) add_sums(pairs[turn], WHOLE_GROUP);
        }
        counts.live += UNROLL * GROUP;
        if (HAS_SHORT_PRODUCTS) {
            StepSums(pairs).add_to(tally.metrics.products, moments.sums, pairs, largest_error > 0);
        }
        Logits actual, expected;
        unpack(pairs, actual, expected);
        divergence.raise_peaks(actual, expected, start, comparison.layout.row_length);
        divergence.add_finite(actual, expected, largest_error);
    }

    template <class PlaceOf>
    INLINE void add_irregular(Pairs (&pairs)[UNROLL], i64 start, PlaceOf place_of) {
        Logits actual, expected;
        unpack(pairs, actual, expected);
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            if (pairs[turn].present == WHOLE_GROUP) continue;
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                if (pairs[turn].present >> slot & 1) continue;
                actual[turn][slot] = expected[turn][slot] = -INFINITE;
            }
        }
        divergence.raise_peaks(actual, expected, start, comparison.layout.row_length);
        Terms terms = {};
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            Pairs &group = pairs[turn];
            divergence.add(terms, actual[turn], expected[turn], true);
            if constexpr (ARITHMETIC == IN_FLOAT) {
                // They differ only in absent slots, which will be zeroed. This frees registers.
                memcpy(group.actual, actual[turn], sizeof actual[turn]);
                memcpy(group.expected, expected[turn], sizeof expected[turn]);
            }
            const u32 unmasked = zero_masked(group, actual[turn], expected[turn]);
            Verdicts found = {0, WHOLE_GROUP};
            if (may_be_irregular(group)) {
                count_irregular(group, counts);
                found = tally.set_aside_nonfinite(comparison, group);
            }
            found.finite &= unmasked;
            const Screening result = tally.judge(comparison, group, found, turn, place_of(turn));
            counts.mismatches += result.mismatches;
            counts.live += __popc(found.finite);
            add_sums(group, found.finite);
        }
        divergence.collect(terms);
    }
};

KERNEL logits(ARGUMENTS Arguments arguments) {
    const Comparison &comparison = arguments.comparison;
    const Layout &layout = comparison.layout;
    Tally<true> tally(comparison);
    for (u64 number = warp_in_grid(); number < layout.spans; number += warps_in_grid()) {
        Span span = layout.span(comparison.origin, number);
        if (arguments.row_starts) {
            const i64 *given = global<const i64>(arguments.row_starts) + 2 * span.row;
            span.start = {{given[ACTUAL], given[EXPECTED], span.start[INDEX]}};
        }
        i64 start = span.number * arguments.piece_length;
        const i64 end = min(start + arguments.piece_length, layout.row_length);
        Scan scan(comparison, tally, span.start);
        for (int left = (end - start - 1) / STRETCH; left >= 0; --left, start += STRETCH) {
            scan.step(start, left);
        }
        const RowPiece piece = scan.finish();
        if (layout.spans_per_row.value == 1) piece.write_record(arguments.records, span.row);
        else if (lane() == 0) global<RowPiece>(arguments.pieces)[number] = piece;
    }
    tally.report(comparison);
}
