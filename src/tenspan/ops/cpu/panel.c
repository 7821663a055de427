/* These loops wait for memory, so 16-byte vectors do as well as wider ones: one build serves. */
#include "panel.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE = 64, VECTOR = 16, RUNS_AHEAD = 8, SHORT_RUN = 1024 };

/* The CPU's own prefetcher does not follow short runs that lie far apart. */
INLINE void prefetch_run(const char *start, int64_t bytes) {
    for (int64_t byte = 0; byte < bytes; byte += LINE) __builtin_prefetch(start + byte, 0, 2);
}

/* ---- Dense rows ---- */

static void copy_uncached(char *dst, const char *src, int64_t bytes) {
    int64_t done = 0;
#ifdef __SSE2__
    /* Only whole cache lines: part of one would cost more this way than it saves. */
    done = -(uintptr_t)dst % LINE;
    if (done) memcpy(dst, src, done);
    for (; done + LINE <= bytes; done += LINE)
        for (int64_t i = done; i < done + LINE; i += VECTOR)
            _mm_stream_si128((__m128i *)(dst + i), _mm_loadu_si128((const __m128i *)(src + i)));
#endif
    if (done < bytes) memcpy(dst + done, src + done, bytes - done);
}

void ts_finish_uncached(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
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
    else if (bytes > 32)
        for (; rows--; dst += dst_step, src += src_step) {
            if (bytes <= SHORT_RUN && rows >= RUNS_AHEAD)
                prefetch_run(src + RUNS_AHEAD * src_step, bytes);
            memcpy(dst, src, bytes);
        }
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

INLINE void copy_elements(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int64_t size) {
    if (columns < 8 && rows > columns) { /* a short inner loop would be mostly overhead */
        dst = transposed(dst);
        src = transposed(src);
        int64_t count = rows;
        rows = columns;
        columns = count;
    }
    for (int64_t row = 0; row < rows; row++) {
        char *to = element(dst, row, 0, size);
        const char *from = element(src, row, 0, size);
        /* Spelt out, the common strides are vectorised. */
        if (dst.column_stride == 1 && src.column_stride == 0)
            copy_run(to, 1, from, 0, columns, size);
        else if (dst.column_stride == 1 && src.column_stride == 2)
            copy_run(to, 1, from, 2, columns, size);
        else
            copy_run(to, dst.column_stride, from, src.column_stride, columns, size);
    }
}

/* ---- Transposes ---- */

typedef uint8_t vector __attribute__((vector_size(VECTOR)));

/* Where byte b of an interleaving of two vectors' halves comes from. */
#define ZIP1(b, size, half) \
    ((b) / (size) % 2 * VECTOR + (half) * VECTOR / 2 + (b) / (2 * (size)) * (size) + (b) % (size))
#define ZIP4(b, s, h) ZIP1(b, s, h), ZIP1(b + 1, s, h), ZIP1(b + 2, s, h), ZIP1(b + 3, s, h)
#define ZIP16(s, h) ZIP4(0, s, h), ZIP4(4, s, h), ZIP4(8, s, h), ZIP4(12, s, h)
#ifdef __clang__
#define ZIP(a, b, size, half) __builtin_shufflevector(a, b, ZIP16(size, half))
#else
#define ZIP(a, b, size, half) __builtin_shuffle(a, b, (vector){ZIP16(size, half)})
#endif
#define ZIP_ANY(a, b, size, half)      \
    (size == 1   ? ZIP(a, b, 1, half)  \
     : size == 2 ? ZIP(a, b, 2, half)  \
     : size == 4 ? ZIP(a, b, 4, half)  \
                 : ZIP(a, b, 8, half))

/* Interleaving the two halves of n vectors, log₂ n times over, transposes them. */
INLINE void transpose_square(char *dst, int64_t dst_step, const char *src, int64_t src_step,
                             int size) {
    const int n = VECTOR / size;
    vector now[VECTOR], next[VECTOR];
    for (int i = 0; i < n; i++) memcpy(&now[i], src + i * src_step, VECTOR);
#pragma GCC unroll 4
    for (int round = 1; round < n; round *= 2) {
        for (int i = 0; i < n / 2; i++) {
            next[2 * i] = ZIP_ANY(now[i], now[i + n / 2], size, 0);
            next[2 * i + 1] = ZIP_ANY(now[i], now[i + n / 2], size, 1);
        }
        for (int i = 0; i < n; i++) now[i] = next[i];
    }
    for (int i = 0; i < n; i++) memcpy(dst + i * dst_step, &now[i], VECTOR);
}

/* dst has dense rows and src dense columns; both counts are multiples of the square's side. */
INLINE void transpose(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int size) {
    const int side = VECTOR / size;
    const int64_t dst_step = dst.row_stride * size, src_step = src.column_stride * size;
    for (int64_t column = 0; column < columns; column += side) {
        char *to = element(dst, 0, column, size);
        const char *from = element(src, 0, column, size);
        for (int64_t ahead = RUNS_AHEAD; ahead < RUNS_AHEAD + side; ahead++)
            prefetch_run(from + ahead * src_step, min64(rows * size, SHORT_RUN));
        for (int64_t row = 0; row < rows; row += side)
            transpose_square(to + row * dst_step, dst_step, from + row * size, src_step, size);
    }
}

INLINE void copy_sized(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int size) {
    const int side = VECTOR / size;
    if (side > 1 && dst.column_stride == 1 && src.row_stride == 1 && rows >= side) {
        int64_t whole_rows = rows - rows % side, whole_columns = columns - columns % side;
        transpose(dst, src, whole_rows, whole_columns, size);
        copy_elements(starting_at(dst, whole_rows, 0), starting_at(src, whole_rows, 0),
                      rows - whole_rows, whole_columns, size);
        dst = starting_at(dst, 0, whole_columns);
        src = starting_at(src, 0, whole_columns);
        columns -= whole_columns;
    }
    copy_elements(dst, src, rows, columns, size);
}

void ts_copy_panel(ts_panel dst, ts_panel src, int64_t rows, int64_t columns, int64_t size,
                   bool uncached) {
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

/* ---- 4-bit elements, low half first ---- */

INLINE uint8_t read_nibble(const uint8_t *data, int64_t place) {
    return data[place >> 1] >> 4 * (place & 1) & 0xF;
}

/* Atomic, because another thread may be writing the other half of the byte. */
INLINE void write_nibble(uint8_t *data, int64_t place, uint8_t value) {
    uint8_t *byte = data + (place >> 1);
    int shift = 4 * (place & 1);
    uint8_t change = (__atomic_load_n(byte, __ATOMIC_RELAXED) ^ value << shift) & 0xF << shift;
    if (change) __atomic_fetch_xor(byte, change, __ATOMIC_RELAXED);
}

void ts_unpack_panel(uint8_t *restrict dst, ts_panel src, int64_t rows, int64_t columns) {
    const uint8_t *data = (const uint8_t *)src.data;
    for (int64_t row = 0; row < rows; row++, dst += columns) {
        int64_t start = src.offset + row * src.row_stride, i = 0;
        if (src.column_stride == 1) {
            if (start & 1) dst[i++] = read_nibble(data, start);
            for (const uint8_t *byte = data + ((start + i) >> 1); i + 1 < columns; i += 2, byte++) {
                dst[i] = *byte & 0xF;
                dst[i + 1] = *byte >> 4;
            }
        }
        for (; i < columns; i++) dst[i] = read_nibble(data, start + i * src.column_stride);
    }
}

void ts_pack_panel(ts_panel dst, const uint8_t *restrict src, int64_t rows, int64_t columns) {
    uint8_t *data = (uint8_t *)dst.data;
    for (int64_t row = 0; row < rows; row++, src += columns) {
        int64_t start = dst.offset + row * dst.row_stride, i = 0;
        if (dst.column_stride == 1) {
            if (start & 1) write_nibble(data, start, src[i++]);
            for (uint8_t *byte = data + ((start + i) >> 1); i + 1 < columns; i += 2, byte++)
                *byte = src[i] | src[i + 1] << 4;
        }
        for (; i < columns; i++) write_nibble(data, start + i * dst.column_stride, src[i]);
    }
}
