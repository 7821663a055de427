/* Moving pieces of a strided tensor to and from dense buffers. */
#pragma once

#include "kernels.h"

/* Some elements, named by their flat, row-major indices. One row is any range of them. Several
   rows are a tile: each lies along the last axis, and they follow one another along one other. */
typedef struct {
    int64_t first, rows, columns, row_step;
} ts_piece;

INLINE int64_t piece_size(const ts_piece *piece) { return piece->rows * piece->columns; }

/* The flat index of the piece's i-th element. It rises with i. */
INLINE int64_t flat_index(const ts_piece *piece, int64_t i) {
    if (piece->rows == 1) return piece->first + i;
    return piece->first + i / piece->columns * piece->row_step + i % piece->columns;
}

INLINE int64_t element_count(const ts_view *view) {
    int64_t count = 1;
    for (int axis = 0; axis < view->rank; axis++) count *= view->shape[axis];
    return count;
}

/* Of a view whose axes have been merged: whether it is one run of whole bytes. */
INLINE bool is_dense(const ts_view *view) {
    return view->rank == 1 && view->strides[0] == 1 && !is_packed(view->type);
}

/* Merges the axes that can be merged in both views, which may be one and the same, and drops those
   of length 1. Flat indices keep their meaning, and at least one axis is left. */
void ts_merge_axes(ts_view *a, ts_view *b);

/* Reorders and reverses the axes of both views alike, so that `leader` runs forward in memory. */
void ts_follow_memory(ts_view *leader, ts_view *follower);

/* Elements from `data` to the one with a flat index. Also gives its index on each axis. */
int64_t ts_locate(const ts_view *view, int64_t flat, int64_t *index);

/* The piece's address if its elements lie dense and in order there, else NULL. */
char *ts_dense_piece(const ts_view *view, const ts_piece *piece);

/* The piece's elements, dense: where they are if possible, else gathered into `buffer`. */
const char *ts_read_piece(const ts_view *view, const ts_piece *piece, char *buffer);

/* Copies a tile with no buffer between. False, with nothing done, if a buffer would be quicker. */
bool ts_copy_tile(const ts_view *dst, const ts_view *src, const ts_piece *piece);

/* For `uncached`, see panel.h. */
void ts_write_piece(const ts_view *view, const ts_piece *piece, const char *elements,
                    bool uncached);
