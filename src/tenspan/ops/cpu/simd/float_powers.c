/* Squares and square roots of the common float types. Rounding the float32 result to 16 bits gives
   what rounding the exact one would, since float32 has more than twice their precision. */
#include "narrow_floats.h"
#include "steps.h"

/* pow, unlike sqrt, gives +0 for -0 and +inf for -inf. */
INLINE f32v root_f32(f32v x) { return sqrt_f32(SELECT(x == -INFINITY, -x, x) + 0.0f); }
INLINE f64v root_f64(f64v x) { return sqrt_f64(SELECT(x == -INFINITY, -x, x) + 0.0); }

INLINE void raise_doubles(char *dst, const char *src, bool is_root) {
    EACH_WAY(i) {
        const f64v x = LOAD(f64v, src, i * LANES64);
        STORE(dst, i * LANES64, canonical_nan64(is_root ? root_f64(x) : x * x));
    }
}

/* The vectors of bfloat16 are the halves of each lane, which needs no shuffle. */
INLINE void raise_singles(char *dst, const char *src, ts_dtype type, bool is_root) {
    f32v y[WAYS];
    EACH_WAY(i) {
        const f32v x = type == FLOAT32   ? LOAD(f32v, src, i * LANES32)
                       : type == FLOAT16 ? decode_f16(LOAD(u16v, src, i * LANES32))
                       : i % 2 == 0      ? (f32v)(LOAD(u32v, src, i / 2 * LANES32) << 16)
                                         : (f32v)(LOAD(u32v, src, i / 2 * LANES32) & 0xFFFF0000);
        y[i] = canonical_nan(is_root ? root_f32(x) : x * x);
    }
    EACH_WAY(i) {
        if (type == FLOAT32)
            STORE(dst, i * LANES32, y[i]);
        else if (type == FLOAT16)
            STORE(dst, i * LANES32, encode_f16(y[i]));
        else if (i % 2)
            STORE(dst, i / 2 * LANES32,
                  round_off((u32v)y[i - 1], 16) | round_off((u32v)y[i], 16) << 16);
    }
}

INLINE void raise_all(char *dst, const char *src, ts_dtype type, int64_t n, bool is_root) {
    const int step = WAYS * VECTOR_BYTES / (bits_of(type) == 16 ? 2 : 1);
    EACH_STEP(step, n * size_of(type), {
        if (type == FLOAT64)
            raise_doubles(out, in, is_root);
        else
            raise_singles(out, in, type, is_root);
    })
}

void FOR_TARGET(ts_raise_floats)(char *dst, const char *src, ts_dtype type, int64_t n,
                                 bool is_root) {
    switch (type) {
    case FLOAT64: raise_all(dst, src, FLOAT64, n, is_root); break;
    case FLOAT32: raise_all(dst, src, FLOAT32, n, is_root); break;
    case FLOAT16: raise_all(dst, src, FLOAT16, n, is_root); break;
    default: raise_all(dst, src, BFLOAT16, n, is_root);
    }
}
