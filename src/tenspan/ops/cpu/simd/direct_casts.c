/* One loop for each common pair of types, where cast.c would take several passes.

   They are C's own casts, which the compiler vectorises. Those follow the contract for ordinary
   values only, so each group of elements is inspected first. */
#include "direct_casts.h"

#include "narrow_floats.h"

/* ---- Reading and writing one element ---- */

#define UNALIGNED(name, type) typedef type __attribute__((aligned(1), may_alias)) name
UNALIGNED(any_i16, int16_t);
UNALIGNED(any_u16, uint16_t);
UNALIGNED(any_i32, int32_t);
UNALIGNED(any_u32, uint32_t);
UNALIGNED(any_i64, int64_t);
UNALIGNED(any_u64, uint64_t);
UNALIGNED(any_f32, float);
UNALIGNED(any_f64, double);

#define GET_BOOL(src, i) (((const uint8_t *)src)[i] != 0)
#define GET_UINT8(src, i) ((const uint8_t *)src)[i]
#define GET_INT8(src, i) ((const int8_t *)src)[i]
#define GET_UINT16(src, i) ((const any_u16 *)src)[i]
#define GET_INT16(src, i) ((const any_i16 *)src)[i]
#define GET_UINT32(src, i) ((const any_u32 *)src)[i]
#define GET_INT32(src, i) ((const any_i32 *)src)[i]
#define GET_UINT64(src, i) ((const any_u64 *)src)[i]
#define GET_INT64(src, i) ((const any_i64 *)src)[i]
#define GET_BFLOAT16(src, i) BITS_AS(float, uint32_t, (uint32_t)GET_UINT16(src, i) << 16)
#define GET_FLOAT32(src, i) ((const any_f32 *)src)[i]
#define GET_FLOAT64(src, i) ((const any_f64 *)src)[i]
#define GET_COMPLEX64(src, i) GET_FLOAT32(src, 2 * i)

#define PUT_BOOL(dst, i, x) ((uint8_t *)dst)[i] = (x) != 0
#define PUT_UINT8(dst, i, x) ((uint8_t *)dst)[i] = (x)
#define PUT_UINT16(dst, i, x) ((any_u16 *)dst)[i] = (x)
#define PUT_UINT32(dst, i, x) ((any_u32 *)dst)[i] = (x)
#define PUT_UINT64(dst, i, x) ((any_u64 *)dst)[i] = (x)
#define PUT_INT8 PUT_UINT8
#define PUT_INT16 PUT_UINT16
#define PUT_INT32 PUT_UINT32
#define PUT_INT64 PUT_UINT64
#define PUT_FLOAT32(dst, i, x) ((any_f32 *)dst)[i] = (x)
#define PUT_FLOAT64(dst, i, x) ((any_f64 *)dst)[i] = (x)
#define PUT_COMPLEX64(dst, i, x) PUT_FLOAT32(dst, 2 * i, x), PUT_FLOAT32(dst, 2 * i + 1, 0)

/* ---- Inspecting a group ---- */

/* Whether no word is above `limit`, or is negative unless that is allowed. */
#define ALL_WITHIN(vector, word, src, bytes, limit, sign_allowed)                             \
    ({                                                                                        \
        const word sign = (word)1 << (8 * sizeof(word) - 1);                                  \
        vector beyond = {0};                                                                  \
        for (int at = 0; at < (bytes); at += VECTOR_BYTES) {                                  \
            vector x = LOAD(vector, (src) + at, 0);                                           \
            beyond |=                                                                         \
                (sign_allowed) ? (word)(limit) - (x & (word)~sign) : ((word)(limit) - x) | x; \
        }                                                                                     \
        !any_bit((u64v)(beyond & sign));                                                      \
    })

INLINE bool floats_are_within(const char *src, ts_dtype type, double limit, bool sign_allowed) {
    const int bytes = GROUP * size_of(type);
    const uint32_t single = BITS_AS(uint32_t, float, limit);
    if (type == BFLOAT16) return ALL_WITHIN(u16w, uint16_t, src, bytes, single >> 16, sign_allowed);
    if (type == FLOAT64)
        return ALL_WITHIN(u64v, uint64_t, src, bytes, BITS_AS(uint64_t, double, limit),
                          sign_allowed);
    return ALL_WITHIN(u32v, uint32_t, src, bytes, single, sign_allowed);
}

INLINE bool has_nan(const char *src, ts_dtype type) {
    const int bytes = GROUP * size_of(type);
    if (type == FLOAT16) return !ALL_WITHIN(u16w, uint16_t, src, bytes, 0x7C00, true);
    if (type == BFLOAT16) return !floats_are_within(src, type, INFINITY, true);
    u64v found = {0};
    for (int at = 0; at < bytes; at += 2 * VECTOR_BYTES)
        found |= type == FLOAT64
                     ? (u64v)either_nan_f64(LOAD(f64v, src + at, 0), LOAD(f64v, src + at, LANES64))
                     : (u64v)either_nan_f32(LOAD(f32v, src + at, 0), LOAD(f32v, src + at, LANES32));
    return any_bit(found);
}

INLINE const char *with_canonical_nans(char *copy, const char *src, ts_dtype type) {
    const uint16_t infinity = type == FLOAT16 ? 0x7C00 : 0x7F80, quiet = infinity | infinity >> 1;
    for (int at = 0; at < GROUP * size_of(type); at += VECTOR_BYTES)
        if (type == FLOAT64) {
            STORE(copy + at, 0, canonical_nan64(LOAD(f64v, src + at, 0)));
        } else if (bits_of(type) == 16) {
            u16w x = LOAD(u16w, src + at, 0);
            STORE(copy + at, 0, SELECT((x & 0x7FFF) > infinity, (x & 0x8000) | quiet, x));
        } else {
            STORE(copy + at, 0, canonical_nan(LOAD(f32v, src + at, 0)));
        }
    return copy;
}

INLINE bool integers_fit(const char *src, ts_dtype type, int bits) {
    const uint32_t half = 1u << (bits - 1);
    u64v beyond = {0};
    for (int at = 0; at < GROUP * size_of(type); at += VECTOR_BYTES)
        beyond |= type == INT64 ? (LOAD(u64v, src + at, 0) + half) >> bits
                                : (u64v)((LOAD(u32v, src + at, 0) + half) >> bits);
    return !any_bit(beyond);
}

/* The group, or a mended copy of it, if C's casts are right for that; else NULL. */
INLINE const char *inspect(char *copy, const char *src, ts_dtype to, ts_dtype from) {
    if (to == BOOL) return src;
    if (is_integer(from)) {
        if (is_integer(to) || fits_float32(from)) return src;
        if (bits_of(to) == 16) return integers_fit(src, from, 25) ? src : NULL; /* in float32 */
        return from != INT64 || integers_fit(src, from, 31) ? src : NULL;
    }
    if (!is_integer(to)) return has_nan(src, from) ? with_canonical_nans(copy, src, from) : src;
    const double limit =
        fits_float32(to) ? (1 << (bits_of(to) - is_signed(to))) - 1 : 0x1.FFFFFEp30;
    return floats_are_within(src, from, limit, is_signed(to)) ? src : NULL;
}

/* ---- Casting a group ---- */

#define EACH(i) for (int i = 0; i < GROUP; i++)

/* Rounds to odd at 13 bits: two more than float16 has, and few enough that float32 keeps them all
   even among bfloat16's subnormals. A later rounding then gives what a single one would. */
INLINE f32h shortened(u64v bits) {
    const uint64_t lost = (1ull << 40) - 1;
    return narrow_to_f32((f64v)((bits | ((bits & lost) + lost)) & ~lost));
}

INLINE f32v load_for_rounding(const char *src, int i, ts_dtype type) {
    if (type == FLOAT32) return LOAD(f32v, src, i);
    return join_halves(shortened(LOAD(u64v, src, i)), shortened(LOAD(u64v, src, i + LANES64)));
}

INLINE void round_group(char *dst, ts_dtype to, const char *src, ts_dtype from) {
    for (int i = 0; i < GROUP; i += 2 * LANES32) {
        f32v first = load_for_rounding(src, i, from);
        f32v second = load_for_rounding(src, i + LANES32, from);
        if (to == BFLOAT16) {
            STORE(dst, i, pack_to_u16(round_off((u32v)first, 16), round_off((u32v)second, 16)));
        } else {
            STORE(dst, i, encode_f16(first));
            STORE(dst, i + LANES32, encode_f16(second));
        }
    }
}

#define PLAIN(to, from) EACH(i) PUT_##to(out, i, GET_##from(in, i))
/* Only AVX-512 converts vectors between floats and anything wider than int32. */
#define VIA_INT32(to, from) EACH(i) PUT_##to(out, i, (int32_t)GET_##from(in, i))
#define ROUND(to, from) round_group(out, to, in, from)
#define VIA_FLOAT32(to, from)                                             \
    float floats[GROUP];                                                  \
    EACH(i) floats[i] = from == INT64 ? (float)(int32_t)GET_##from(in, i) \
                                      : (float)GET_##from(in, i);         \
    round_group(out, to, (const char *)floats, FLOAT32)
#define DECODE_HALF(to, from) \
    for (int i = 0; i < GROUP; i += LANES32) STORE(out, i, decode_f16(LOAD(u16v, in, i)))

/* The last group overlaps the one before, so that no element is left over. */
#define DEFINE(HOW, to, from)                                                                  \
    static int64_t to##_from_##from(char *restrict dst, const char *restrict src, int64_t n) { \
        _Alignas(64) char copy[GROUP * 8];                                                     \
        for (int64_t next = 0; next < n; next += GROUP) {                                      \
            const int64_t first = min64(next, n - GROUP);                                      \
            const char *group = src + first * size_of(from);                                   \
            prefetch_lines_ahead(group, GROUP * size_of(from));                                \
            const char *restrict in = inspect(copy, group, to, from);                          \
            if (!in) return next;                                                              \
            char *restrict out = dst + first * size_of(to);                                    \
            HOW(to, from);                                                                     \
        }                                                                                      \
        return n;                                                                              \
    }

/* ---- The pairs ---- */

#define FROM_SHORT_INTEGERS(X, HOW, to) \
    X(HOW, to, BOOL) X(HOW, to, UINT8) X(HOW, to, INT8) X(HOW, to, INT16)
#define FROM_INTEGERS(X, HOW, to) \
    FROM_SHORT_INTEGERS(X, HOW, to) X(HOW, to, INT32) X(HOW, to, INT64)
#define FROM_ANY_INTEGER(X, to) \
    FROM_INTEGERS(X, PLAIN, to) X(PLAIN, to, UINT16) X(PLAIN, to, UINT32) X(PLAIN, to, UINT64)
#define FROM_FLOATS(X, HOW, to) \
    X(HOW, to, BFLOAT16) X(HOW, to, FLOAT32) X(HOW, to, FLOAT64) X(HOW, to, COMPLEX64)
#define TO_16_BITS(X, to)                                                         \
    FROM_INTEGERS(X, VIA_FLOAT32, to) X(ROUND, to, FLOAT32) X(ROUND, to, FLOAT64) \
    X(VIA_FLOAT32, to, BFLOAT16) X(VIA_FLOAT32, to, COMPLEX64)

/* Wrapping gives the same bits with or without a sign, so those pairs are listed as unsigned. */
#define PAIRS(X)                                                                     \
    FROM_ANY_INTEGER(X, BOOL) FROM_ANY_INTEGER(X, UINT8) FROM_ANY_INTEGER(X, UINT16) \
    FROM_ANY_INTEGER(X, UINT32) FROM_ANY_INTEGER(X, UINT64)                          \
    FROM_INTEGERS(X, VIA_INT32, FLOAT32) FROM_INTEGERS(X, VIA_INT32, COMPLEX64)      \
    FROM_SHORT_INTEGERS(X, PLAIN, FLOAT64) X(PLAIN, FLOAT64, INT32)                  \
    TO_16_BITS(X, BFLOAT16) TO_16_BITS(X, FLOAT16)                                   \
    FROM_FLOATS(X, VIA_INT32, UINT8) FROM_FLOATS(X, VIA_INT32, INT8)                 \
    FROM_FLOATS(X, VIA_INT32, INT16) FROM_FLOATS(X, VIA_INT32, INT32)                \
    FROM_FLOATS(X, VIA_INT32, INT64)                                                 \
    FROM_FLOATS(X, PLAIN, FLOAT32) FROM_FLOATS(X, PLAIN, FLOAT64)                    \
    FROM_FLOATS(X, PLAIN, COMPLEX64) X(DECODE_HALF, FLOAT32, FLOAT16)                \
    X(PLAIN, BOOL, BFLOAT16) X(PLAIN, BOOL, FLOAT32) X(PLAIN, BOOL, FLOAT64)

PAIRS(DEFINE)

/* Leaving out a type's cast to itself lets the compiler drop that loop. */
#define LIST(HOW, to, from) [to][from] = to == from ? NULL : to##_from_##from,
static direct_cast *const CASTS[E8M0FNU + 1][E8M0FNU + 1] = {PAIRS(LIST)};

direct_cast *FOR_TARGET(ts_direct_cast)(ts_dtype to, ts_dtype from) {
    static const ts_dtype OF_SIZE[] = {[1] = UINT8, [2] = UINT16, [4] = UINT32, [8] = UINT64};
    if (is_integer(from) && is_signed(to) && !is_packed(to)) to = OF_SIZE[size_of(to)];
    return CASTS[to][from];
}
