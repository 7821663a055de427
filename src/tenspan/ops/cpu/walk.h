/* Cutting a pair of tensors into pieces, and sharing the pieces among tasks. The cuts depend on
   the tensors alone, so that sums come out the same on any number of threads. */
#pragma once

#include "view.h"

enum {
    PIECE_BYTES = 32 << 10,
    MAX_TASKS = 256,       /* in a round: enough to even out the threads' loads */
    LONGEST_TASK = 1 << 20, /* elements of a comparison: a millisecond or so */
};

typedef struct {
    _Alignas(64) char bytes[PIECE_BYTES];
} ts_piece_buffer;

/* The calling thread's two buffers, which a task may use until it returns. */
ts_piece_buffer *ts_piece_buffers(void);

/* A walk counts in steps: tiles if it has them, else elements. */
typedef struct {
    int64_t count;      /* elements in all */
    int64_t steps, steps_per_piece, steps_per_task, tasks;
    int64_t head_start; /* steps by which the first task falls short */

    /* Tiles, if `tile_rows` is not 0, cover planes of `height` rows, `row_step` apart. */
    int64_t tile_rows, tile_columns, height, width, row_step;
} ts_walk;

typedef struct {
    int64_t step, end;
} ts_cursor;

typedef enum { IN_FLAT_ORDER, IN_ANY_ORDER } ts_order;

/* Also merges the views' axes. No task but the last has much fewer than `least_task` elements, and
   none has twice `longest_task`. */
ts_walk ts_plan_walk(ts_view *a, ts_view *b, ts_order order, int64_t least_task,
                     int64_t longest_task);

/* Makes the pieces of a dense `dst` start on cache lines. */
void ts_align_pieces(ts_walk *walk, const ts_view *dst);

/* Runs task 0 on this thread, in the default floating-point mode. */
void ts_run_alone(ts_task task, void *context);

/* Runs every task in that mode, in rounds, which bound the wait for Ctrl-C. False if it was
   interrupted. */
bool ts_run_walk(const ts_walk *walk, ts_task task, void *context);

/* Likewise, in rounds of MAX_TASKS, which bound the scratch too. After each, this thread calls
   `merge` for its tasks, in order. */
bool ts_run_rounds(const ts_walk *walk, ts_task task, ts_task merge, void *context);

ts_cursor ts_start_task(const ts_walk *walk, int64_t task);
bool ts_next_piece(const ts_walk *walk, ts_cursor *cursor, ts_piece *piece);
