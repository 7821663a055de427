/* One loop for each common pair of types, where cast.c would take several passes.

   Each joins a reader of its source to a writer of its target, which hand over four vectors of
   32-bit lanes, or eight of doubles. It stops at values for which that is not enough. */
#include "direct_casts.h"

#include "narrow_floats.h"
#include "shuffles.h"
#include "steps.h"

enum { STEP = WAYS * LANES32 };

#define EACH_WIDE_WAY(i) _Pragma("GCC unroll 8") for (int i = 0; i < 2 * WAYS; i++)
#define AT(type, src, i) LOAD(type, (src) + (i) * sizeof(type), 0) /* the i-th vector */
#define PUT(dst, i, vector) STORE((dst) + (i) * sizeof(vector), 0, vector)

/* ---- Reading the i-th vector ---- */

/* The first and the second 32 bits of 64-bit elements. */
INLINE i32v firsts(const char *src, int i) {
    return (i32v)evens_f32(AT(f32v, src, 2 * i), AT(f32v, src, 2 * i + 1));
}

INLINE i32v seconds(const char *src, int i) {
    return (i32v)odds_f32(AT(f32v, src, 2 * i), AT(f32v, src, 2 * i + 1));
}

INLINE i32v read_words(const char *src, int i, ts_dtype from) {
    switch (from) {
    case BOOL: return min_i32((i32v)widen_u8(AT(u8v, src, i)), SPLAT(i32v, 1));
    case UINT8: return (i32v)widen_u8(AT(u8v, src, i));
    case INT8: return widen_i8(AT(i8v, src, i));
    case INT16: return widen_i16(AT(i16v, src, i));
    case INT32: return AT(i32v, src, i);
    default: return in_order(firsts(src, i));
    }
}

INLINE bool has_doubles(ts_dtype type) { return type == FLOAT64 || type == COMPLEX128; }

INLINE f64v read_doubles(const char *src, int i, ts_dtype from) {
    if (from == FLOAT64) return AT(f64v, src, i);
    return in_order(evens_f64(AT(f64v, src, 2 * i), AT(f64v, src, 2 * i + 1)));
}

/* Doubles are rounded to suit the type `to`. */
INLINE f32v read_singles(const char *src, int i, ts_dtype to, ts_dtype from) {
    if (is_integer(from)) return __builtin_convertvector(read_words(src, i, from), f32v);
    switch (from) {
    case FLOAT16: return decode_f16(AT(u16v, src, i));
    case BFLOAT16: return (f32v)(widen_u16(AT(u16v, src, i)) << 16);
    case FLOAT32: return AT(f32v, src, i);
    case COMPLEX64: return (f32v)in_order(firsts(src, i));
    default: break;
    }
    const f64v low = read_doubles(src, 2 * i, from), high = read_doubles(src, 2 * i + 1, from);
    return bits_of(to) == 16 ? join_halves(shortened(low), shortened(high))
                             : join_halves(narrow_to_f32(low), narrow_to_f32(high));
}

INLINE i32v read_truncated(const char *src, int i, ts_dtype from) {
    if (!has_doubles(from)) return truncate_f32(read_singles(src, i, FLOAT32, from));
    return (i32v)join_halves((f32h)truncate_f64(read_doubles(src, 2 * i, from)),
                             (f32h)truncate_f64(read_doubles(src, 2 * i + 1, from)));
}

/* Words that are zero where the elements are. */
INLINE i32v read_magnitudes(const char *src, int i, ts_dtype from) {
    const int32_t kept = is_integer(from) ? -1 : INT32_MAX;
    if (bits_of(from) == 32) return AT(i32v, src, i) & kept;
    f64v parts[2];
    if (from == COMPLEX128) {
        for (int half = 0; half < 2; half++) {
            const f64v a = AT(f64v, src, 4 * i + 2 * half), b = AT(f64v, src, 4 * i + 2 * half + 1);
            parts[half] = (f64v)in_order((i64v)evens_f64(a, b) | (i64v)odds_f64(a, b));
        }
        src = (const char *)parts, i = 0;
    }
    return in_order((firsts(src, i) & (from == COMPLEX64 ? kept : -1)) | (seconds(src, i) & kept));
}

INLINE bool integers_fit(const char *src, ts_dtype type, int bits) {
    const uint32_t half = 1u << (bits - 1);
    u64v all = {0};
#pragma GCC unroll 8
    for (int i = 0; i < STEP * size_of(type) / VECTOR_BYTES; i++)
        all |= type == INT64 ? AT(u64v, src, i) + half : (u64v)(AT(u32v, src, i) + half);
    return !any_bit(type == INT64 ? all >> bits : (u64v)((u32v)all >> bits));
}

/* ---- Writing ---- */

/* Clamps them. */
INLINE void write_words(char *dst, ts_dtype to, const i32v *x) {
    if (to == INT64) {
        EACH_WIDE_WAY(i) PUT(dst, i, widen_i32((i32h)half_of((f32v)x[i / 2], i % 2)));
        return;
    }
    const i16w low = in_order(pack_to_i16(x[0], x[1])), high = in_order(pack_to_i16(x[2], x[3]));
    const u8w bytes = in_order(pack_to_bytes(low, high, to != UINT8));
    if (to == INT32)
        EACH_WAY(i) PUT(dst, i, x[i]);
    else if (to == INT16)
        PUT(dst, 0, low), PUT(dst, 1, high);
    else
        PUT(dst, 0, to == BOOL ? (u8w)(bytes != 0) & 1 : bytes);
}

INLINE void write_doubles(char *dst, int i, ts_dtype to, f64v x) {
    if (to == FLOAT64)
        PUT(dst, i, x);
    else
        for (int half = 0; half < 2; half++)
            PUT(dst, 2 * i + half, zip_f64(in_turns(x), (f64v){0}, half));
}

INLINE void write_singles(char *dst, ts_dtype to, const f32v *x) {
    if (to == BFLOAT16)
        for (int i = 0; i < WAYS; i += 2)
            PUT(dst, i / 2, pack_to_u16(round_off((u32v)x[i], 16), round_off((u32v)x[i + 1], 16)));
    else if (to == FLOAT16)
        EACH_WAY(i) PUT(dst, i, encode_f16(x[i]));
    else if (to == FLOAT32)
        EACH_WAY(i) PUT(dst, i, x[i]);
    else if (to == COMPLEX64)
        EACH_WIDE_WAY(i) PUT(dst, i, zip_f32(in_turns(x[i / 2]), (f32v){0}, i % 2));
    else
        EACH_WIDE_WAY(i) write_doubles(dst, i, to, widen_half(x[i / 2], i % 2));
}

/* ---- Casting STEP elements. False leaves them to cast.c. ---- */

INLINE bool to_integers(char *dst, ts_dtype to, const char *src, ts_dtype from) {
    i32v x[WAYS];
    EACH_WAY(i) x[i] = to == BOOL ? read_magnitudes(src, i, from) : read_truncated(src, i, from);
    const i32v least = min_i32(min_i32(x[0], x[1]), min_i32(x[2], x[3]));
    if (to != BOOL && any_set(least == INT32_MIN)) return false;
    write_words(dst, to, x);
    return true;
}

INLINE bool to_floats(char *dst, ts_dtype to, const char *src, ts_dtype from) {
    /* Integers pass through int32, and on their way to bfloat16 through float32. */
    const int bits = to == BFLOAT16 ? 25 : from == INT64 ? 32 : 0;
    if (is_integer(from) && bits_of(from) >= 32 && bits && !integers_fit(src, from, bits))
        return false;
    if (has_doubles(to) && is_integer(from)) {
        EACH_WAY(i) {
            const f32v words = (f32v)read_words(src, i, from);
            write_doubles(dst, 2 * i, to, i32_to_f64((i32h)half_of(words, 0)));
            write_doubles(dst, 2 * i + 1, to, i32_to_f64((i32h)half_of(words, 1)));
        }
    } else if (has_doubles(to) && has_doubles(from)) {
        f64v x[2 * WAYS];
        EACH_WIDE_WAY(i) x[i] = read_doubles(src, i, from);
        if (any_nan_f64(x) || any_nan_f64(x + WAYS)) EACH_WIDE_WAY(i) x[i] = canonical_nan64(x[i]);
        EACH_WIDE_WAY(i) write_doubles(dst, i, to, x[i]);
    } else {
        f32v x[WAYS];
        EACH_WAY(i) x[i] = read_singles(src, i, to, from);
        if (!is_integer(from) && any_nan_f32(x)) EACH_WAY(i) x[i] = canonical_nan(x[i]);
        write_singles(dst, to, x);
    }
    return true;
}

/* ---- Between integers, where C's own casts are right and the compiler vectorises them ---- */

typedef uint8_t any_BOOL, any_UINT8;
typedef int8_t any_INT8;
#define ANY(name, type) typedef type __attribute__((aligned(1), may_alias)) any_##name
ANY(INT16, int16_t);
ANY(UINT16, uint16_t);
ANY(INT32, int32_t);
ANY(UINT32, uint32_t);
ANY(INT64, int64_t);
ANY(UINT64, uint64_t);
ANY(FLOAT16, uint16_t); /* only their magnitudes are read, to make bools */
ANY(BFLOAT16, uint16_t);

#define WRAP(to, from)                                                      \
    ({                                                                      \
        for (int i = 0; i < GROUP; i++) {                                   \
            any_##from x = ((const any_##from *)in)[i];                     \
            if (!is_integer(from)) x &= (any_##from)INT16_MAX;              \
            ((any_##to *)out)[i] = to == BOOL || from == BOOL ? x != 0 : x; \
        }                                                                   \
        true;                                                               \
    })
#define JOINED(to, from) \
    (is_integer(to) ? to_integers(out, to, in, from) : to_floats(out, to, in, from))
enum { WRAP_COUNT = GROUP, JOINED_COUNT = STEP };

/* ---- The pairs ---- */

/* The last step overlaps the one before, so that no element is left over. */
#define DEFINE(HOW, to, from)                                                                  \
    static int64_t to##_from_##from(char *restrict dst, const char *restrict src, int64_t n) { \
        for (int64_t next = 0; next < n; next += HOW##_COUNT) {                                \
            const int64_t first = min64(next, n - HOW##_COUNT);                                \
            const char *restrict in = src + first * size_of(from);                             \
            char *restrict out = dst + first * size_of(to);                                    \
            prefetch_lines_ahead(in, HOW##_COUNT * size_of(from));                             \
            if (!HOW(to, from)) return next;                                                   \
        }                                                                                      \
        return n;                                                                              \
    }

#define FROM_SHORT_INTEGERS(X, HOW, to) \
    X(HOW, to, BOOL) X(HOW, to, UINT8) X(HOW, to, INT8) X(HOW, to, INT16)
#define FROM_INTEGERS(X, HOW, to) \
    FROM_SHORT_INTEGERS(X, HOW, to) X(HOW, to, INT32) X(HOW, to, INT64)
#define FROM_ANY_INTEGER(X, to) \
    FROM_INTEGERS(X, WRAP, to) X(WRAP, to, UINT16) X(WRAP, to, UINT32) X(WRAP, to, UINT64)
#define FROM_WIDE_FLOATS(X, to) \
    X(JOINED, to, FLOAT32) X(JOINED, to, FLOAT64) X(JOINED, to, COMPLEX64) X(JOINED, to, COMPLEX128)
#define FROM_FLOATS(X, to) X(JOINED, to, FLOAT16) X(JOINED, to, BFLOAT16) FROM_WIDE_FLOATS(X, to)
#define FROM_ALL(X, to) FROM_INTEGERS(X, JOINED, to) FROM_FLOATS(X, to)

/* Wrapping gives the same bits with or without a sign, so those pairs are listed as unsigned. */
#define PAIRS(X)                                                                         \
    FROM_SHORT_INTEGERS(X, WRAP, BOOL) X(WRAP, BOOL, UINT16) X(WRAP, BOOL, FLOAT16)      \
    X(WRAP, BOOL, BFLOAT16) X(JOINED, BOOL, INT32) X(JOINED, BOOL, UINT32)               \
    X(JOINED, BOOL, INT64) X(JOINED, BOOL, UINT64) FROM_WIDE_FLOATS(X, BOOL)             \
    FROM_ANY_INTEGER(X, UINT8) FROM_ANY_INTEGER(X, UINT16) FROM_ANY_INTEGER(X, UINT32)   \
    FROM_ANY_INTEGER(X, UINT64) FROM_FLOATS(X, UINT8) FROM_FLOATS(X, INT8)               \
    FROM_FLOATS(X, INT16) FROM_FLOATS(X, INT32) FROM_FLOATS(X, INT64)                    \
    FROM_ALL(X, FLOAT16) FROM_ALL(X, BFLOAT16) FROM_ALL(X, FLOAT32) FROM_ALL(X, FLOAT64) \
    FROM_ALL(X, COMPLEX64) FROM_ALL(X, COMPLEX128)

PAIRS(DEFINE)

/* Leaving out the casts that cast.c does not ask for lets the compiler drop those loops. */
#define IS_COMPLEX(type) (type == COMPLEX64 || type == COMPLEX128)
#define LIST(HOW, to, from) \
    [to][from] = to == from || (IS_COMPLEX(to) && IS_COMPLEX(from)) ? NULL : to##_from_##from,
static direct_cast *const CASTS[E8M0FNU + 1][E8M0FNU + 1] = {PAIRS(LIST)};

direct_cast *FOR_TARGET(ts_direct_cast)(ts_dtype to, ts_dtype from) {
    static const ts_dtype OF_SIZE[] = {[1] = UINT8, [2] = UINT16, [4] = UINT32, [8] = UINT64};
    if (is_integer(from) && is_signed(to) && !is_packed(to)) to = OF_SIZE[size_of(to)];
    return CASTS[to][from];
}
