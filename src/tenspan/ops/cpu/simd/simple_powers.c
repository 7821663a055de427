/* The powers that take only a few operations. Floats are still rounded once. */
#include "narrow_floats.h"
#include "steps.h"

typedef enum { SQUARE, CUBE, ROOT, INVERSE, INVERSE_SQUARE, INVERSE_ROOT } simple_power;

#define QUICK_ROOTS quick_roots_f32
#define real float
#define reals f32v
#define words u32v
#define FUSE multiply_add_f32
#define ROUGH_INVERSE_ROOT rough_inverse_root_f32
#include "quick_roots.h"

#define QUICK_ROOTS quick_roots_f64
#define real double
#define reals f64v
#define words u64v
#define FUSE multiply_add
#define ROUGH_INVERSE_ROOT rough_inverse_root_f64
#include "quick_roots.h"

INLINE bool has_quick_roots(simple_power power) {
    return FUSED && ((SLOW_ROOTS && power == ROOT) || power == INVERSE_ROOT);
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

/* Rounded to 16 bits, the results come out right without the last corrections. */
INLINE f32v raise_f32(f32v x, simple_power power, ts_dtype type) {
    switch (power) {
    case SQUARE: return x * x;
    case CUBE: return type == FLOAT32 ? in_doubles(x, power) : x * x * x;
    case ROOT: return root_f32(x);
    case INVERSE: return 1 / x;
    case INVERSE_SQUARE: return type == FLOAT32 ? in_doubles(x, power) : 1 / x * (1 / x);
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

/* These carry the first operation's rounding error into the last, which rounds every mantissa
   correctly, as a test shows. False unless the bases lie from 2⁻³² to 2³², or are cubed zeros. */
INLINE bool quick_products_f32(f32v *y, const f32v *x, simple_power power) {
    u32v outside = {0};
    EACH_WAY(i) {
        const u32v place = (u32v)x[i] - (u32v)power_of_two(-32);
        outside |= power == CUBE ? place & (u32v)(x[i] != 0) : place;
    }
    if (any_bit((u64v)(outside & 3 << 29))) return false;
    EACH_WAY(i) {
        const f32v square = x[i] * x[i], lost = multiply_add_f32(x[i], x[i], -square);
        const f32v rough = 1 / square, r = multiply_add_f32(-square, rough, SPLAT(f32v, 1.0f));
        y[i] = power == CUBE ? multiply_add_f32(square, x[i], lost * x[i])
                             : multiply_add_f32(rough, multiply_add_f32(-lost, rough, r), rough);
    }
    return true;
}

/* ---- In float64 ---- */

INLINE f64v root_f64(f64v x) { return sqrt_f64(SELECT(x == -INFINITY, -x, x) + 0.0); }

INLINE f64v if_finite(f64v x) { return keep_f64((i64v)(abs_f64(x) < INFINITY), x); }

/* Those of two operations carry the first one's rounding error into the last. */
INLINE f64v raise_f64(f64v x, simple_power power) {
    const f64v one = SPLAT(f64v, 1.0);
    if (power == SQUARE) return x * x;
    if (power == ROOT) return root_f64(x);
    if (power == INVERSE) return 1 / x;
    if (power == CUBE) {
        f64v square = x * x;
        return multiply_add(square, x, if_finite(multiply_add(x, x, -square) * x));
    }
    if (power == INVERSE_SQUARE) {
        f64v y = 1 / x, r = multiply_add(-x, y, one);
        return multiply_add(y, y, if_finite((r + r) * y * y));
    }
    f64v y = 1 / root_f64(x), product = x * y;
    f64v r = multiply_add(multiply_add(-x, y, product), y, multiply_add(-product, y, one));
    return SELECT(r == r, multiply_add(y, 0.5 * r, y), y);
}

/* ---- Any real float ---- */

INLINE void raise_doubles(char *dst, const char *src, simple_power power) {
    f64v x[WAYS], y[WAYS];
    EACH_WAY(i) x[i] = LOAD(f64v, src, i * LANES64);
    if (!(has_quick_roots(power) && quick_roots_f64(y, x, power == INVERSE_ROOT))) {
        EACH_WAY(i) y[i] = raise_f64(x[i], power);
        if (any_nan_f64(y)) EACH_WAY(i) y[i] = canonical_nan64(y[i]);
    }
    EACH_WAY(i) STORE(dst, i * LANES64, y[i]);
}

/* The vectors of bfloat16 are the halves of each lane, which needs no shuffle. */
INLINE void raise_singles(char *dst, const char *src, ts_dtype type, simple_power power) {
    f32v x[WAYS], y[WAYS];
    EACH_WAY(i) {
        x[i] = type == FLOAT32   ? LOAD(f32v, src, i * LANES32)
               : type == FLOAT16 ? decode_f16(LOAD(u16v, src, i * LANES32))
               : i % 2 == 0      ? (f32v)(LOAD(u32v, src, i / 2 * LANES32) << 16)
                                 : (f32v)(LOAD(u32v, src, i / 2 * LANES32) & 0xFFFF0000);
    }
    const bool has_products =
        FUSED && type == FLOAT32 && (power == CUBE || power == INVERSE_SQUARE);
    if (!(has_products && quick_products_f32(y, x, power)) &&
        !(has_quick_roots(power) && quick_roots_f32(y, x, power == INVERSE_ROOT))) {
        EACH_WAY(i) y[i] = raise_f32(x[i], power, type);
        if (any_nan_f32(y)) EACH_WAY(i) y[i] = canonical_nan(y[i]);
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

INLINE bool raise_all(char *dst, const char *src, ts_dtype type, int64_t n, simple_power power) {
    const int step = WAYS * VECTOR_BYTES / (bits_of(type) == 16 ? 2 : 1);
    EACH_STEP(step, n * size_of(type), {
        if (type == FLOAT64)
            raise_doubles(out, in, power);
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
    return exponent == -2 && raise_all(dst, src, type, n, INVERSE_SQUARE);
}

bool FOR_TARGET(ts_raise_simply)(char *dst, const char *src, ts_dtype type, int64_t n,
                                 double exponent) {
    switch (type) {
    case FLOAT64: return raise_type(dst, src, FLOAT64, n, exponent);
    case FLOAT32: return raise_type(dst, src, FLOAT32, n, exponent);
    case FLOAT16: return raise_type(dst, src, FLOAT16, n, exponent);
    case BFLOAT16: return raise_type(dst, src, BFLOAT16, n, exponent);
    default: return false;
    }
}
