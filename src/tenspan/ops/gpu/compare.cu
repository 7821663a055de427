// Compares two tensors. Each warp leaves a Report, and finish.cu merges them.
//
// Macro: RESIDENT_BLOCKS, how many blocks must fit on a multiprocessor at once.
#include "tally.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    compare(ARGUMENTS Comparison comparison) {
    constexpr int WARP_SPANS = LANES * UNROLL;
    const Layout &layout = comparison.layout;
    Tally<OUTER_AXES == 0> tally;
    for (u64 first = warp_in_grid() * WARP_SPANS; first < layout.spans;
         first += warps_in_grid() * WARP_SPANS) {
        Places places;
        i64 index[UNROLL];
        bool whole = true;
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            const u64 number = first + turn * LANES + lane();
            const Span span = layout.span(comparison.origin, number);
            const bool past_last_row = OUTER_AXES && number >= layout.spans;
            places.row[turn] = span.start;
            places.column[turn] = past_last_row ? layout.row_length : span.number * GROUP;
            index[turn] = comparison.index(span.start, places.column[turn]);
            whole &= comparison.are_whole(places.column[turn], places.column[turn]);
        }
        Pairs pairs[UNROLL];
        comparison.load(places, whole, pairs);
        u32 mismatched[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            const bool irregular = may_be_irregular(pairs[turn]);
            const Verdicts verdicts = tally.add(comparison, pairs[turn], irregular, index[turn]);
            mismatched[turn] = verdicts.mismatched;
        }
        tally.share(comparison, mismatched, index);
    }
    tally.report(comparison);
}
