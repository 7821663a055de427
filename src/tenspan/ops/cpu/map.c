/* The loop behind copy, cast, fill and power, and the first three themselves. */
#include "map.h"

#include "panel.h"
#include "walk.h"

enum {
    LEAST_TASK_BYTES = 256 << 10, /* some tens of microseconds: about what waking a thread costs */
    LARGE_BYTES = 16 << 20,       /* an output that would not stay in the caches anyway */
};

typedef struct {
    const ts_view *dst, *src;
    const ts_mapping *mapping;
    ts_walk walk;
    bool uncached;
} map_job;

static void map_task(void *context, int64_t task) {
    const map_job *job = context;
    ts_block_buffer input, output;
    ts_cursor cursor = ts_start_task(&job->walk, task);
    for (ts_block block; ts_next_block(&job->walk, &cursor, &block);) {
        char *in_place = job->uncached ? NULL : ts_dense_block(job->dst, &block);
        char *staging = in_place ? in_place : output.bytes;
        const char *result = staging;
        if (job->mapping->apply)
            job->mapping->apply(job->mapping, staging, ts_read_block(job->src, &block, input.bytes),
                                block_size(&block));
        else
            result = ts_read_block(job->src, &block, staging);
        if (result != in_place) ts_write_block(job->dst, &block, result, job->uncached);
    }
    if (job->uncached) ts_finish_uncached();
}

/* The source is one element, repeated: it is mapped once, and one block serves for all. */
static void fill_task(void *context, int64_t task) {
    const map_job *job = context;
    const int64_t size = size_of(job->dst->type);
    char input[16], output[16];
    const char *value = ts_read_block(job->src, &(ts_block){.rows = 1, .columns = 1}, input);
    if (job->mapping->apply) {
        job->mapping->apply(job->mapping, output, value, 1);
        value = output;
    }
    ts_block_buffer repeated;
    ts_copy_panel((ts_panel){repeated.bytes, 0, 0, 1}, (ts_panel){(char *)value, 0, 0, 0}, 1,
                  min64(job->walk.steps_per_block, job->walk.count), size, false);

    ts_cursor cursor = ts_start_task(&job->walk, task);
    for (ts_block block; ts_next_block(&job->walk, &cursor, &block);)
        ts_write_block(job->dst, &block, repeated.bytes, job->uncached);
    if (job->uncached) ts_finish_uncached();
}

static bool is_one_element(const ts_view *view) {
    for (int axis = 0; axis < view->rank; axis++)
        if (view->strides[axis] != 0) return false;
    return true;
}

void ts_map(ts_view *dst, ts_view *src, const ts_mapping *mapping) {
    ts_follow_memory(dst, src);
    const bool fill = is_one_element(src);
    const int64_t size = max64(size_of(dst->type), size_of(src->type));
    map_job job = {
        .dst = dst,
        .src = src,
        .mapping = mapping,
        .walk = ts_plan_walk(dst, src, fill ? IN_FLAT_ORDER : IN_ANY_ORDER,
                             LEAST_TASK_BYTES / (size * mapping->cost)),
    };
    if (job.walk.count >= LARGE_BYTES / size_of(dst->type)) {
        job.uncached = true;
        ts_align_to_huge_pages(&job.walk, dst);
    }
    ts_run_walk(&job.walk, fill ? fill_task : map_task, &job);
}

typedef struct {
    ts_mapping mapping;
    ts_cast *cast;
    ts_dtype to, from;
    bool saturate;
} conversion;

static void apply_cast(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const conversion *self = (const conversion *)mapping;
    self->cast(dst, self->to, src, self->from, n, self->saturate);
}

void ts_convert(ts_view *dst, ts_view *src, bool saturate) {
    conversion self = {{apply_cast, 2}, ts_simd()->cast, dst->type, src->type, saturate};
    if (dst->type == src->type && !saturate) self.mapping = (ts_mapping){NULL, 1};
    ts_map(dst, src, &self.mapping);
}
