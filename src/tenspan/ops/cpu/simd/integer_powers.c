/* Powers of integers, which wrap. */
#include "shuffles.h"
#include "steps.h"

/* Two narrow products, where any 64-bit one takes three. */
INLINE u64v square_u64(u64v x) {
    return multiply_low_halves(x, x) + (multiply_low_halves(x >> 32, x) << 33);
}

INLINE u64v times(u64v a, u64v b, int size) {
    return size == 8 ? a * b : size == 4 ? (u64v)((u32v)a * (u32v)b) : (u64v)((u16w)a * (u16w)b);
}

/* Squares for each bit of the exponent below its highest, and multiplies for each that is set. */
INLINE void raise_words(u64v *x, int size, uint64_t exponent) {
    u64v bases[WAYS];
    EACH_WAY(i) bases[i] = x[i];
    for (uint64_t bit = 1ull << (63 - __builtin_clzll(exponent)) >> 1; bit; bit >>= 1) {
        EACH_WAY(i) x[i] = size == 8 ? square_u64(x[i]) : times(x[i], x[i], size);
        if (exponent & bit) EACH_WAY(i) x[i] = times(x[i], bases[i], size);
    }
}

/* x86 cannot multiply bytes, but a product's low byte depends only on low bytes. */
INLINE void raise_bytes(u64v *x, uint64_t exponent) {
    u64v high[WAYS];
    EACH_WAY(i) high[i] = (u64v)((u16w)x[i] >> 8);
    raise_words(x, 2, exponent);
    raise_words(high, 2, exponent);
    EACH_WAY(i) x[i] = (u64v)(((u16w)x[i] & 0xFF) | (u16w)high[i] << 8);
}

INLINE void raise_sized(char *dst, const char *src, int size, int64_t n, uint64_t exponent) {
    EACH_STEP(WAYS * VECTOR_BYTES, n * size, {
        u64v x[WAYS];
        EACH_WAY(i) x[i] = LOAD(u64v, in, i * LANES64);
        if (size == 1)
            raise_bytes(x, exponent);
        else
            raise_words(x, size, exponent);
        EACH_WAY(i) STORE(out, i * LANES64, x[i]);
    })
}

INLINE void raise_all(char *dst, const char *src, int size, int64_t n, uint64_t exponent) {
    switch (size) {
    case 1: raise_sized(dst, src, 1, n, exponent); break;
    case 2: raise_sized(dst, src, 2, n, exponent); break;
    case 4: raise_sized(dst, src, 4, n, exponent); break;
    default: raise_sized(dst, src, 8, n, exponent);
    }
}

void FOR_TARGET(ts_raise_integers)(char *dst, const char *src, int size, int64_t n,
                                   uint64_t exponent) {
    if (exponent == 2) /* spelt out, the commonest loses its loop */
        raise_all(dst, src, size, n, 2);
    else
        raise_all(dst, src, size, n, exponent);
}
