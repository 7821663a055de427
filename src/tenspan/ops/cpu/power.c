/* Raising each element to one power. Floats are computed in float64 by the C library. */
#include <complex.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "map.h"
#include "view.h"

enum { MAX_FACTORS = 99 }; /* NumPy also multiplies complex powers out up to this one. */

typedef struct {
    ts_mapping mapping;
    const ts_target *simd;
    ts_dtype type;
    double exponent;
    uint64_t whole_exponent; /* for integer tensors */
} power;

static double real_pow(double base, double exponent, ts_dtype type) {
    const double result = pow(base, exponent);
    /* This format's zero would be NaN, but a power that underflows is still positive. */
    if (type == E8M0FNU && result == 0 && isfinite(exponent)) return DBL_MIN;
    if (!isnan(result)) return result;
    /* On every CPU, a NaN gets the sign that it has on x86. */
    return copysign(NAN, isnan(base) ? base : isnan(exponent) ? 1 : -1);
}

/* As in NumPy, small integer powers are products, so (1 + i)² is exactly 2i. */
static double complex complex_pow(double complex base, double exponent) {
    if (base == 0) return exponent > 0 ? 0 : complex_of(NAN, NAN);
    if (exponent == 0.5) return csqrt(base);
    if (fabs(exponent) > MAX_FACTORS || exponent != rint(exponent)) return cpow(base, exponent);
    int factors = fabs(exponent);
    for (; factors % 2 == 0; factors /= 2) base *= base;
    double complex product = base;
    while (factors /= 2) {
        base *= base;
        if (factors % 2) product *= base;
    }
    return exponent < 0 ? 1 / product : product;
}

/* ---- Mappings ---- */

static void raise_floats(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    self->simd->raise_floats(dst, src, self->type, n, self->exponent == 0.5);
}

static void raise_words(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    self->simd->raise_integers(dst, src, size_of(self->type), n, self->whole_exponent);
}

typedef union {
    char bytes[CHUNK];
    double reals[CHUNK];
    double complex complexes[CHUNK];
} wide_chunk;

/* In a wider type of the same kind. */
static void raise_widened(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    const ts_dtype type = self->type;
    const ts_dtype wide = is_integer(type) ? UINT8 : is_complex(type) ? COMPLEX128 : FLOAT64;
    wide_chunk *x = SCRATCH(wide_chunk, 1);
    for (int64_t done = 0; done < n; done += CHUNK) {
        int count = min64(CHUNK, n - done);
        self->simd->cast(x, wide, src + done * size_of(type), type, count, false);
        if (wide == UINT8)
            self->simd->raise_integers(x->bytes, x->bytes, 1, count, self->whole_exponent);
        else if (wide == FLOAT64)
            for (int i = 0; i < count; i++)
                x->reals[i] = real_pow(x->reals[i], self->exponent, type);
        else
            for (int i = 0; i < count; i++)
                x->complexes[i] = complex_pow(x->complexes[i], self->exponent);
        self->simd->cast(dst + done * size_of(type), type, x, wide, count, false);
    }
}

static bool fill_with_ones(ts_view *dst) {
    ts_view ones = {&(char){1}, 0, UINT8, dst->rank};
    memcpy(ones.shape, dst->shape, dst->rank * sizeof *dst->shape);
    return ts_convert(dst, &ones, false, false);
}

static bool raise_all(ts_view *dst, ts_view *src, double exponent, uint64_t whole_exponent) {
    const ts_dtype type = dst->type;
    if (exponent == 0 && whole_exponent == 0) return fill_with_ones(dst);
    if (exponent == 1) return ts_convert(dst, src, false, false);
    const bool is_common_float =
        type == FLOAT64 || type == FLOAT32 || type == FLOAT16 || type == BFLOAT16;
    ts_mapping mapping = {raise_widened, is_complex(type) ? 128 : 64};
    if (is_integer(type) && type != BOOL && !is_packed(type))
        mapping = (ts_mapping){raise_words, 64 - __builtin_clzll(whole_exponent)};
    else if (is_common_float && (exponent == 2 || exponent == 0.5))
        mapping = (ts_mapping){raise_floats, exponent == 2 ? 2 : 4};
    const power self = {mapping, ts_simd(), type, exponent, whole_exponent};
    return ts_map(dst, src, &self.mapping);
}

bool ts_float_power(ts_view *dst, ts_view *src, double exponent) {
    return raise_all(dst, src, exponent, 0);
}

bool ts_integer_power(ts_view *dst, ts_view *src, uint64_t exponent) {
    return raise_all(dst, src, 0, exponent);
}
