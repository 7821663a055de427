/* The elementwise comparison of two tensors. */
#include <stdlib.h>

#include "tally.h"
#include "walk.h"

enum { LEAST_TASK = 32 << 10 };

typedef struct {
    const ts_view *actual, *expected;
    const ts_target *simd;
    ts_tolerance tolerance;
    ts_walk walk;
    ts_tally *tallies; /* one for each task */
} compare_job;

static void compare_task(void *context, int64_t task) {
    const compare_job *job = context;
    ts_block_buffer actual_buffer, expected_buffer;
    ts_judge judge;
    ts_start_judge(&judge, job->simd, job->actual->type, job->expected->type, job->tolerance,
                   false);
    ts_cursor cursor = ts_start_task(&job->walk, task);
    for (ts_block block; ts_next_block(&job->walk, &cursor, &block);) {
        const char *actual = ts_read_block(job->actual, &block, actual_buffer.bytes);
        const char *expected = ts_read_block(job->expected, &block, expected_buffer.bytes);
        for (int64_t start = 0, size = block_size(&block); start < size; start += CHUNK)
            ts_judge_chunk(&judge, actual, expected, &block, start, min64(CHUNK, size - start));
    }
    job->tallies[task] = judge.tally;
}

bool ts_compare(ts_view *actual, ts_view *expected, ts_tolerance tolerance, ts_tally *tally) {
    ts_walk walk = ts_plan_walk(actual, expected, IN_ANY_ORDER, LEAST_TASK);
    ts_tally *tallies = malloc(walk.tasks * sizeof *tallies);
    if (!tallies) return false;
    ts_run_walk(&walk, compare_task,
                &(compare_job){actual, expected, ts_simd(), tolerance, walk, tallies});
    *tally = ts_empty_tally();
    for (int64_t task = 0; task < walk.tasks; task++) ts_merge_tally(tally, &tallies[task]);
    ts_finish_tally(tally, tolerance);
    free(tallies);
    return true;
}
