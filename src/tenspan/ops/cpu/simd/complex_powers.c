/* Complex numbers to small whole powers, and their square roots, in float64. As in NumPy, whole
   powers are products, which keeps (1 + i)² exactly 2i. */
#include <complex.h>

#include "narrow_floats.h"
#include "shuffles.h"
#include "steps.h"

typedef struct {
    f64v real, imaginary;
} complexes;

#define BOTH(i) _Pragma("GCC unroll 2") for (int i = 0; i < 2; i++)

INLINE complexes times(complexes a, complexes b) {
    return (complexes){a.real * b.real - a.imaginary * b.imaginary,
                       a.real * b.imaginary + a.imaginary * b.real};
}

INLINE i64v is_zero(complexes z) { return (i64v)((f64v)((i64v)z.real | (i64v)z.imaginary) == 0); }

/* Leaves to C the lanes whose infinities, NaNs or range the quick way cannot take. */
static __attribute__((noinline)) void mend(complexes *result, const complexes *z,
                                           const i64v *unusual, bool is_root) {
    for (int lane = 0; lane < LANES64; lane++)
        if ((*unusual)[lane]) {
            const double complex given = complex_of(z->real[lane], z->imaginary[lane]);
            const double complex wanted = is_root ? csqrt(given) : 1 / given;
            result->real[lane] = creal(wanted);
            result->imaginary[lane] = cimag(wanted);
        }
}

/* `ignored` marks the lanes whose result the caller knows. */
INLINE complexes mended(complexes result, complexes z, i64v usual, i64v ignored, bool is_root) {
    if (!any_negative(~(usual | ignored))) return result;
    complexes copy = result;
    mend(&copy, &(complexes){z.real, z.imaginary}, (i64v[]){~(usual | ignored)}, is_root);
    return copy;
}

INLINE complexes root(complexes z, i64v ignored) {
    const f64v norm = z.real * z.real + z.imaginary * z.imaginary;
    const f64v large = sqrt_f64(0.5 * (sqrt_f64(norm) + abs_f64(z.real)));
    const f64v small = abs_f64(z.imaginary) / (large + large);
    const i64v left = (i64v)(z.real < 0), sign = (i64v)z.imaginary & INT64_MIN;
    const complexes result = {SELECT(left, small, large),
                              (f64v)((i64v)SELECT(left, large, small) | sign)};
    return mended(result, z, (i64v)(norm > 0x1p-900) & (i64v)(norm < 0x1p900), ignored, true);
}

/* Smith's method, which does not overflow on the way. */
INLINE complexes reciprocal(complexes z, i64v ignored) {
    const i64v flat = (i64v)(abs_f64(z.real) >= abs_f64(z.imaginary));
    const f64v large = SELECT(flat, z.real, z.imaginary), small = SELECT(flat, z.imaginary, z.real);
    const f64v ratio = small / large, scale = 1 / (large + small * ratio);
    const complexes result = {SELECT(flat, scale, ratio * scale),
                              SELECT(flat, (0 - ratio) * scale, -scale)};
    const i64v usual = (i64v)(abs_f64(scale) > 0) & (i64v)(abs_f64(scale) < INFINITY);
    return mended(result, z, usual, ignored, false);
}

INLINE void multiply_out(complexes *z, int count) {
    for (; count % 2 == 0; count /= 2) BOTH(i) z[i] = times(z[i], z[i]);
    complexes base[2] = {z[0], z[1]};
    while (count /= 2) {
        BOTH(i) base[i] = times(base[i], base[i]);
        if (count % 2) BOTH(i) z[i] = times(z[i], base[i]);
    }
}

/* A `count` of 0 stands for a half. */
INLINE void raise(complexes *z, int count, bool invert) {
    const i64v zero[2] = {is_zero(z[0]), is_zero(z[1])};
    if (count)
        multiply_out(z, count);
    else
        BOTH(i) z[i] = root(z[i], zero[i]);
    if (invert)
        BOTH(i) {
            const complexes inverse = reciprocal(z[i], zero[i]);
            z[i].real = SELECT(zero[i], SPLAT(f64v, (double)NAN), inverse.real);
            z[i].imaginary = SELECT(zero[i], SPLAT(f64v, (double)NAN), inverse.imaginary);
        }
    else if (count != 2)
        BOTH(i) z[i] = (complexes){keep_f64(~zero[i], z[i].real),
                                   keep_f64(~zero[i], z[i].imaginary)};
}

/* Widening would cost more than a square. So this keeps, in float32, what each operation loses,
   and adds it last. False near the ends of the range, where that fails. */
INLINE bool square_complex64(char *dst, const char *src) {
    f32v a[2], b[2], aa[2], bb[2], rough[2], top[2], lost[2];
    u32v outside = {0};
    BOTH(i) {
        const f32v first = LOAD(f32v, src, 2 * i * LANES32);
        const f32v second = LOAD(f32v, src, (2 * i + 1) * LANES32);
        a[i] = evens_f32(first, second), b[i] = odds_f32(first, second);
    }
    BOTH(i) aa[i] = a[i] * a[i], bb[i] = b[i] * b[i];
    BOTH(i) top[i] = max_f32(aa[i], bb[i]), rough[i] = aa[i] - bb[i];
    BOTH(i) outside |= (u32v)(aa[i] + bb[i]) - (u32v)power_of_two(-64); /* `top` may hide a NaN */
    if (RARELY(any_bit((u64v)(outside >> 30)))) return false;
    BOTH(i) lost[i] = (top[i] - abs_f32(rough[i])) - min_f32(aa[i], bb[i]);
    BOTH(i) lost[i] = (f32v)((u32v)lost[i] ^ ((u32v)rough[i] & SIGN32));
    BOTH(i) lost[i] += multiply_add_f32(a[i], a[i], -aa[i]) - multiply_add_f32(b[i], b[i], -bb[i]);
    BOTH(i) rough[i] += lost[i], b[i] *= a[i] + a[i];
    EACH_WAY(i) STORE(dst, i * LANES32, zip_f32(rough[i / 2], b[i / 2], i % 2));
    return true;
}

INLINE void raise_complex64(char *dst, const char *src, int count, bool invert) {
    const f32v a = LOAD(f32v, src, 0), b = LOAD(f32v, src, LANES32);
    f32v real = evens_f32(a, b), imaginary = odds_f32(a, b);
    complexes z[2];
    BOTH(i) z[i] = (complexes){widen_half(real, i), widen_half(imaginary, i)};
    raise(z, count, invert);
    real = join_halves(narrow_to_f32(z[0].real), narrow_to_f32(z[1].real));
    imaginary = join_halves(narrow_to_f32(z[0].imaginary), narrow_to_f32(z[1].imaginary));
    if (any_nan_f32((f32v[]){real, imaginary, real, imaginary}))
        real = canonical_nan(real), imaginary = canonical_nan(imaginary);
    BOTH(i) STORE(dst, i * LANES32, zip_f32(real, imaginary, i));
}

INLINE void raise_complex128(char *dst, const char *src, int count, bool invert) {
    complexes z[2];
    BOTH(i) {
        const f64v a = LOAD(f64v, src, 2 * i * LANES64), b = LOAD(f64v, src, (2 * i + 1) * LANES64);
        z[i] = (complexes){evens_f64(a, b), odds_f64(a, b)};
    }
    raise(z, count, invert);
    if (any_nan_f64((f64v[]){z[0].real, z[0].imaginary, z[1].real, z[1].imaginary}))
        BOTH(i) z[i] = (complexes){canonical_nan64(z[i].real), canonical_nan64(z[i].imaginary)};
    EACH_WAY(i) STORE(dst, i * LANES64, zip_f64(z[i / 2].real, z[i / 2].imaginary, i % 2));
}

INLINE void raise_all(char *dst, const char *src, ts_dtype type, int64_t n, int count,
                      bool invert) {
    if (type == COMPLEX64 && FUSED && count == 2 && !invert)
        EACH_STEP(4 * VECTOR_BYTES, 8 * n, {
            if (!square_complex64(out, in))
                for (int at = 0; at < 4 * VECTOR_BYTES; at += 2 * VECTOR_BYTES)
                    raise_complex64(out + at, in + at, 2, false);
        })
    else if (type == COMPLEX64)
        EACH_STEP(2 * VECTOR_BYTES, 8 * n, raise_complex64(out, in, count, invert);)
    else
        EACH_STEP(4 * VECTOR_BYTES, 16 * n, raise_complex128(out, in, count, invert);)
}

bool FOR_TARGET(ts_raise_complexes)(char *dst, const char *src, ts_dtype type, int64_t n,
                                    double exponent) {
    const double size = fabs(exponent);
    if (!(size == 0.5 || (size < 100 && size == (int)size))) return false;
    if (exponent == 2) /* spelt out, the commonest lose their loops */
        raise_all(dst, src, type, n, 2, false);
    else if (exponent == 3)
        raise_all(dst, src, type, n, 3, false);
    else
        raise_all(dst, src, type, n, size, exponent < 0);
    return true;
}
