/* Comparing rows of logits, in the same pass as their elements.

   Tasks and chunks are cut without regard to rows, so one long row is shared among threads and
   many short ones share a chunk. The sums of a row's runs are merged as in an online softmax. */
#include <math.h>
#include <stdlib.h>

#include "tally.h"
#include "walk.h"

enum {
    /* Each task starts by finding its own tops and worst errors, so large tensors get long ones. */
    SHORT_TASK = 8 << 10,
    LONG_TASK = 64 << 10,
    ENOUGH_TASKS = 64,
    MIN_FLOAT_RUN = 64, /* tokens; fewer are summed sooner in float64, which has fewer passes */
};

/* Consecutive tokens of one row. */
typedef struct {
    int64_t row, tokens;
    ts_logit_sums sums;
} token_run;

/* A task finishes the rows that lie wholly within it, and leaves the runs at its two ends. */
typedef struct {
    ts_tally tally;
    token_run ends[2];
} task_result;

typedef struct {
    const ts_view *actual, *expected;
    const ts_target *simd;
    const ts_float_logits *floats; /* NULL unless chunks are left as floats */
    ts_tolerance tolerance;
    ts_walk walk;
    int64_t vocabulary;
    ts_row_metrics *rows;
    task_result *results; /* one for each task of a round */
    ts_tally *total;
    token_run open; /* the row that the tasks merged so far leave unfinished */
} logits_job;

/* ---- Merging runs ---- */

/* What weights measured from one maximum are multiplied by, to measure them from a higher one. */
static double rescaling(double from, double to) { return from == to ? 1 : exp(from - to); }

static double rescaled_gaps(const ts_logit_sums *run, double a_max, double e_max, double scale) {
    /* Without a weight there is nothing to move, and a maximum may be -inf. */
    if (run->live == 0 || scale == 0) return 0;
    double shift = (run->expected.max - e_max) - (run->actual.max - a_max);
    return scale * (run->gaps + run->expected.weights * shift);
}

static void merge_weights(ts_logit_sums *into, const ts_logit_sums *next) {
    const double a_max = larger(next->actual.max, into->actual.max);
    const double e_max = larger(next->expected.max, into->expected.max);
    const double into_scale = rescaling(into->expected.max, e_max);
    const double next_scale = rescaling(next->expected.max, e_max);
    into->gaps = rescaled_gaps(into, a_max, e_max, into_scale) +
                 rescaled_gaps(next, a_max, e_max, next_scale);
    into->expected.weights = into->expected.weights * into_scale +
                             next->expected.weights * next_scale;
    into->actual.weights = into->actual.weights * rescaling(into->actual.max, a_max) +
                           next->actual.weights * rescaling(next->actual.max, a_max);
    if (a_max > into->actual.max) into->actual.top = next->actual.top;
    if (e_max > into->expected.max) into->expected.top = next->expected.top;
    into->actual.max = a_max;
    into->expected.max = e_max;
}

/* Chan's formula, which unlike raw sums of squares does not cancel. */
static void merge_moments(ts_logit_sums *into, const ts_logit_sums *next) {
    if (next->live == 0) return;
    const double share = (double)next->live / (into->live + next->live);
    const double a_step = next->actual.mean - into->actual.mean;
    const double e_step = next->expected.mean - into->expected.mean;
    into->covariance += next->covariance + into->live * share * a_step * e_step;
    into->variance += next->variance + into->live * share * e_step * e_step;
    into->actual.mean += share * a_step;
    into->expected.mean += share * e_step;
    into->live += next->live;
}

static void extend(token_run *run, const token_run *next) {
    if (run->tokens == 0) {
        *run = *next;
        return;
    }
    run->tokens += next->tokens;
    merge_weights(&run->sums, &next->sums);
    merge_moments(&run->sums, &next->sums);
    run->sums.mismatches += next->sums.mismatches;
    run->sums.masked_actual_only += next->sums.masked_actual_only;
    run->sums.masked_expected_only += next->sums.masked_expected_only;
    run->sums.invalid += next->sums.invalid;
}

static double kl_divergence(const ts_logit_sums *row) {
    if (row->invalid || row->actual.max == -INFINITY || row->expected.max == -INFINITY) return NAN;
    if (row->masked_actual_only) return INFINITY;
    const double weights = row->expected.weights;
    double kl = row->gaps / weights + log(row->actual.weights / weights);
    return kl < 0 ? 0 : kl; /* only rounding can make it negative */
}

/* Reports the run and empties it, if it is a whole row. */
static void finish_if_whole(const logits_job *job, token_run *run) {
    if (run->tokens < job->vocabulary) return;
    const ts_logit_sums *sums = &run->sums;
    job->rows[run->row] = (ts_row_metrics){
        .kl = kl_divergence(sums),
        .actual_max = sums->actual.max,
        .expected_max = sums->expected.max,
        .covariance = sums->covariance,
        .variance = sums->variance,
        .actual_top = sums->actual.top,
        .expected_top = sums->expected.top,
        .mismatches = sums->mismatches,
        .masked_one_side = sums->masked_actual_only + sums->masked_expected_only,
        .invalid = sums->invalid,
    };
    run->tokens = 0;
}

/* ---- Tasks ---- */

/* Sets all of `sums` but `mismatches`. A top is found only if it may be the row's. */
static void sum_doubles(const ts_target *simd, const double *actual, const double *expected, int n,
                        bool all_finite, const token_run *before, ts_logit_sums *sums) {
    simd->scan_logits(actual, expected, n, all_finite, sums);
    /* A run of NaNs has no maximum to find: the remainder turns that into its first column. */
    if (!before || sums->actual.max > before->sums.actual.max)
        sums->actual.top = simd->find(actual, n, sums->actual.max) % n;
    if (!before || sums->expected.max > before->sums.expected.max)
        sums->expected.top = simd->find(expected, n, sums->expected.max) % n;
}

/* Likewise, in float32 where that is quicker and has the range. */
static void sum_floats(const logits_job *job, const char *actual, const char *expected, int n,
                       bool all_finite, const token_run *before, ts_logit_sums *sums) {
    if (n >= MIN_FLOAT_RUN && job->floats->scan(actual, expected, n, all_finite, sums)) {
        if (!before || sums->actual.max > before->sums.actual.max)
            sums->actual.top = job->floats->find(actual, n, sums->actual.max);
        if (!before || sums->expected.max > before->sums.expected.max)
            sums->expected.top = job->floats->find(expected, n, sums->expected.max);
        return;
    }
    double *wide_actual = SCRATCH(double, 2 * (CHUNK + MAX_LANES));
    double *wide_expected = wide_actual + CHUNK + MAX_LANES;
    job->simd->cast(wide_actual, FLOAT64, actual, FLOAT32, n, false);
    job->simd->cast(wide_expected, FLOAT64, expected, FLOAT32, n, false);
    sum_doubles(job->simd, wide_actual, wide_expected, n, all_finite, before, sums);
}

/* Extends `run` by n tokens of the judge's chunk of `size`, from the `start`-th, at `column`. */
static void scan_tokens(const logits_job *job, const ts_judge *judge, int size, int start, int n,
                        int64_t row, int64_t column, token_run *run) {
    const void *actual = judge->pairs.actual.values + start * size_of(judge->wide);
    const void *expected = judge->pairs.expected.values + start * size_of(judge->wide);
    const bool is_first = run->tokens == 0, all_finite = judge->sums.nonfinite_pairs == 0;
    const token_run *before = is_first ? NULL : run;
    token_run later, *next = is_first ? run : &later;
    ts_logit_sums *sums = &next->sums;
    if (job->floats)
        sum_floats(job, actual, expected, n, all_finite, before, sums);
    else
        sum_doubles(job->simd, actual, expected, n, all_finite, before, sums);
    next->row = row;
    next->tokens = n;
    sums->actual.top += column;
    sums->expected.top += column;

    if (n == size || judge->sums.mismatches == 0)
        sums->mismatches = judge->sums.mismatches;
    else
        for (int i = start; i < start + n; i++) sums->mismatches -= judge->results.fails[i];
    if (!is_first) extend(run, next);
}

static void scan_chunk(const logits_job *job, const ts_judge *judge, int64_t first, int size,
                       token_run ends[2]) {
    int64_t row = first / job->vocabulary, column = first % job->vocabulary;
    for (int start = 0, n; start < size; start += n, row++, column = 0) {
        n = min64(size - start, job->vocabulary - column);
        token_run *run = &ends[row != ends[0].row];
        scan_tokens(job, judge, size, start, n, row, column, run);
        finish_if_whole(job, run);
    }
}

static void logits_task(void *context, int64_t task) {
    const logits_job *job = context;
    ts_piece_buffer *buffers = ts_piece_buffers();
    ts_judge *judge = ts_start_judge(job->simd, job->actual->type, job->expected->type,
                                     job->tolerance, !job->floats);
    ts_cursor cursor = ts_start_task(&job->walk, task);
    token_run ends[2] = {{.row = cursor.step / job->vocabulary}};
    for (ts_piece piece; ts_next_piece(&job->walk, &cursor, &piece);) {
        const char *actual = ts_read_piece(job->actual, &piece, buffers[0].bytes);
        const char *expected = ts_read_piece(job->expected, &piece, buffers[1].bytes);
        for (int64_t start = 0; start < piece.columns; start += CHUNK) {
            int size = min64(CHUNK, piece.columns - start);
            ts_judge_chunk(judge, actual, expected, &piece, start, size);
            scan_chunk(job, judge, piece.first + start, size, ends);
        }
    }
    job->results[task % MAX_TASKS] = (task_result){judge->tally, {ends[0], ends[1]}};
}

static void merge_task(void *context, int64_t task) {
    logits_job *job = context;
    const task_result *result = &job->results[task % MAX_TASKS];
    ts_merge_tally(job->total, &result->tally);
    for (const token_run *end = result->ends; end < result->ends + 2; end++) {
        if (end->tokens == 0) continue;
        extend(&job->open, end);
        finish_if_whole(job, &job->open);
    }
}

static int64_t least_task(const ts_view *view) {
    return max64(SHORT_TASK, min64(element_count(view) / ENOUGH_TASKS, LONG_TASK));
}

bool ts_compare_logits(ts_view *actual, ts_view *expected, ts_tolerance tolerance, ts_tally *tally,
                       ts_row_metrics *rows) {
    const int64_t vocabulary = actual->shape[actual->rank - 1];
    ts_walk walk = ts_plan_walk(actual, expected, IN_FLAT_ORDER, least_task(actual), LONGEST_TASK);
    task_result *results = malloc(min64(walk.tasks, MAX_TASKS) * sizeof *results);
    if (!results) return false;
    const ts_target *simd = ts_simd();
    const bool in_floats = fits_float32(actual->type) && fits_float32(expected->type) &&
                           vocabulary >= 2 * MIN_FLOAT_RUN;
    const ts_float_logits *floats = in_floats ? simd->float_logits : NULL;
    *tally = ts_empty_tally();
    logits_job job = {actual, expected,   simd, floats,  tolerance,
                      walk,   vocabulary, rows, results, tally};
    const bool done = ts_run_rounds(&walk, logits_task, merge_task, &job);
    ts_finish_tally(tally, tolerance);
    free(results);
    return done;
}
