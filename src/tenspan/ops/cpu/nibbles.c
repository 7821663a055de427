/* Panels of 4-bit elements, low half first. */
#include "panel.h"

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
