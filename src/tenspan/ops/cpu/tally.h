/* Judging pairs of elements and adding them to a tally: what compare and compare_logits share. */
#pragma once

#include "targets.h"
#include "view.h"

/* One task's state. */
typedef struct {
    const ts_target *simd;
    ts_dtype actual_type, expected_type;
    ts_dtype wide; /* what both sides are cast to: FLOAT32, FLOAT64 or COMPLEX128 */
    bool buffered;
    ts_tolerance tolerance;
    ts_tally tally;
    int failed_skims, chunks_until_skim;

    /* About the latest chunk. Its values lie in the buffers, or in the tensors themselves. */
    ts_pairs pairs;
    ts_pair_sums sums;
    ts_pair_results results;
    _Alignas(64) double actual_buffer[2 * CHUNK], expected_buffer[2 * CHUNK];
} ts_judge;

/* Resets and gives the calling thread's judge, which a task may use until it returns.
   With `buffered`, real chunks are always left in the two buffers, as doubles. */
ts_judge *ts_start_judge(const ts_target *simd, ts_dtype actual, ts_dtype expected,
                         ts_tolerance tolerance, bool buffered);

/* Judges at most CHUNK elements of a piece, from the `start`-th. The pointers are the piece's. */
void ts_judge_chunk(ts_judge *judge, const char *actual, const char *expected,
                    const ts_piece *piece, int64_t start, int n);

/* Judges a whole piece, and leaves nothing about its chunks. */
void ts_judge_piece(ts_judge *judge, const char *actual, const char *expected,
                    const ts_piece *piece);

ts_tally ts_empty_tally(void);
void ts_merge_tally(ts_tally *into, const ts_tally *part);
void ts_finish_tally(ts_tally *tally, ts_tolerance tolerance);
