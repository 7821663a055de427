// The second step of a comparison. The first block merges the warps' Reports; any others join the
// pieces of rows of logits, a row to a warp. The order is fixed, so results repeat exactly.
#include "rows.cuh"

constexpr int WARPS = THREADS / LANES;

struct Arguments {
    u64 result, reports, report_count;
    u64 records, pieces, rows, pieces_per_row;
};

// For the whole warp. Its lanes take every `stride`th report, starting from their own `first`.
INLINE void merge_reports(Report &result, const Report *reports, u32 count, u32 first, u32 stride) {
    Figures figures = {{}, Extremes::none(), Products::none(ScaledSquares::LOWEST_EXPONENT)};
    LowestIndices mismatches;
    ROLLED for (u32 number = first; any_lane(number < count); number += stride) {
        if (number < count) figures.merge(reports[number].figures);
        ROLLED for (int rank = 0; rank < LISTED; ++rank) {
            const i64 index = number < count ? reports[number].first_mismatches[rank] : NO_INDEX;
            if (!any_lane(index < mismatches.limit)) break;
            mismatches.offer(index);
        }
    }
    result.write(figures, mismatches);
}

// For the whole warp.
INLINE RowPiece join_pieces(const RowPiece *pieces, u32 count) {
    RowPiece row = {Peak::none(), Peak::none(), {}};
    for (u32 number = lane(); number < count; number += LANES) {
        row.actual.merge(pieces[number].actual);
        row.expected.merge(pieces[number].expected);
    }
    row.actual = merged_across_lanes(row.actual);
    row.expected = merged_across_lanes(row.expected);
    ROLLED for (u32 number = lane(); number < count; number += LANES) {
        RowPiece piece = pieces[number];
        piece.sums.softmax.lower(rise(piece.actual.value, row.actual.value),
                                 rise(piece.expected.value, row.expected.value));
        row.sums.merge(piece.sums);
    }
    row.sums = merged_across_lanes(row.sums);
    return row;
}

extern "C" __global__ void __launch_bounds__(THREADS) finish(ARGUMENTS Arguments arguments) {
    if (blockIdx.x == 0) {
        __shared__ Report of_warp[WARPS];
        const Report *reports = global<const Report>(arguments.reports);
        const u32 count = arguments.report_count;
        merge_reports(of_warp[threadIdx.x / LANES], reports, count, threadIdx.x, THREADS);
        __syncthreads();
        if (threadIdx.x >= LANES) return;
        merge_reports(*global<Report>(arguments.result), of_warp, WARPS, lane(), LANES);
    } else if (const u64 row = warp_in_grid() - WARPS; row < arguments.rows) {
        const u64 count = arguments.pieces_per_row;
        const RowPiece *pieces = global<const RowPiece>(arguments.pieces) + row * count;
        join_pieces(pieces, count).write_record(arguments.records, row);
    }
}
