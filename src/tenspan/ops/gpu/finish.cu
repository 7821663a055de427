// The second step of a comparison. The first block merges the blocks' Reports; any others join the
// pieces of rows of logits, a row to a warp. The order is fixed, so results repeat exactly.
#include "rows.cuh"

struct Arguments {
    u64 result, reports, report_count;
    Records records;
    u64 pieces, rows, pieces_per_row;
};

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

KERNEL finish(ARGUMENTS Arguments arguments) {
    if (blockIdx.x == 0) {
        const Report *reports = global<const Report>(arguments.reports);
        report_block(arguments.result, [&](Report &own) {
            own.write_merged(reports, arguments.report_count, threadIdx.x, THREADS);
        });
    } else if (const u64 row = warp_in_grid() - WARPS; row < arguments.rows) {
        const u64 count = arguments.pieces_per_row;
        const RowPiece *pieces = global<const RowPiece>(arguments.pieces) + row * count;
        join_pieces(pieces, count).write_record(arguments.records, row);
    }
}
