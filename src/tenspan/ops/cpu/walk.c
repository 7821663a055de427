#include "walk.h"

#include <time.h>

#ifdef __SSE2__
#include <xmmintrin.h>
#else
#include <fenv.h>
#endif

enum {
    RANGE_BYTES = 8 << 10, /* a piece in flat order: both sides' stay in the L1 cache */
    TILE_ROW_BYTES = 512,
    TILES_DOWN = 8,
    MIN_TILE = 64, /* elements; below it, finding a tile costs more than it saves */
    ROUND_MICROSECONDS = 100000,
};

/* The axis along which a view is denser than along its last, or -1. */
static int denser_axis(const ts_view *view) {
    int best = view->rank - 1;
    for (int axis = 0; axis < view->rank - 1; axis++)
        if (view->strides[axis] != 0 && abs64(view->strides[axis]) < abs64(view->strides[best]))
            best = axis;
    return best == view->rank - 1 ? -1 : best;
}

/* In flat order, a transposed view would give up one element of each cache line that it fetched. */
static void plan_tiles(ts_walk *walk, const ts_view *a, const ts_view *b, int64_t size) {
    const int last = a->rank - 1;
    int axis = denser_axis(a), other = denser_axis(b);
    if (axis < 0 || (other >= 0 && abs64(b->strides[last]) > abs64(a->strides[last]))) axis = other;
    if (axis < 0 || a->shape[axis] * a->shape[last] < MIN_TILE) return;

    walk->height = a->shape[axis];
    walk->width = a->shape[last];
    walk->row_step = 1;
    for (int inner = axis + 1; inner <= last; inner++) walk->row_step *= a->shape[inner];

    const int64_t area = PIECE_BYTES / size;
    int64_t columns = max64(min64(TILE_ROW_BYTES / size, 256), area / walk->height);
    walk->tile_columns = min64(columns, walk->width);
    walk->tile_rows = min64(area / walk->tile_columns, walk->height);
    walk->steps_per_piece = 1;
    walk->steps = walk->count / (walk->height * walk->width) *
                  divide_up(walk->height, walk->tile_rows) *
                  divide_up(walk->width, walk->tile_columns);
}

static void size_tasks(ts_walk *walk, int64_t least_steps, int64_t multiple) {
    walk->steps_per_task = divide_up(least_steps, multiple) * multiple;
    walk->tasks = divide_up(walk->head_start + walk->steps, walk->steps_per_task);
}

ts_walk ts_plan_walk(ts_view *a, ts_view *b, ts_order order, int64_t least_task,
                     int64_t longest_task) {
    const int64_t size = max64(size_of(a->type), size_of(b->type));
    ts_merge_axes(a, b);
    ts_walk walk = {.count = element_count(a), .steps_per_piece = RANGE_BYTES / size};
    walk.steps = walk.count;
    if (order == IN_ANY_ORDER) plan_tiles(&walk, a, b, size);

    if (walk.count < 2 * least_task) { /* a small call would notice the divisions */
        walk.steps_per_task = walk.steps;
        walk.tasks = 1;
    } else {
        int64_t tasks = min64(walk.count / least_task, MAX_TASKS);
        tasks = max64(tasks, walk.count / longest_task);
        size_tasks(&walk, divide_up(walk.steps, tasks), walk.steps_per_piece);
    }
    if (a->rank > 1) {
        ts_merge_axes(a, a);
        ts_merge_axes(b, b);
    }
    return walk;
}

void ts_align_pieces(ts_walk *walk, const ts_view *dst) {
    if (walk->tile_rows || !is_dense(dst)) return;
    const int64_t size = size_of(dst->type);
    walk->head_start = ((uintptr_t)dst->data + dst->origin * size) % LINE / size;
    size_tasks(walk, walk->steps_per_task, 1);
}

ts_cursor ts_start_task(const ts_walk *walk, int64_t task) {
    int64_t start = task * walk->steps_per_task - walk->head_start;
    return (ts_cursor){max64(start, 0), min64(start + walk->steps_per_task, walk->steps)};
}

/* Tiles are taken a few down, then across, so that both sides use each page several times while
   its address is still in the TLB. */
static ts_piece find_tile(const ts_walk *walk, int64_t number) {
    const int64_t across = divide_up(walk->width, walk->tile_columns);
    const int64_t down = divide_up(walk->height, walk->tile_rows);
    const int64_t between = walk->row_step / walk->width; /* the axes between the tile's two */
    const int64_t line = across * between;                /* tiles that share their rows */
    const int64_t outer = number / (down * line);
    number %= down * line;
    const int64_t top = number / (TILES_DOWN * line) * TILES_DOWN;
    const int64_t stack = min64(TILES_DOWN, down - top);
    number -= top * line;
    const int64_t row = (top + number % stack) * walk->tile_rows;
    number /= stack;
    const int64_t inner = number / across, column = number % across * walk->tile_columns;
    return (ts_piece){
        .first = (outer * walk->height + row) * walk->row_step + inner * walk->width + column,
        .rows = min64(walk->tile_rows, walk->height - row),
        .columns = min64(walk->tile_columns, walk->width - column),
        .row_step = walk->row_step,
    };
}

bool ts_next_piece(const ts_walk *walk, ts_cursor *cursor, ts_piece *piece) {
    if (cursor->step >= cursor->end) return false;
    if (walk->tile_rows) {
        *piece = find_tile(walk, cursor->step++);
        return true;
    }
    /* steps_per_piece is a power of two. */
    int64_t past_boundary = (cursor->step + walk->head_start) & (walk->steps_per_piece - 1);
    int64_t count = min64(walk->steps_per_piece - past_boundary, cursor->end - cursor->step);
    *piece = (ts_piece){.first = cursor->step, .rows = 1, .columns = count};
    cursor->step += count;
    return true;
}

/* ---- Running ---- */

ts_piece_buffer *ts_piece_buffers(void) { return SCRATCH(ts_piece_buffer, 2); }

static void (*run_parallel)(ts_task task, void *context, int64_t count);
static bool (*is_interrupted)(void);

void ts_use_hooks(void (*run)(ts_task, void *, int64_t), bool (*interrupted)(void)) {
    run_parallel = run;
    is_interrupted = interrupted;
}

typedef struct {
    ts_task task;
    void *context;
    int64_t first;
} wrapped_task;

/* A framework may have told this thread to flush subnormals to zero, which would change results. */
static void run_in_default_mode(void *context, int64_t index) {
    const wrapped_task *wrapped = context;
    index += wrapped->first;
#ifdef __SSE2__
    const unsigned mode = _mm_getcsr(), flags = 0x3F, default_mode = 0x1F80;
    const bool altered = (mode & ~flags) != default_mode;
    if (altered) _mm_setcsr(default_mode);
    wrapped->task(wrapped->context, index);
    if (altered) _mm_setcsr(mode);
#else
    fenv_t mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    wrapped->task(wrapped->context, index);
    fesetenv(&mode);
#endif
}

void ts_run_alone(ts_task task, void *context) {
    run_in_default_mode(&(wrapped_task){task, context, 0}, 0);
}

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Each round is sized by the pace of the last. Short ones would cost speed: threads idle at the
   end of each, and asking for signals may wait milliseconds for the GIL. */
bool ts_run_walk(const ts_walk *walk, ts_task task, void *context) {
    wrapped_task round = {task, context, 0};
    for (int64_t count = MAX_TASKS; walk->tasks - round.first >= 2 * count;) {
        const int64_t start = microseconds();
        run_parallel(run_in_default_mode, &round, count);
        const int64_t took = max64(microseconds() - start, ROUND_MICROSECONDS / 16);
        if (took > ROUND_MICROSECONDS / 4 && is_interrupted()) return false;
        round.first += count;
        count = max64(count * ROUND_MICROSECONDS / took, MAX_TASKS / 4);
    }
    run_parallel(run_in_default_mode, &round, walk->tasks - round.first);
    return true;
}

bool ts_run_rounds(const ts_walk *walk, ts_task task, ts_task merge, void *context) {
    for (int64_t first = 0; first < walk->tasks; first += MAX_TASKS) {
        if (first > 0 && is_interrupted()) return false;
        const int64_t count = min64(MAX_TASKS, walk->tasks - first);
        run_parallel(run_in_default_mode, &(wrapped_task){task, context, first}, count);
        for (int64_t number = first; number < first + count; number++) merge(context, number);
    }
    return true;
}
