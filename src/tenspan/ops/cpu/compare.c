/* The elementwise comparison of two tensors. */
#include <stdlib.h>

#include "tally.h"
#include "walk.h"

enum { MIN_TASK = 32 << 10, DENSE_PIECE = 16 << 10 };

typedef struct {
    const ts_view *actual, *expected;
    const ts_target *simd;
    ts_tolerance tolerance;
    ts_walk walk;
    ts_tally *tallies; /* one for each task of a round */
    ts_tally *total;
} compare_job;

static void compare_task(void *context, int64_t task) {
    const compare_job *job = context;
    ts_piece_buffer *buffers = ts_piece_buffers();
    ts_judge *judge = ts_start_judge(job->simd, job->actual->type, job->expected->type,
                                     job->tolerance, false);
    ts_cursor cursor = ts_start_task(&job->walk, task);
    for (ts_piece piece; ts_next_piece(&job->walk, &cursor, &piece);) {
        const char *actual = ts_read_piece(job->actual, &piece, buffers[0].bytes);
        const char *expected = ts_read_piece(job->expected, &piece, buffers[1].bytes);
        ts_judge_piece(judge, actual, expected, &piece);
    }
    job->tallies[task % MAX_TASKS] = judge->tally;
}

static void merge_task(void *context, int64_t task) {
    const compare_job *job = context;
    ts_merge_tally(job->total, &job->tallies[task % MAX_TASKS]);
}

bool ts_compare(ts_view *actual, ts_view *expected, ts_tolerance tolerance, ts_tally *tally) {
    ts_walk walk = ts_plan_walk(actual, expected, IN_ANY_ORDER, MIN_TASK, LONGEST_TASK);
    if (is_dense(actual) && is_dense(expected)) walk.steps_per_piece = DENSE_PIECE; /* no buffer */
    ts_tally *tallies = malloc(min64(walk.tasks, MAX_TASKS) * sizeof *tallies);
    if (!tallies) return false;
    *tally = ts_empty_tally();
    compare_job job = {actual, expected, ts_simd(), tolerance, walk, tallies, tally};
    const bool done = ts_run_rounds(&walk, compare_task, merge_task, &job);
    ts_finish_tally(tally, tolerance);
    free(tallies);
    return done;
}
