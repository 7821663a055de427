/* The loop behind copy, cast, fill and power. */
#include "map.h"

#include <string.h>

#include "walk.h"

enum {
    /* Work is counted in bytes of a plain copy. */
    MIN_SHARED_WORK = 512 << 10, /* some tens of microseconds: about what waking a thread costs */
    MIN_TASK_WORK = 64 << 10,
    LONGEST_TASK_WORK = 1 << 20,
    STRIDED_WORK = 16, /* for each element, whatever its size */

    /* Outputs that would not stay in the caches anyway. */
    LARGE_BYTES = 32 << 20,
    LARGE_TILED_BYTES = 16 << 20,

    LONG_ROW = 128, /* elements that repay a call of the mapping */
    BATCH = 64,
    FEW_PLANES = 8,
    WHOLE_TASK = 1 << 30,
};

typedef struct {
    const ts_view *dst, *src;
    const ts_mapping *mapping;
    ts_walk walk;
    bool uncached;
} map_job;

/* ---- Row by row ---- */

/* Where the rows of a view's last axis start, from some element on. */
typedef struct {
    const ts_view *view;
    int64_t offset, index[MAX_RANK];
} row_cursor;

INLINE int64_t rest_of_row(const row_cursor *at) {
    return at->view->shape[at->view->rank - 1] - at->index[at->view->rank - 1];
}

INLINE char *address(const row_cursor *at) {
    return at->view->data + at->offset * size_of(at->view->type);
}

INLINE void advance(row_cursor *at, int64_t count) {
    const ts_view *view = at->view;
    int axis = view->rank - 1;
    at->index[axis] += count;
    at->offset += count * view->strides[axis];
    for (; axis > 0 && at->index[axis] == view->shape[axis]; axis--) {
        at->offset += view->strides[axis - 1] - view->shape[axis] * view->strides[axis];
        at->index[axis] = 0;
        at->index[axis - 1]++;
    }
}

/* The parts of a task that lie within one row on both sides. */
typedef struct {
    row_cursor dst, src;
    int64_t left;
} run_cursor;

INLINE void start_runs(run_cursor *at, const map_job *job, int64_t task) {
    const ts_cursor range = ts_start_task(&job->walk, task);
    at->dst.offset = ts_locate(at->dst.view = job->dst, range.step, at->dst.index);
    at->src.offset = ts_locate(at->src.view = job->src, range.step, at->src.index);
    at->left = range.end - range.step;
}

/* Gives the run's length. */
INLINE int64_t next_run(run_cursor *at, char **dst, char **src) {
    const int64_t n = min64(at->left, min64(rest_of_row(&at->dst), rest_of_row(&at->src)));
    *dst = address(&at->dst);
    *src = address(&at->src);
    advance(&at->dst, n);
    advance(&at->src, n);
    at->left -= n;
    return n;
}

/* Long, dense rows need no buffer. */
static void dense_rows_task(void *context, int64_t task) {
    const map_job *job = context;
    run_cursor at;
    for (start_runs(&at, job, task); at.left > 0;) {
        char *dst, *src;
        const int64_t n = next_run(&at, &dst, &src);
        if (job->mapping->apply)
            job->mapping->apply(job->mapping, dst, src, n);
        else
            memcpy(dst, src, n * size_of(job->dst->type));
    }
}

/* Two dense tensors, with a large output. Short steps keep reading and writing in step. */
static void streaming_task(void *context, int64_t task) {
    const map_job *job = context;
    const int64_t dst_size = size_of(job->dst->type), src_size = size_of(job->src->type);
    run_cursor at;
    char *dst, *src;
    start_runs(&at, job, task);
    char *staging = ts_piece_buffers()->bytes;
    for (int64_t left = next_run(&at, &dst, &src), n; left > 0; left -= n) {
        n = left;
        if (job->mapping->apply) {
            n = min64(left, CHUNK - (uintptr_t)dst % LINE / dst_size);
            job->mapping->apply(job->mapping, staging, src, n);
        }
        const ts_panel result = {job->mapping->apply ? staging : src, 0, 0, 1};
        ts_simd()->copy_panel((ts_panel){dst, 0, 0, 1}, result, 1, n, dst_size, true);
        dst += n * dst_size;
        src += n * src_size;
    }
    ts_finish_uncached();
}

void ts_copy_uncached(char *dst, const char *src, int64_t bytes) {
    ts_simd()->copy_panel((ts_panel){dst, 0, 0, 1}, (ts_panel){(char *)src, 0, 0, 1}, 1, bytes, 1,
                          true);
    ts_finish_uncached();
}

/* Each row of the source repeats one element, so only that is mapped, for several rows at once. */
static void repeating_rows_task(void *context, int64_t task) {
    const map_job *job = context;
    const int64_t dst_size = size_of(job->dst->type), src_size = size_of(job->src->type);
    run_cursor at;
    for (start_runs(&at, job, task); at.left > 0;) {
        char *rows[BATCH], *src, input[BATCH * 16], output[BATCH * 16];
        int64_t lengths[BATCH], count = 0;
        for (; count < BATCH && at.left > 0; count++) {
            lengths[count] = next_run(&at, &rows[count], &src);
            memcpy(input + count * src_size, src, src_size);
        }
        const char *values = input;
        if (job->mapping->apply) {
            job->mapping->apply(job->mapping, output, input, count);
            values = output;
        }
        for (int i = 0; i < count; i++)
            ts_simd()->repeat(rows[i], values + i * dst_size, lengths[i], dst_size);
    }
}

static bool has_long_rows(const ts_view *view, int64_t stride, int64_t least) {
    const int last = view->rank - 1;
    return view->strides[last] == stride && !is_packed(view->type) &&
           (last == 0 || view->shape[last] >= least);
}

/* NULL if the rows suit none of these. Panels are quicker at a plain copy of several rows. */
static ts_task choose_rows_task(const map_job *job) {
    if (job->walk.tile_rows) return NULL;
    if (job->uncached) return is_dense(job->dst) && is_dense(job->src) ? streaming_task : NULL;
    const int64_t least = job->mapping->apply ? LONG_ROW : INT64_MAX;
    if (!has_long_rows(job->dst, 1, least)) return NULL;
    if (has_long_rows(job->src, 1, least)) return dense_rows_task;
    return has_long_rows(job->src, 0, least) ? repeating_rows_task : NULL;
}

/* ---- Through buffers ---- */

static void map_task(void *context, int64_t task) {
    const map_job *job = context;
    ts_piece_buffer *input = ts_piece_buffers(), *output = input + 1;
    ts_cursor cursor = ts_start_task(&job->walk, task);
    for (ts_piece piece; ts_next_piece(&job->walk, &cursor, &piece);) {
        if (!job->mapping->apply && !job->uncached && ts_copy_tile(job->dst, job->src, &piece))
            continue;
        char *in_place = job->uncached ? NULL : ts_dense_piece(job->dst, &piece);
        char *staging = in_place ? in_place : output->bytes;
        const char *result = staging;
        if (job->mapping->apply)
            job->mapping->apply(job->mapping, staging,
                                ts_read_piece(job->src, &piece, input->bytes), piece_size(&piece));
        else
            result = ts_read_piece(job->src, &piece, staging);
        if (result != in_place) ts_write_piece(job->dst, &piece, result, job->uncached);
    }
    if (job->uncached) ts_finish_uncached();
}

/* The source is one element, repeated: it is mapped once, and one piece serves for all. */
static void fill_task(void *context, int64_t task) {
    const map_job *job = context;
    const int64_t size = size_of(job->dst->type);
    char input[16], output[16];
    const char *value = ts_read_piece(job->src, &(ts_piece){.rows = 1, .columns = 1}, input);
    if (job->mapping->apply) {
        job->mapping->apply(job->mapping, output, value, 1);
        value = output;
    }
    char *repeated = ts_piece_buffers()->bytes;
    ts_simd()->repeat(repeated, value, min64(job->walk.steps_per_piece, job->walk.count), size);

    ts_cursor cursor = ts_start_task(&job->walk, task);
    for (ts_piece piece; ts_next_piece(&job->walk, &cursor, &piece);)
        ts_write_piece(job->dst, &piece, repeated, job->uncached);
    if (job->uncached) ts_finish_uncached();
}

static bool is_one_element(const ts_view *view) {
    for (int axis = 0; axis < view->rank; axis++)
        if (view->strides[axis] != 0) return false;
    return true;
}

static bool skips_elements(const ts_view *view) { return abs64(view->strides[view->rank - 1]) > 1; }

/* Of one element. */
static int64_t work_of(const ts_view *dst, const ts_view *src, int cost) {
    const bool strided = skips_elements(dst) || skips_elements(src);
    return cost * max64(size_of(dst->type), size_of(src->type)) + (strided ? STRIDED_WORK : 0);
}

static bool map_by_plan(ts_view *dst, ts_view *src, const ts_mapping *mapping, int64_t work,
                        bool alone) {
    const bool fill = is_one_element(src);
    map_job job = {
        .dst = dst,
        .src = src,
        .mapping = mapping,
        .walk = ts_plan_walk(dst, src, fill ? IN_FLAT_ORDER : IN_ANY_ORDER,
                             alone ? element_count(dst) : MIN_TASK_WORK / work,
                             LONGEST_TASK_WORK / work),
    };
    const bool tiled = job.walk.tile_rows;
    const bool asked = mapping->uncached && !alone;
    /* Otherwise, bypassing the caches is not worth a buffer that nothing else needs. */
    const bool unbuffered =
        !asked && !tiled && !fill && !mapping->apply && is_dense(dst) != is_dense(src);
    const int64_t large = (tiled ? LARGE_TILED_BYTES : LARGE_BYTES) / size_of(dst->type);
    job.uncached = asked || (!unbuffered && job.walk.count >= large);
    if (unbuffered) job.walk.steps_per_piece = WHOLE_TASK;
    if (job.walk.tasks > 1) ts_align_pieces(&job.walk, dst);

    ts_task task = choose_rows_task(&job);
    if (!task) task = fill ? fill_task : map_task;
    return ts_run_walk(&job.walk, task, &job);
}

/* ---- Without a plan, which a small call would notice ---- */

typedef struct {
    const ts_view *dst, *src;
    const ts_mapping *mapping;
} dense_job;

INLINE char *start_of(const ts_view *view) {
    return view->data + view->origin * size_of(view->type);
}

static void dense_task(void *context, int64_t task) {
    const dense_job *job = context;
    job->mapping->apply(job->mapping, start_of(job->dst), start_of(job->src), job->dst->shape[0]);
}

static void dense_fill_task(void *context, int64_t task) {
    const dense_job *job = context;
    char value[16];
    job->mapping->apply(job->mapping, value, start_of(job->src), 1);
    ts_simd()->repeat(start_of(job->dst), value, job->dst->shape[0], size_of(job->dst->type));
}

/* One place along the first of three axes, or the whole of one or two. */
INLINE ts_panel plane_of(const ts_view *view, int64_t plane) {
    return (ts_panel){view->data, view->origin + plane * view->strides[0],
                      view->strides[view->rank == 3], view->strides[view->rank - 1]};
}

static void copy_planes(const ts_view *dst, const ts_view *src) {
    const int rank = dst->rank;
    const int64_t rows = rank > 1 ? dst->shape[rank - 2] : 1, columns = dst->shape[rank - 1];
    for (int64_t plane = 0; plane < (rank == 3 ? dst->shape[0] : 1); plane++)
        ts_simd()->copy_panel(plane_of(dst, plane), plane_of(src, plane), rows, columns,
                              size_of(dst->type), false);
}

static bool has_few_planes(const ts_view *view) {
    return view->rank < 3 || (view->rank == 3 && view->shape[0] <= FEW_PLANES);
}

bool ts_map(ts_view *dst, ts_view *src, const ts_mapping *mapping) {
    ts_follow_memory(dst, src);
    const int64_t count = element_count(dst);
    const int64_t work = work_of(dst, src, mapping->cost);
    const bool alone = count < MIN_SHARED_WORK && count * work < MIN_SHARED_WORK;
    if (alone && mapping->apply && is_dense(dst) && is_dense(src)) {
        ts_run_alone(dense_task, &(dense_job){dst, src, mapping});
    } else if (alone && mapping->apply && is_dense(dst) && is_one_element(src) &&
               !is_packed(src->type)) {
        ts_run_alone(dense_fill_task, &(dense_job){dst, src, mapping});
    } else if (alone && !mapping->apply && has_few_planes(dst) && !is_packed(dst->type) &&
               count * size_of(dst->type) <= PIECE_BYTES) {
        copy_planes(dst, src);
    } else {
        return map_by_plan(dst, src, mapping, work, alone);
    }
    return true;
}
