/* Copying rectangles of elements between any two sets of strides. */
#include "vectors.h"

enum { SQUARE_BYTES = 16, RUNS_AHEAD = 8, SHORT_RUN = 1024, CACHED_ROWS = 256 };
enum { FOLLOWED_STEP = 2048, CROWDING_STEP = 512 }; /* in bytes */

/* The CPU's own prefetcher does not follow short runs that lie far apart. */
INLINE void prefetch_run(const char *start, int64_t bytes) {
    for (int64_t byte = 0; byte < bytes; byte += LINE) __builtin_prefetch(start + byte, 0, 2);
}

/* ---- Dense rows ---- */

INLINE void copy_uncached(char *dst, const char *src, int64_t bytes) {
    /* Only whole cache lines: part of one would cost more this way than it saves. */
    int64_t done = -(uintptr_t)dst % LINE;
    if (done) memcpy(dst, src, done);
    for (; done + LINE <= bytes; done += LINE)
        for (int i = 0; i < LINE; i += VECTOR_BYTES)
            store_uncached(dst + done + i, LOAD(f32v, src + done + i, 0));
    if (done < bytes) memcpy(dst + done, src + done, bytes - done);
}

/* At least one vector. The last may overlap the one before. */
INLINE void copy_vectors(char *dst, const char *src, int64_t bytes) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES) {
        memcpy(dst + at, src + at, VECTOR_BYTES);
        __asm__(""); /* or the loop becomes a call to memcpy */
    }
    memcpy(dst + bytes - VECTOR_BYTES, src + bytes - VECTOR_BYTES, VECTOR_BYTES);
}

/* Two moves, which may overlap, copy anything from `piece` bytes to twice that without a call. */
INLINE void copy_short_rows(char *dst, int64_t dst_step, const char *src, int64_t src_step,
                            int64_t rows, int64_t bytes, int64_t piece) {
    for (; rows--; dst += dst_step, src += src_step) {
        memcpy(dst, src, piece);
        memcpy(dst + bytes - piece, src + bytes - piece, piece);
    }
}

static void copy_rows(char *dst, int64_t dst_step, const char *src, int64_t src_step, int64_t rows,
                      int64_t bytes, bool uncached) {
    if (uncached && bytes >= 4 * LINE)
        for (; rows--; dst += dst_step, src += src_step) copy_uncached(dst, src, bytes);
    else if (bytes > SHORT_RUN)
        for (; rows--; dst += dst_step, src += src_step) memcpy(dst, src, bytes);
    else if (bytes >= VECTOR_BYTES)
        for (const bool far_apart = abs64(src_step) > bytes + 4 * LINE; rows--;
             dst += dst_step, src += src_step) {
            if (far_apart) prefetch_run(src + RUNS_AHEAD * src_step, bytes);
            copy_vectors(dst, src, bytes);
        }
    else if (bytes >= 32)
        copy_short_rows(dst, dst_step, src, src_step, rows, bytes, 32);
    else if (bytes >= 16)
        copy_short_rows(dst, dst_step, src, src_step, rows, bytes, 16);
    else if (bytes >= 8)
        copy_short_rows(dst, dst_step, src, src_step, rows, bytes, 8);
    else if (bytes >= 4)
        copy_short_rows(dst, dst_step, src, src_step, rows, bytes, 4);
    else if (bytes >= 2)
        copy_short_rows(dst, dst_step, src, src_step, rows, bytes, 2);
    else
        copy_short_rows(dst, dst_step, src, src_step, rows, bytes, 1);
}

/* ---- Any strides ---- */

INLINE char *element(ts_panel panel, int64_t row, int64_t column, int64_t size) {
    return panel.data +
           (panel.offset + row * panel.row_stride + column * panel.column_stride) * size;
}

INLINE ts_panel transposed(ts_panel panel) {
    return (ts_panel){panel.data, panel.offset, panel.column_stride, panel.row_stride};
}

INLINE ts_panel starting_at(ts_panel panel, int64_t row, int64_t column) {
    panel.offset += row * panel.row_stride + column * panel.column_stride;
    return panel;
}

INLINE void copy_run(char *restrict dst, int64_t dst_stride, const char *restrict src,
                     int64_t src_stride, int64_t n, int64_t size) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < n; i++)
        memcpy(dst + i * dst_stride * size, src + i * src_stride * size, size);
}

/* For a constant stride, which the compiler vectorises. */
INLINE void pick(char *dst, const char *src, int stride, int64_t n, int size) {
    const int step = 2 * LINE / size;
    for (; n >= step; n -= step, dst += 2 * LINE, src += 2 * LINE * stride) {
        prefetch_lines_ahead(src, 2 * LINE * stride);
        copy_run(dst, 1, src, stride, step, size);
    }
    copy_run(dst, 1, src, stride, n, size);
}

INLINE void repeat(char *dst, const char *element, int64_t n, int size) {
    const int64_t bytes = n * size;
    if (bytes < VECTOR_BYTES) {
        for (int64_t at = 0; at < bytes; at += size) memcpy(dst + at, element, size);
        return;
    }
    uint64_t halves[2] = {0};
    memcpy(halves, element, size);
    if (size < 16) halves[1] = halves[0] *= UINT64_MAX / (UINT64_MAX >> (64 - 8 * size));
    u64v words;
    for (int lane = 0; lane < LANES64; lane++) words[lane] = halves[lane % 2];
    STORE(dst, 0, words);
    /* Aligned stores are quicker, if they still start on an element. */
    int64_t at = (uintptr_t)dst % size ? 0 : -(uintptr_t)dst % VECTOR_BYTES;
#pragma GCC unroll 4
    for (; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES) STORE(dst + at, 0, words);
    STORE(dst + bytes - VECTOR_BYTES, 0, words);
}

void FOR_TARGET(ts_repeat)(char *dst, const char *element, int64_t n, int64_t size) {
    switch (size) {
    case 1: repeat(dst, element, n, 1); break;
    case 2: repeat(dst, element, n, 2); break;
    case 4: repeat(dst, element, n, 4); break;
    case 8: repeat(dst, element, n, 8); break;
    default: repeat(dst, element, n, 16);
    }
}

/* Elements of 2 to 8 bytes, several to a store, since a CPU makes fewer stores than loads. */
INLINE void gather(char *restrict dst, const char *restrict src, int64_t stride, int64_t n,
                   int size) {
    const int lanes = SQUARE_BYTES / size;
#pragma GCC unroll 2
    for (; n >= lanes; n -= lanes, dst += SQUARE_BYTES, src += lanes * stride * size) {
        VECTOR(uint16_t, 8) shorts = {0};
        VECTOR(uint32_t, 4) words = {0};
        VECTOR(uint64_t, 2) longs = {0};
#pragma GCC unroll 8
        for (int i = 0; i < lanes; i++)
            if (size == 2)
                shorts[i] = LOAD(VECTOR(uint16_t, 1), src, i * stride)[0];
            else if (size == 4)
                words[i] = LOAD(VECTOR(uint32_t, 1), src, i * stride)[0];
            else
                longs[i] = LOAD(VECTOR(uint64_t, 1), src, i * stride)[0];
        const void *gathered = size == 2 ? &shorts : size == 4 ? &words : (void *)&longs;
        memcpy(dst, gathered, SQUARE_BYTES);
    }
    copy_run(dst, 1, src, stride, n, size);
}

INLINE void copy_sized_elements(ts_panel dst, ts_panel src, int64_t rows, int64_t columns,
                                int64_t size) {
    for (int64_t row = 0; row < rows; row++) {
        char *to = element(dst, row, 0, size);
        const char *from = element(src, row, 0, size);
        /* Spelt out, the common strides are vectorised. */
        if (dst.column_stride != 1 || (size == 16 && src.column_stride != 0))
            copy_run(to, dst.column_stride, from, src.column_stride, columns, size);
        else if (src.column_stride == 0)
            repeat(to, from, columns, size);
        else if (src.column_stride == -1)
            copy_run(to, 1, from, -1, columns, size);
        else if (src.column_stride == 2)
            pick(to, from, 2, columns, size);
        else if (src.column_stride == 3 && size <= 4)
            pick(to, from, 3, columns, size);
        else if (src.column_stride == 4 && size == 1)
            pick(to, from, 4, columns, size);
        else if (size == 1 || (size < 8 && abs64(src.column_stride) * size >= LINE))
            copy_run(to, 1, from, src.column_stride, columns, size);
        else
            gather(to, from, src.column_stride, columns, size);
    }
}

static void copy_elements(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int size) {
    if (rows == 0 || columns == 0) return;
    if (columns < 8 && rows > columns) { /* a short inner loop would be mostly overhead */
        for (int64_t top = 0; top < rows; top += CACHED_ROWS)
            copy_elements(transposed(starting_at(dst, top, 0)),
                          transposed(starting_at(src, top, 0)), columns,
                          min64(CACHED_ROWS, rows - top), size);
        return;
    }
    switch (size) {
    case 1: copy_sized_elements(dst, src, rows, columns, 1); break;
    case 2: copy_sized_elements(dst, src, rows, columns, 2); break;
    case 4: copy_sized_elements(dst, src, rows, columns, 4); break;
    case 8: copy_sized_elements(dst, src, rows, columns, 8); break;
    default: copy_sized_elements(dst, src, rows, columns, 16);
    }
}

/* ---- Transposes ---- */

typedef uint8_t vector __attribute__((vector_size(SQUARE_BYTES)));

/* Where byte b of an interleaving of two vectors' halves comes from. */
#define ZIP1(b, size, half)                                                                      \
    ((b) / (size) % 2 * SQUARE_BYTES + (half) * SQUARE_BYTES / 2 + (b) / (2 * (size)) * (size) + \
     (b) % (size))
#define ZIP4(b, s, h) ZIP1(b, s, h), ZIP1(b + 1, s, h), ZIP1(b + 2, s, h), ZIP1(b + 3, s, h)
#define ZIP16(s, h) ZIP4(0, s, h), ZIP4(4, s, h), ZIP4(8, s, h), ZIP4(12, s, h)
#ifdef __clang__
#define ZIP(a, b, size, half) __builtin_shufflevector(a, b, ZIP16(size, half))
#else
#define ZIP(a, b, size, half) __builtin_shuffle(a, b, (vector){ZIP16(size, half)})
#endif
#define ZIP_ANY(a, b, size, half)     \
    (size == 1   ? ZIP(a, b, 1, half) \
     : size == 2 ? ZIP(a, b, 2, half) \
     : size == 4 ? ZIP(a, b, 4, half) \
                 : ZIP(a, b, 8, half))

/* Interleaving the two halves of n vectors, log₂ n times over, transposes them. */
INLINE void transpose_square(char *dst, int64_t dst_step, const char *src, int64_t src_step,
                             int size) {
    const int n = SQUARE_BYTES / size;
    vector now[SQUARE_BYTES], next[SQUARE_BYTES];
    for (int i = 0; i < n; i++) memcpy(&now[i], src + i * src_step, SQUARE_BYTES);
#pragma GCC unroll 4
    for (int round = 1; round < n; round *= 2) {
        for (int i = 0; i < n / 2; i++) {
            next[2 * i] = ZIP_ANY(now[i], now[i + n / 2], size, 0);
            next[2 * i + 1] = ZIP_ANY(now[i], now[i + n / 2], size, 1);
        }
        for (int i = 0; i < n; i++) now[i] = next[i];
    }
    for (int i = 0; i < n; i++) memcpy(dst + i * dst_step, &now[i], SQUARE_BYTES);
}

/* The columns that are transposed together. */
INLINE int band(int size) { return size == 8 ? LINE / size : SQUARE_BYTES / size; }

/* dst has dense rows and src dense columns, in whole squares and bands. */
INLINE void transpose(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int size) {
    const int side = SQUARE_BYTES / size, step = band(size);
    const int64_t dst_step = dst.row_stride * size, src_step = src.column_stride * size;
    for (int64_t column = 0; column < columns; column += step) {
        char *to = element(dst, 0, column, size);
        const char *from = element(src, 0, column, size);
        for (int64_t ahead = RUNS_AHEAD; ahead < RUNS_AHEAD + step; ahead++)
            prefetch_run(from + ahead * src_step, min64(rows * size, SHORT_RUN));
        for (int64_t row = 0; row < rows; row += side)
            for (int across = 0; across < step; across += side)
                transpose_square(to + row * dst_step + across * size, dst_step,
                                 from + row * size + across * src_step, src_step, size);
    }
}

/* Squares of two elements save little, and scatter the stores that a gather keeps in order. But a
   gather needs steps that the CPU's prefetcher follows, and that spread over the cache's sets. */
INLINE bool suits_gather(int64_t step, int size) {
    return size == 8 && abs64(step) < FOLLOWED_STEP && step % CROWDING_STEP != 0;
}

INLINE void copy_sized(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int size) {
    const int side = SQUARE_BYTES / size;
    const bool is_transpose =
        dst.column_stride == 1 && src.row_stride == 1 && src.column_stride != 0;
    if (is_transpose && side > 1 && rows >= max64(side, 4) &&
        !suits_gather(src.column_stride * size, size)) {
        int64_t whole_rows = rows - rows % side, whole_columns = columns - columns % band(size);
        transpose(dst, src, whole_rows, whole_columns, size);
        copy_elements(starting_at(dst, whole_rows, 0), starting_at(src, whole_rows, 0),
                      rows - whole_rows, whole_columns, size);
        dst = starting_at(dst, 0, whole_columns);
        src = starting_at(src, 0, whole_columns);
        columns -= whole_columns;
    }
    copy_elements(dst, src, rows, columns, size);
}

void FOR_TARGET(ts_copy_panel)(ts_panel dst, ts_panel src, int64_t rows, int64_t columns,
                               int64_t size, bool uncached) {
    if (dst.column_stride == 1 && src.column_stride == 1) {
        copy_rows(element(dst, 0, 0, size), dst.row_stride * size, element(src, 0, 0, size),
                  src.row_stride * size, rows, columns * size, uncached);
        return;
    }
    switch (size) {
    case 1: copy_sized(dst, src, rows, columns, 1); break;
    case 2: copy_sized(dst, src, rows, columns, 2); break;
    case 4: copy_sized(dst, src, rows, columns, 4); break;
    case 8: copy_sized(dst, src, rows, columns, 8); break;
    default: copy_sized(dst, src, rows, columns, 16);
    }
}
