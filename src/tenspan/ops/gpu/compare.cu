// Compares two tensors. Each block leaves a Report, and finish.cu merges them if there are several.
//
// Macros: RESIDENT_BLOCKS (how many must fit on a multiprocessor at once) and TILE_SPANS.
//
// A warp takes WARP_SPANS groups in a step. Where the tensors' fastest axes differ, those come from
// neighbouring rows, TILE_SPANS from each, so that both tensors are read in whole cache lines. The
// layout's span is then a row of a tile. Otherwise TILE_SPANS is 0, and a span is a group.
#include "tally.cuh"

constexpr int WARP_SPANS = LANES * UNROLL;
constexpr int TILE_WIDTH = TILE_SPANS ? TILE_SPANS : 1, TILE_HEIGHT = WARP_SPANS / TILE_WIDTH;

INLINE u64 rows_in(const Layout &layout) { return layout.spans_per_row.quotient(layout.spans); }

INLINE u64 steps_in(const Layout &layout) {
    if (!TILE_SPANS) return (layout.spans + WARP_SPANS - 1) / WARP_SPANS;
    return (rows_in(layout) + TILE_HEIGHT - 1) / TILE_HEIGHT * layout.spans_per_row.value;
}

// A group past the last row is given a column past the end of its own.
INLINE Place place_in_step(const Comparison &comparison, u64 step, int number) {
    const Layout &layout = comparison.layout;
    if constexpr (TILE_SPANS > 0) {
        const u64 band = layout.spans_per_row.quotient(step);
        const u64 row = band * TILE_HEIGHT + number / TILE_WIDTH;
        const i64 left = (step - band * layout.spans_per_row.value) * TILE_WIDTH;
        const i64 column = (left + number % TILE_WIDTH) * GROUP;
        return {layout.row_start(comparison.origin, row),
                row < rows_in(layout) ? column : layout.row_length};
    } else {
        const u64 index = step * WARP_SPANS + number;
        const Span span = layout.span(comparison.origin, index);
        const bool past_last_row = OUTER_AXES && index >= layout.spans;
        return {span.start, past_last_row ? layout.row_length : span.number * GROUP};
    }
}

KERNEL compare(ARGUMENTS Comparison comparison) {
    Tally<OUTER_AXES == 0> tally(comparison);
    const u64 steps = steps_in(comparison.layout);
    for (u64 step = warp_in_grid(); step < steps; step += warps_in_grid()) {
        const auto place_of = [&](int turn) {
            return place_in_step(comparison, step, turn * LANES + lane());
        };
        Place places[UNROLL];
        bool whole = true;
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            places[turn] = place_of(turn);
            whole &= comparison.are_whole(places[turn].column, places[turn].column);
        }
        Fetched groups[UNROLL];
        comparison.fetch([&](int turn) { return places[turn]; }, whole, groups);
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            Pairs group = comparison.decoded(groups[turn]);
            Verdicts found = {0, WHOLE_GROUP};
            if (may_be_irregular(group)) found = tally.set_aside_nonfinite(comparison, group);
            tally.judge(comparison, group, found, turn, places[turn]);
            tally.add_products(comparison, group);
        }
        tally.settle(comparison, place_of, whole);
    }
    tally.report(comparison);
}
