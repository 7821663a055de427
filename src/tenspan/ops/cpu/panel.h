/* Copying rectangles of elements between any two sets of strides. */
#pragma once

#include "dtypes.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

/* Element (r, c) lies `offset + r·row_stride + c·column_stride` elements from `data`. */
typedef struct {
    char *data;
    int64_t offset, row_stride, column_stride;
} ts_panel;

/* With `uncached`, long rows go to memory past the caches, which saves reading what they replace.
   Call ts_finish_uncached before another thread may look. */
typedef void ts_copy_panel(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int64_t size,
                           bool uncached);

/* Writes n copies of an element. */
typedef void ts_repeat(char *dst, const char *element, int64_t n, int64_t size);

INLINE void ts_finish_uncached(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Between 4-bit elements and a dense buffer that has one in the low half of each byte. */
void ts_unpack_panel(uint8_t *dst, ts_panel src, int64_t rows, int64_t columns);
void ts_pack_panel(ts_panel dst, const uint8_t *src, int64_t rows, int64_t columns);
