/* Moving blocks of a strided tensor to and from dense buffers. */
#pragma once

#include "kernels.h"

/* Some elements, named by their flat, row-major indices. One row is any range of them. Several
   rows are a tile: each lies along the last axis, and they follow one another along one other. */
typedef struct {
    int64_t first, rows, columns, row_step;
} ts_block;

INLINE int64_t block_size(const ts_block *block) { return block->rows * block->columns; }

/* The flat index of the block's i-th element. It rises with i. */
INLINE int64_t flat_index(const ts_block *block, int64_t i) {
    if (block->rows == 1) return block->first + i;
    return block->first + i / block->columns * block->row_step + i % block->columns;
}

/* Merges the axes that can be merged in both views, which may be one and the same, and drops those
   of length 1. Flat indices keep their meaning, and at least one axis is left. */
void ts_merge_axes(ts_view *a, ts_view *b);

/* Reorders and reverses the axes of both views alike, so that `leader` runs forward in memory. */
void ts_follow_memory(ts_view *leader, ts_view *follower);

/* The block's address if its elements lie dense and in order there, else NULL. */
char *ts_dense_block(const ts_view *view, const ts_block *block);

/* The block's elements, dense: where they are if possible, else gathered into `buffer`. */
const char *ts_read_block(const ts_view *view, const ts_block *block, char *buffer);

/* For `uncached`, see panel.h. */
void ts_write_block(const ts_view *view, const ts_block *block, const char *elements,
                    bool uncached);
