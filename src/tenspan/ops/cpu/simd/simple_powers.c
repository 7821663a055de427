/* The powers that take only a few operations. Floats are still rounded once. */
#include "narrow_floats.h"

typedef enum { SQUARE, CUBE, ROOT, INVERSE, INVERSE_SQUARE, INVERSE_ROOT } simple_power;

/* Runs a statement from each `step` bytes of `src`, called `in`, to those of `dst`, called `out`.
   The last few pass through a padded buffer. */
#define EACH_STEP(step, bytes, ...)                                                  \
    {                                                                                \
        const int64_t whole = (bytes) / (step) * (step), rest = (bytes) - whole;     \
        char last[4 * VECTOR_BYTES];                                                 \
        for (int pass = 0; pass <= (rest > 0); pass++) {                             \
            if (pass) memcpy(memset(last, 0, step), src + whole, rest);              \
            const char *in = pass ? last : src, *end = in + (pass ? step : whole);   \
            for (char *out = pass ? last : dst; in < end; in += step, out += step) { \
                prefetch_lines_ahead(in, step);                                      \
                __VA_ARGS__                                                          \
            }                                                                        \
        }                                                                            \
        if (rest) memcpy(dst + whole, last, rest);                                   \
    }

/* ---- In float32 ---- */

INLINE f32v in_doubles(f32v x, simple_power power) {
    f32h halves[2];
    for (int half = 0; half < 2; half++) {
        f64v wide = widen_half(x, half);
        halves[half] = narrow_to_f32(power == CUBE             ? wide * wide * wide
                                     : power == INVERSE_SQUARE ? 1 / (wide * wide)
                                                               : 1 / sqrt_f64(wide + 0.0));
    }
    return join_halves(halves[0], halves[1]);
}

/* pow, unlike sqrt, gives +0 for -0 and +inf for -inf. */
INLINE f32v root_f32(f32v x) {
    return sqrt_f32((f32v)((u32v)x ^ ((u32v)(x == -INFINITY) & SIGN32)) + 0.0f);
}

/* Rounded to 16 bits, some results come out right without the last corrections. */
INLINE f32v raise_f32(f32v x, simple_power power, ts_dtype type) {
    switch (power) {
    case SQUARE: return x * x;
    case CUBE: return type == BFLOAT16 ? x * x * x : in_doubles(x, power);
    case ROOT: return root_f32(x);
    case INVERSE: return 1 / x;
    case INVERSE_SQUARE: return in_doubles(x, power);
    default: break;
    }
    if (type != FLOAT32) return 1 / root_f32(x);
    if (!FUSED) return in_doubles(SELECT(x == -INFINITY, -x, x), power);
    /* One step of a series in r = 1 − x·y², which fused operations give almost exactly. In this
       order it rounds every mantissa correctly, as a test shows. */
    f32v y = 1 / root_f32(x), product = x * y;
    f32v r = multiply_add_f32(-product, y, SPLAT(f32v, 1.0f));
    r = multiply_add_f32(multiply_add_f32(-x, y, product), y, r);
    f32v series = multiply_add_f32(r, SPLAT(f32v, 0.375f), SPLAT(f32v, 0.5f));
    return SELECT(r == r, multiply_add_f32(y * r, series, y), y);
}

/* ---- In float64 ---- */

INLINE f64v root_f64(f64v x) { return sqrt_f64(SELECT(x == -INFINITY, -x, x) + 0.0); }

/* Those of two operations carry the first one's rounding error into the last. */
INLINE f64v raise_f64(f64v x, simple_power power) {
    if (power == SQUARE) return x * x;
    if (power == ROOT) return root_f64(x);
    if (power == INVERSE) return 1 / x;
    if (power == CUBE) {
        f64v square = x * x, rough = square * x;
        f64v exact = multiply_add(square, x, multiply_add(x, x, -square) * x);
        return SELECT(abs_f64(rough) < INFINITY, exact, rough);
    }
    f64v y = 1 / root_f64(x), product = x * y;
    f64v r = multiply_add(-product, y, SPLAT(f64v, 1.0));
    r = multiply_add(multiply_add(-x, y, product), y, r);
    return SELECT(r == r, multiply_add(y, 0.5 * r, y), y);
}

/* ---- Complex numbers, with their parts side by side ---- */

INLINE f64v square_complexes(f64v z) {
    const i64v is_real = LOAD(i64v, ((const int64_t[]){-1, 0, -1, 0, -1, 0, -1, 0}), 0);
    f64v swapped = swap_pairs(z);
    return SELECT(is_real, z * z - swapped * swapped, z * swapped + z * swapped);
}

/* ---- Any float ---- */

INLINE void raise_doubles(char *dst, const char *src, ts_dtype type, simple_power power) {
    f64v y[2];
    for (int i = 0; i < 2; i++) {
        f64v x = LOAD(f64v, src, i * LANES64);
        y[i] = type == COMPLEX128 ? square_complexes(x) : raise_f64(x, power);
    }
    if (any_bit((u64v)either_nan_f64(y[0], y[1])))
        for (int i = 0; i < 2; i++) y[i] = canonical_nan64(y[i]);
    for (int i = 0; i < 2; i++) STORE(dst, i * LANES64, y[i]);
}

/* Two vectors of float32. Those of bfloat16 are the halves of each lane, which needs no shuffle. */
INLINE void raise_singles(char *dst, const char *src, ts_dtype type, simple_power power) {
    f32v y[2];
    for (int i = 0; i < 2; i++) {
        f32v x = type == FLOAT16    ? decode_f16(LOAD(u16v, src, i * LANES32))
                 : type != BFLOAT16 ? LOAD(f32v, src, i * LANES32)
                 : i == 0           ? (f32v)(LOAD(u32v, src, 0) << 16)
                                    : (f32v)(LOAD(u32v, src, 0) & 0xFFFF0000);
        y[i] = type == COMPLEX64 ? join_halves(narrow_to_f32(square_complexes(widen_half(x, 0))),
                                               narrow_to_f32(square_complexes(widen_half(x, 1))))
                                 : raise_f32(x, power, type);
    }
    if (any_set(either_nan_f32(y[0], y[1])))
        for (int i = 0; i < 2; i++) y[i] = canonical_nan(y[i]);
    if (type == BFLOAT16)
        STORE(dst, 0, round_off((u32v)y[0], 16) | round_off((u32v)y[1], 16) << 16);
    else if (type == FLOAT16)
        for (int i = 0; i < 2; i++) STORE(dst, i * LANES32, encode_f16(y[i]));
    else
        for (int i = 0; i < 2; i++) STORE(dst, i * LANES32, y[i]);
}

INLINE bool raise_all(char *dst, const char *src, ts_dtype type, int64_t n, simple_power power) {
    const int step = bits_of(type) == 16 ? VECTOR_BYTES : 2 * VECTOR_BYTES;
    EACH_STEP(step, n * size_of(type), {
        if (type == FLOAT64 || type == COMPLEX128)
            raise_doubles(out, in, type, power);
        else
            raise_singles(out, in, type, power);
    })
    return true;
}

INLINE bool raise_type(char *dst, const char *src, ts_dtype type, int64_t n, double exponent) {
    if (exponent == 2) return raise_all(dst, src, type, n, SQUARE);
    if (exponent == 0.5) return raise_all(dst, src, type, n, ROOT);
    if (exponent == -1) return raise_all(dst, src, type, n, INVERSE);
    if (type == FLOAT64 && !FUSED) return false;
    if (exponent == 3) return raise_all(dst, src, type, n, CUBE);
    if (exponent == -0.5) return raise_all(dst, src, type, n, INVERSE_ROOT);
    return exponent == -2 && type != FLOAT64 && raise_all(dst, src, type, n, INVERSE_SQUARE);
}

bool FOR_TARGET(ts_raise_simply)(char *dst, const char *src, ts_dtype type, int64_t n,
                                 double exponent) {
    switch (type) {
    case FLOAT64: return raise_type(dst, src, FLOAT64, n, exponent);
    case FLOAT32: return raise_type(dst, src, FLOAT32, n, exponent);
    case FLOAT16: return raise_type(dst, src, FLOAT16, n, exponent);
    case BFLOAT16: return raise_type(dst, src, BFLOAT16, n, exponent);
    case COMPLEX64: return exponent == 2 && raise_all(dst, src, COMPLEX64, n, SQUARE);
    case COMPLEX128: return exponent == 2 && raise_all(dst, src, COMPLEX128, n, SQUARE);
    default: return false;
    }
}

/* ---- Integers ---- */

/* Squares for each bit of the exponent below its highest, and multiplies for each that is set. */
#define RAISE_FOUR(x)                                               \
    {                                                               \
        const __typeof__(x[0]) bases[4] = {x[0], x[1], x[2], x[3]}; \
        for (uint64_t bit = highest_bit >> 1; bit; bit >>= 1) {     \
            for (int i = 0; i < 4; i++) x[i] *= x[i];               \
            if (exponent & bit)                                     \
                for (int i = 0; i < 4; i++) x[i] *= bases[i];       \
        }                                                           \
    }

#define RAISE_WORDS(vector)                                                        \
    EACH_STEP(4 * VECTOR_BYTES, n * size, {                                        \
        vector x[4];                                                               \
        for (int i = 0; i < 4; i++) x[i] = LOAD(vector, in + i * VECTOR_BYTES, 0); \
        RAISE_FOUR(x)                                                              \
        for (int i = 0; i < 4; i++) STORE(out + i * VECTOR_BYTES, 0, x[i]);        \
    })

void FOR_TARGET(ts_raise_integers)(char *dst, const char *src, int size, int64_t n,
                                   uint64_t exponent) {
    const uint64_t highest_bit = 1ull << (63 - __builtin_clzll(exponent));
    switch (size) {
    case 2: RAISE_WORDS(u16w) break;
    case 4: RAISE_WORDS(u32v) break;
    case 8: RAISE_WORDS(u64v) break;
    default: /* x86 cannot multiply bytes, but a product's low byte depends only on low bytes */
        EACH_STEP(2 * VECTOR_BYTES, n, {
            u16w first = LOAD(u16w, in, 0), second = LOAD(u16w, in + VECTOR_BYTES, 0);
            u16w x[4] = {first, first >> 8, second, second >> 8};
            RAISE_FOUR(x)
            STORE(out, 0, (x[0] & 0xFF) | x[1] << 8);
            STORE(out + VECTOR_BYTES, 0, (x[2] & 0xFF) | x[3] << 8);
        })
    }
}
