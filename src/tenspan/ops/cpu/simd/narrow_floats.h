/* The float formats narrower than float32, to and from it, one code in each 32-bit lane. They
   round to nearest even and overflow as ml_dtypes does. A NaN comes out as the one quiet NaN of
   its sign. */
#pragma once

#include <float.h>

#include "vectors.h"

#define SIGN32 0x80000000u
#define INFINITY32 0x7F800000u
#define QUIET_NAN32 0x7FC00000u

typedef enum {
    IEEE,            /* the top exponent holds the infinities and NaNs */
    TOP_IS_NAN,      /* "fn": no infinity */
    MINUS_0_IS_NAN,  /* "fnuz": no infinity and no -0 */
    ALL_FINITE,
} special_codes;

typedef struct {
    int exponent_bits, mantissa_bits, bias;
    special_codes specials;
} float_format;

/* Always called with a constant, so that each codec is compiled for its own format. */
INLINE float_format format_of(ts_dtype type) {
    switch (type) {
    case FLOAT16: return (float_format){5, 10, 15, IEEE};
    case E5M2: return (float_format){5, 2, 15, IEEE};
    case E4M3FN: return (float_format){4, 3, 7, TOP_IS_NAN};
    case E4M3FNUZ: return (float_format){4, 3, 8, MINUS_0_IS_NAN};
    case E5M2FNUZ: return (float_format){5, 2, 16, MINUS_0_IS_NAN};
    default: return (float_format){2, 1, 1, ALL_FINITE};
    }
}

INLINE float largest_finite(ts_dtype type) {
    switch (type) {
    case E2M1FN: return 6;
    case E4M3FNUZ: return 240;
    case E4M3FN: return 448;
    case E5M2:
    case E5M2FNUZ: return 57344;
    case FLOAT16: return 65504;
    case E8M0FNU: return 0x1p127f;
    case BFLOAT16: return 0x1.FEp127f;
    default: return FLT_MAX;
    }
}

INLINE float lowest_finite(ts_dtype type) {
    return type == E8M0FNU ? 0x1p-127f : -largest_finite(type);
}

INLINE f32v power_of_two(int exponent) { return (f32v)SPLAT(i32v, (127 + exponent) << 23); }

/* Magnitudes are below 2³¹, and x86 compares only signed integers in one instruction. */
INLINE i32v at_least(u32v magnitude, int32_t bound) { return (i32v)magnitude > bound - 1; }

INLINE f32v canonical_nan(f32v x) {
    u32v nan = (u32v)(x != x);
    return (f32v)(((u32v)x & ~(nan >> 10)) | (nan & QUIET_NAN32));
}

INLINE f64v canonical_nan64(f64v x) {
    u64v nan = (u64v)(x != x);
    return (f64v)(((u64v)x & ~(nan >> 13)) | (nan & 0x7FF8000000000000));
}

/* Rounds to odd at 13 bits: two more than float16 has, and few enough that float32 keeps them all
   even among bfloat16's subnormals. A later rounding then gives what a single one would, unless it
   tells the tiniest numbers from zero. */
INLINE f32h shortened(f64v x) {
    const uint64_t lost = (1ull << 40) - 1;
    return narrow_to_f32((f64v)(((u64v)x | (((u64v)x & lost) + lost)) & ~lost));
}

/* x / 2^shift, to the nearest even. */
INLINE u32v round_off(u32v x, int shift) {
    return (x + ((1u << (shift - 1)) - 1) + ((x >> shift) & 1)) >> shift;
}

INLINE f32v decode_format(u32v code, float_format f) {
    const int sign_place = f.exponent_bits + f.mantissa_bits;
    const uint32_t sign_bit = 1u << sign_place, unit = 1u << f.mantissa_bits;
    u32v magnitude = code & (sign_bit - 1);
    u32v normal = (magnitude << (23 - f.mantissa_bits)) + ((127 - f.bias) << 23);
    f32v subnormal = __builtin_convertvector((i32v)magnitude, f32v) *
                     power_of_two(1 - f.bias - f.mantissa_bits);
    u32v bits = SELECT(at_least(magnitude, unit), normal, (u32v)subnormal);

    const u32v nan = SPLAT(u32v, QUIET_NAN32);
    if (f.specials == IEEE) {
        bits = SELECT(magnitude == sign_bit - unit, SPLAT(u32v, INFINITY32), bits);
        bits = SELECT(at_least(magnitude, sign_bit - unit + 1), nan, bits);
    }
    if (f.specials == TOP_IS_NAN) bits = SELECT(magnitude == sign_bit - 1, nan, bits);
    if (f.specials == MINUS_0_IS_NAN) bits = SELECT(code == sign_bit, nan, bits);
    return (f32v)(bits | (code ^ magnitude) << (31 - sign_place));
}

INLINE u32v encode_format(f32v x, float_format f) {
    const int sign_place = f.exponent_bits + f.mantissa_bits;
    const uint32_t sign_bit = 1u << sign_place, unit = 1u << f.mantissa_bits;
    u32v magnitude = (u32v)x & ~SIGN32;
    u32v sign = ((u32v)x ^ magnitude) >> (31 - sign_place);

    /* Adding a number whose last place is the format's smallest step makes the CPU round to it. */
    f32v rounder = power_of_two(24 - f.bias - f.mantissa_bits);
    u32v subnormal = (u32v)((f32v)magnitude + rounder) - (u32v)rounder;
    u32v normal = round_off(magnitude - ((127 - f.bias) << 23), 23 - f.mantissa_bits);
    u32v code = SELECT(at_least(magnitude, (128 - f.bias) << 23), normal, subnormal);

    const uint32_t overflow = f.specials == IEEE             ? sign_bit - unit
                              : f.specials == MINUS_0_IS_NAN ? sign_bit
                                                             : sign_bit - 1;
    code = SELECT(at_least(code, overflow), SPLAT(u32v, overflow), code);

    u32v nan = (u32v)(x != x);
    switch (f.specials) {
    case IEEE: return code | (nan & unit >> 1) | sign;
    case TOP_IS_NAN: return code | sign;
    case MINUS_0_IS_NAN: return code | (sign & ~(u32v)(code == 0));
    default: return SELECT(nan, sign ^ sign_bit, code | sign); /* the zero of the other sign */
    }
}

/* e8m0fnu is a bare exponent: 0 is 2⁻¹²⁷, which float32 holds as a subnormal, and 0xFF is NaN. */
INLINE f32v decode_e8m0(u32v code) {
    return (f32v)(code << 23 | ((u32v)((code == 0) | (code == 0xFF)) & 0x400000));
}

INLINE u32v encode_e8m0(f32v x) {
    u32v bits = (u32v)x;
    u32v code = ((bits + 0x400000) >> 23) & (u32v)(x >= 0x1.8p-127f); /* ties go up */
    return SELECT((x > 0) & (x <= FLT_MAX), code, SPLAT(u32v, 0xFF));
}

/* These two may keep some of a NaN's payload. */
#ifdef HAVE_FLOAT16_INSTRUCTIONS
INLINE f32v decode_f16(u16v codes) { return widen_f16(codes); }
INLINE u16v encode_f16(f32v x) { return round_to_f16(x); }
#else
INLINE f32v decode_f16(u16v codes) { return decode_format(widen_u16(codes), format_of(FLOAT16)); }
INLINE u16v encode_f16(f32v x) { return narrow_to_u16(encode_format(x, format_of(FLOAT16))); }
#endif

INLINE f32v load_narrow_float(const void *src, int64_t i, ts_dtype type) {
    if (type == BFLOAT16) return canonical_nan((f32v)(widen_u16(FETCH(u16v, src, i)) << 16));
    if (type == FLOAT16) return canonical_nan(decode_f16(FETCH(u16v, src, i)));
    u32v code = widen_u8(FETCH(u8v, src, i));
    return type == E8M0FNU ? decode_e8m0(code) : decode_format(code, format_of(type));
}

INLINE void store_narrow_float(void *dst, int64_t i, f32v x, ts_dtype type) {
    if (type == BFLOAT16) {
        STORE(dst, i, narrow_to_u16(round_off((u32v)canonical_nan(x), 16)));
    } else if (type == FLOAT16) {
        STORE(dst, i, encode_f16(canonical_nan(x)));
    } else {
        u32v code = type == E8M0FNU ? encode_e8m0(x) : encode_format(x, format_of(type));
        STORE(dst, i, narrow_to_u8(code));
    }
}
