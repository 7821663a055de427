/* Vector types as wide as the target's registers, and the few operations for which compilers need
   an intrinsic to find the right instruction. Only shuffles.h also knows which target it is. */
#pragma once

#include <math.h>
#include <string.h>

#include "../targets.h"

#define JOIN_(name, target) name##_##target
#define JOIN(name, target) JOIN_(name, target)
#define FOR_TARGET(name) JOIN(name, TARGET)

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define X86(operation) _mm512_##operation
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define X86(operation) _mm256_##operation
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define X86(operation) _mm_##operation
#else
#define VECTOR_BYTES 16
#endif

#ifdef X86
#include <immintrin.h>
#endif

enum { LANES32 = VECTOR_BYTES / 4, LANES64 = VECTOR_BYTES / 8 };

#define VECTOR(element, lanes) element __attribute__((vector_size(sizeof(element) * lanes)))

typedef VECTOR(float, LANES32) f32v;
typedef VECTOR(int32_t, LANES32) i32v;
typedef VECTOR(uint32_t, LANES32) u32v;
typedef VECTOR(uint16_t, LANES32) u16v;
typedef VECTOR(uint8_t, LANES32) u8v;
typedef VECTOR(uint16_t, 2 * LANES32) u16w; /* a whole register of them */
typedef VECTOR(double, LANES64) f64v;
typedef VECTOR(int64_t, LANES64) i64v;
typedef VECTOR(uint64_t, LANES64) u64v;
/* Half a register: the 32-bit partners of the 64-bit vectors. */
typedef VECTOR(float, LANES64) f32h;
typedef VECTOR(int32_t, LANES64) i32h;

/* The vector that starts at element i. memcpy makes any alignment and any aliasing legal. */
#define LOAD(type, base, i)                                                               \
    ({                                                                                    \
        type loaded_;                                                                     \
        memcpy(&loaded_, (const char *)(base) + (i) * sizeof loaded_[0], sizeof loaded_); \
        loaded_;                                                                          \
    })

/* For a loop that may be the first to read a tensor. It asks for memory further on, which then
   arrives during the loops that follow, when the CPU's own prefetcher would pause. */
INLINE void prefetch_ahead(const char *place) { __builtin_prefetch(place + 2048); }

INLINE void prefetch_lines_ahead(const char *start, int bytes) {
    for (int at = 0; at < bytes; at += LINE) prefetch_ahead(start + at);
}

#define FETCH(type, base, i)                                               \
    ({                                                                     \
        prefetch_ahead((const char *)(base) + (i) * sizeof((type){0}[0])); \
        LOAD(type, base, i);                                               \
    })

#define RARELY(condition) __builtin_expect(!!(condition), 0)

#define STORE(base, i, vector)                                                      \
    ({                                                                              \
        __auto_type stored_ = (vector);                                             \
        memcpy((char *)(base) + (i) * sizeof stored_[0], &stored_, sizeof stored_); \
    })

/* Subtracting zero keeps the sign of -0.0, which adding it would not. */
#define SPLAT(type, value) ((value) - (type){0})

/* A comparison gives a mask: all ones in the lanes where it holds. */
#define SELECT(mask, yes, no)                                 \
    ({                                                        \
        __auto_type mask_ = (mask);                           \
        (__typeof__(no))((mask_ & (__typeof__(mask_))(yes)) | \
                         (~mask_ & (__typeof__(mask_))(no))); \
    })

INLINE f64v keep_f64(i64v mask, f64v x) { return (f64v)(mask & (i64v)x); }
INLINE f32v keep_f32(i32v mask, f32v x) { return (f32v)(mask & (i32v)x); }
INLINE f64v abs_f64(f64v x) { return (f64v)((i64v)x & INT64_MAX); }
INLINE f32v abs_f32(f32v x) { return (f32v)((i32v)x & INT32_MAX); }

/* Whether any of four vectors holds a NaN. */
#if VECTOR_BYTES == 64
#define ANY_NAN(kind, a, b, c, d) \
    (_mm512_cmp_##kind##_mask(a, b, _CMP_UNORD_Q) | _mm512_cmp_##kind##_mask(c, d, _CMP_UNORD_Q))
#elif VECTOR_BYTES == 32
#define ANY_NAN(kind, a, b, c, d)                                                  \
    _mm256_movemask_##kind(_mm256_or_##kind(_mm256_cmp_##kind(a, b, _CMP_UNORD_Q), \
                                            _mm256_cmp_##kind(c, d, _CMP_UNORD_Q)))
#else
#define ANY_NAN(kind, a, b, c, d)                                                             \
    ({                                                                                        \
        const u64v found = (u64v)(a != a) | (u64v)(b != b) | (u64v)(c != c) | (u64v)(d != d); \
        (found[0] | found[1]) != 0;                                                           \
    })
#endif
INLINE bool any_nan_f32(const f32v *x) { return RARELY(ANY_NAN(ps, x[0], x[1], x[2], x[3])); }
INLINE bool any_nan_f64(const f64v *x) { return RARELY(ANY_NAN(pd, x[0], x[1], x[2], x[3])); }

/* To an aligned place, past the caches if the target can. */
INLINE void store_uncached(char *dst, f32v x) {
#ifdef X86
    X86(stream_ps)((float *)dst, x);
#else
    STORE(dst, 0, x);
#endif
}

#ifdef X86
INLINE f32v sqrt_f32(f32v x) { return X86(sqrt_ps)(x); }
INLINE f64v sqrt_f64(f64v x) { return X86(sqrt_pd)(x); }
#else
INLINE f32v sqrt_f32(f32v x) { return (f32v){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE f64v sqrt_f64(f64v x) { return (f64v){sqrt(x[0]), sqrt(x[1])}; }
#endif

/* SSE2 cannot compare 64-bit integers, so masks of doubles are made by comparing doubles. */
INLINE i64v first_lanes(int count) {
    static const double NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return (i64v)(LOAD(f64v, NUMBERS, 0) < (double)count);
}

/* Each of these four gives its second argument if either is NaN. */
#ifdef X86
INLINE f64v max_f64(f64v a, f64v b) { return X86(max_pd)(a, b); }
INLINE f64v min_f64(f64v a, f64v b) { return X86(min_pd)(a, b); }
INLINE f32v max_f32(f32v a, f32v b) { return X86(max_ps)(a, b); }
INLINE f32v min_f32(f32v a, f32v b) { return X86(min_ps)(a, b); }
#else
INLINE f64v max_f64(f64v a, f64v b) { return SELECT(a > b, a, b); }
INLINE f64v min_f64(f64v a, f64v b) { return SELECT(a < b, a, b); }
INLINE f32v max_f32(f32v a, f32v b) { return SELECT(a > b, a, b); }
INLINE f32v min_f32(f32v a, f32v b) { return SELECT(a < b, a, b); }
#endif

/* Fused only where the target can, so no verdict may depend on it. */
INLINE f64v multiply_add(f64v a, f64v b, f64v c) {
#if defined(X86) && defined(__FMA__)
    return X86(fmadd_pd)(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE f32v multiply_add_f32(f32v a, f32v b, f32v c) {
#if defined(X86) && defined(__FMA__)
    return X86(fmadd_ps)(a, b, c);
#else
    return a * b + c;
#endif
}

/* Of a mask: whether any lane is set. */
INLINE bool any_negative(i64v x) {
#if VECTOR_BYTES == 64
    return _mm512_movepi64_mask((__m512i)x);
#elif defined(X86)
    return X86(movemask_pd)((f64v)x);
#else
    return (x[0] | x[1]) < 0;
#endif
}

INLINE bool any_bit(u64v x) {
#if VECTOR_BYTES == 64
    return _mm512_test_epi64_mask((__m512i)x, (__m512i)x);
#elif VECTOR_BYTES == 32
    return !_mm256_testz_si256((__m256i)x, (__m256i)x);
#else
    return x[0] | x[1];
#endif
}

INLINE bool any_set(i32v mask) { return any_bit((u64v)mask); }

INLINE double sum_of_lanes(f64v x) {
    double sum = x[0];
    for (int lane = 1; lane < LANES64; lane++) sum += x[lane];
    return sum;
}

INLINE double max_of_lanes(f64v x) {
    double max = x[0];
    for (int lane = 1; lane < LANES64; lane++) max = larger(x[lane], max);
    return max;
}

/* How many lanes were set in all the masks that were added into `masks`. */
INLINE int64_t count_of_lanes(i64v masks) {
    int64_t count = 0;
    for (int lane = 0; lane < LANES64; lane++) count -= masks[lane];
    return count;
}

INLINE int64_t count_of_lanes32(i32v masks) {
    int32_t count = 0;
    for (int lane = 0; lane < LANES32; lane++) count -= masks[lane];
    return count;
}

/* Changes of width. Values must fit the narrower type. */
#if VECTOR_BYTES == 64

INLINE u32v widen_u8(u8v x) { return (u32v)_mm512_cvtepu8_epi32((__m128i)x); }
INLINE u32v widen_u16(u16v x) { return (u32v)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE u8v narrow_to_u8(u32v x) { return (u8v)_mm512_cvtepi32_epi8((__m512i)x); }
INLINE u16v narrow_to_u16(u32v x) { return (u16v)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE u16w pack_to_u16(u32v a, u32v b) {
    return (u16w)_mm512_permutexvar_epi64((__m512i){0, 2, 4, 6, 1, 3, 5, 7},
                                          _mm512_packus_epi32((__m512i)a, (__m512i)b));
}
INLINE f64v widen_f32(f32h x) { return _mm512_cvtps_pd(x); }
INLINE f64v i32_to_f64(i32h x) { return _mm512_cvtepi32_pd((__m256i)x); }

#define HAVE_FLOAT16_INSTRUCTIONS
INLINE f32v widen_f16(u16v x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE u16v round_to_f16(f32v x) { return (u16v)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#elif VECTOR_BYTES == 32

INLINE u32v widen_u8(u8v x) { return (u32v)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE u32v widen_u16(u16v x) { return (u32v)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE u16v narrow_to_u16(u32v x) {
    return (u16v)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE u8v narrow_to_u8(u32v x) {
    __m128i words = (__m128i)narrow_to_u16(x);
    return (u8v)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
}
INLINE u16w pack_to_u16(u32v a, u32v b) {
    return (u16w)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0xD8);
}
INLINE f64v widen_f32(f32h x) { return _mm256_cvtps_pd(x); }
INLINE f64v i32_to_f64(i32h x) { return _mm256_cvtepi32_pd((__m128i)x); }

#define HAVE_FLOAT16_INSTRUCTIONS
INLINE f32v widen_f16(u16v x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE u16v round_to_f16(f32v x) { return (u16v)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#else

#define CONVERT __builtin_convertvector
INLINE u32v widen_u16(u16v x) { return CONVERT(x, u32v); }
INLINE u32v widen_u8(u8v x) { return widen_u16(CONVERT(x, u16v)); }
INLINE u16v narrow_to_u16(u32v x) { return CONVERT(x, u16v); }
INLINE u8v narrow_to_u8(u32v x) { return CONVERT(narrow_to_u16(x), u8v); }
INLINE u16w pack_to_u16(u32v a, u32v b) {
    return (u16w){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
}
INLINE f64v widen_f32(f32h x) { return CONVERT(x, f64v); }
INLINE f64v i32_to_f64(i32h x) { return CONVERT(x, f64v); }

#endif

INLINE f32h half_of(f32v x, int half) {
#if VECTOR_BYTES == 64
    return half ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x);
#elif VECTOR_BYTES == 32
    return half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x);
#else
    return LOAD(f32h, &x, half * LANES64);
#endif
}

INLINE f64v widen_half(f32v x, int half) { return widen_f32(half_of(x, half)); }
INLINE f64v sum_of_halves(f32v x) { return widen_half(x, 0) + widen_half(x, 1); }
INLINE f32h narrow_to_f32(f64v x) { return __builtin_convertvector(x, f32h); }

INLINE f32v join_halves(f32h low, f32h high) {
#if VECTOR_BYTES == 64
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif VECTOR_BYTES == 32
    return _mm256_set_m128(high, low);
#else
    return (f32v){low[0], low[1], high[0], high[1]};
#endif
}
