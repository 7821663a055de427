/* Moving values between lanes, and truncating floats to integers. */
#pragma once

#include "vectors.h"

typedef VECTOR(int8_t, LANES32) i8v;
typedef VECTOR(int16_t, LANES32) i16v;
typedef VECTOR(int16_t, 2 * LANES32) i16w; /* whole registers */
typedef VECTOR(uint8_t, 4 * LANES32) u8w;

/* x86 shuffles two vectors within each 16 bytes, so `evens`, `odds` and the packs take 8 bytes
   from either in turn. `in_order` puts the first one's first. The zips expect that turn-taking,
   which `in_turns` makes. */
#if VECTOR_BYTES == 64

#define in_order(x) PERMUTED(x, 0, 2, 4, 6, 1, 3, 5, 7)
#define in_turns(x) PERMUTED(x, 0, 4, 1, 5, 2, 6, 3, 7)
#define PERMUTED(x, ...) \
    ((__typeof__(x))_mm512_permutexvar_epi64((__m512i){__VA_ARGS__}, (__m512i)(x)))
typedef __m512i integers;
INLINE i32v widen_i8(i8v x) { return (i32v)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE i32v widen_i16(i16v x) { return (i32v)_mm512_cvtepi16_epi32((__m256i)x); }
INLINE i64v widen_i32(i32h x) { return (i64v)_mm512_cvtepi32_epi64((__m256i)x); }

#elif VECTOR_BYTES == 32

#define in_order(x) ((__typeof__(x))_mm256_permute4x64_epi64((__m256i)(x), 0xD8))
#define in_turns in_order
typedef __m256i integers;
INLINE i32v widen_i8(i8v x) { return (i32v)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE i32v widen_i16(i16v x) { return (i32v)_mm256_cvtepi16_epi32((__m128i)x); }
INLINE i64v widen_i32(i32h x) { return (i64v)_mm256_cvtepi32_epi64((__m128i)x); }

#else

#define in_order(x) (x)
#define in_turns(x) (x)
INLINE i32v widen_i16(i16v x) { return CONVERT(x, i32v); }
INLINE i32v widen_i8(i8v x) { return widen_i16(CONVERT(x, i16v)); }
INLINE i64v widen_i32(i32h x) { return CONVERT(x, i64v); }

#endif

/* The packs clamp. The truncations give INT32_MIN for NaN and for what int32 cannot hold. */
#if VECTOR_BYTES > 16

INLINE f32v evens_f32(f32v a, f32v b) { return X86(shuffle_ps)(a, b, 0x88); }
INLINE f32v odds_f32(f32v a, f32v b) { return X86(shuffle_ps)(a, b, 0xDD); }
INLINE f32v zip_f32(f32v a, f32v b, int half) {
    return half ? X86(unpackhi_ps)(a, b) : X86(unpacklo_ps)(a, b);
}
INLINE f64v zip_f64(f64v a, f64v b, int half) {
    return half ? X86(unpackhi_pd)(a, b) : X86(unpacklo_pd)(a, b);
}
INLINE i16w pack_to_i16(i32v a, i32v b) { return (i16w)X86(packs_epi32)((integers)a, (integers)b); }
INLINE u8w pack_to_bytes(i16w a, i16w b, bool has_sign) {
    return (u8w)(has_sign ? X86(packs_epi16)((integers)a, (integers)b)
                          : X86(packus_epi16)((integers)a, (integers)b));
}
INLINE i32v min_i32(i32v a, i32v b) { return (i32v)X86(min_epi32)((integers)a, (integers)b); }
INLINE u64v multiply_low_halves(u64v a, u64v b) {
    return (u64v)X86(mul_epu32)((integers)a, (integers)b);
}
INLINE i32v truncate_f32(f32v x) { return (i32v)X86(cvttps_epi32)(x); }
INLINE i32h truncate_f64(f64v x) { return (i32h)X86(cvttpd_epi32)(x); }

#else

INLINE f32v evens_f32(f32v a, f32v b) { return (f32v){a[0], a[2], b[0], b[2]}; }
INLINE f32v odds_f32(f32v a, f32v b) { return (f32v){a[1], a[3], b[1], b[3]}; }
INLINE f32v zip_f32(f32v a, f32v b, int half) {
    return (f32v){a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
}
INLINE f64v zip_f64(f64v a, f64v b, int half) { return (f64v){a[half], b[half]}; }

#define CLAMP(x, low, high) \
    SELECT(x < low, SPLAT(__typeof__(x), low), SELECT(x > high, SPLAT(__typeof__(x), high), x))

INLINE i16w pack_to_i16(i32v a, i32v b) {
    return (i16w)pack_to_u16((u32v)CLAMP(a, INT16_MIN, INT16_MAX),
                             (u32v)CLAMP(b, INT16_MIN, INT16_MAX));
}
INLINE u8w pack_to_bytes(i16w a, i16w b, bool has_sign) {
    typedef VECTOR(uint8_t, 8) bytes;
    const int16_t low = has_sign ? INT8_MIN : 0, high = has_sign ? INT8_MAX : UINT8_MAX;
    return (u8w)(u64v){(uint64_t)CONVERT(CLAMP(a, low, high), bytes),
                       (uint64_t)CONVERT(CLAMP(b, low, high), bytes)};
}
INLINE i32v min_i32(i32v a, i32v b) { return SELECT(a < b, a, b); }
INLINE u64v multiply_low_halves(u64v a, u64v b) { return (a & UINT32_MAX) * (b & UINT32_MAX); }
INLINE i32v truncate_f32(f32v x) {
    return CONVERT(SELECT(abs_f32(x) < 0x1p31f, x, SPLAT(f32v, -0x1p31f)), i32v);
}
INLINE i32h truncate_f64(f64v x) {
    return CONVERT(SELECT(abs_f64(x) < 0x1p31, x, SPLAT(f64v, -0x1p31)), i32h);
}

#endif

/* Among pairs, zipping is its own inverse. */
INLINE f64v evens_f64(f64v a, f64v b) { return zip_f64(a, b, 0); }
INLINE f64v odds_f64(f64v a, f64v b) { return zip_f64(a, b, 1); }
