/* Casts between any two types. A value passes through int32, int64, float32 or float64 on its way,
   so there is a loop for each type, not for each pair.

   Every step takes whole vectors, at most CHUNK elements. An `as_` step returns its source if that
   has the right form already, and otherwise fills and returns `out`. `spare` points to the buffers
   that no caller is using: a step takes the first, and passes the rest on. */
#include "direct_casts.h"
#include "narrow_floats.h"

#define EACH32(i, n) for (int64_t i = 0; i < (n); i += LANES32)
#define EACH64(i, n) for (int64_t i = 0; i < (n); i += LANES64)
#define NARROW_FLOATS(CASE)                                                            \
    CASE(FLOAT16) CASE(BFLOAT16) CASE(E4M3FN) CASE(E4M3FNUZ) CASE(E5M2) CASE(E5M2FNUZ) \
    CASE(E8M0FNU) CASE(E2M1FN)

typedef struct {
    _Alignas(64) char bytes[CHUNK * 8];
} buffer;

/* The most that one chain of steps takes, as to_narrow_float, as_float32, as_float64 and as_int64
   do for a uint32. */
enum { MAX_BUFFERS = 4 };

/* ---- Integers ---- */

static bool fits_int32(ts_dtype type) { return bits_of(type) <= 16 || type == INT32; }

static uint64_t largest_integer(ts_dtype type) {
    return UINT64_MAX >> (64 - bits_of(type) + is_signed(type));
}

static int64_t lowest_integer(ts_dtype type) {
    return is_signed(type) ? -(int64_t)largest_integer(type) - 1 : 0;
}

/* The low 32 bits of any integer. */
static const void *as_int32(void *out, const void *src, ts_dtype from, int n) {
    const int bits = bits_of(from);
    if (bits == 32) return src;
    /* Flipping the sign bit and subtracting it extends the sign. */
    const uint32_t sign = is_signed(from) && bits < 32 ? 1u << (bits - 1) : 0;
    if (from == BOOL)
        EACH32(i, n) STORE(out, i, (widen_u8(FETCH(u8v, src, i)) + 0xFF) >> 8);
    else if (bits <= 8)
        EACH32(i, n) STORE(out, i, (widen_u8(FETCH(u8v, src, i)) ^ sign) - sign);
    else if (bits == 16)
        EACH32(i, n) STORE(out, i, (widen_u16(FETCH(u16v, src, i)) ^ sign) - sign);
    else
        EACH64(i, n) STORE(out, i, __builtin_convertvector(FETCH(i64v, src, i), i32h));
    return out;
}

static const void *as_int64(void *out, const void *src, ts_dtype from, int n, buffer *spare) {
    if (bits_of(from) == 64) return src;
    buffer *narrow = spare++;
    src = as_int32(narrow, src, from, n);
    const int64_t kept = from == UINT32 ? (int64_t)UINT32_MAX : -1;
    EACH64(i, n) STORE(out, i, __builtin_convertvector(FETCH(i32h, src, i), i64v) & kept);
    return out;
}

static void wrap_integers(void *dst, ts_dtype to, const void *src, ts_dtype from, int n,
                          buffer *spare) {
    const int bits = bits_of(to);
    if (bits >= 32) {
        const void *wide =
            bits == 64 ? as_int64(dst, src, from, n, spare) : as_int32(dst, src, from, n);
        if (wide != dst) memcpy(dst, wide, n * size_of(to));
        return;
    }
    buffer *wide = spare++;
    src = as_int32(wide, src, from, n);
    const uint32_t kept = (1u << bits) - 1;
    if (bits == 16)
        EACH32(i, n) STORE(dst, i, narrow_to_u16(FETCH(u32v, src, i) & kept));
    else
        EACH32(i, n) STORE(dst, i, narrow_to_u8(FETCH(u32v, src, i) & kept));
}

static void clamp_integers(void *dst, ts_dtype to, const void *src, ts_dtype from, int n,
                           buffer *spare) {
    const uint64_t largest = largest_integer(to);
    buffer *work = spare++;
    if (from == UINT64) {
        EACH64(i, n) {
            u64v x = FETCH(u64v, src, i);
            STORE(work, i, SELECT(x > largest, SPLAT(u64v, largest), x));
        }
    } else {
        const i64v low = SPLAT(i64v, lowest_integer(to));
        const i64v high = SPLAT(i64v, (int64_t)(to == UINT64 ? INT64_MAX : largest));
        src = as_int64(work, src, from, n, spare);
        EACH64(i, n) {
            i64v x = FETCH(i64v, src, i);
            STORE(work, i, SELECT(x > high, high, SELECT(x < low, low, x)));
        }
    }
    wrap_integers(dst, to, work, INT64, n, spare);
}

/* ---- Floats ---- */

/* Rounding twice to nearest can miss the nearest value. So a step that another will follow rounds
   to odd: it truncates, and sets the last bit if anything was lost. SHORTENED does so sooner, but
   may turn the tiniest numbers into zero. */
typedef enum { TO_NEAREST, TO_ODD, SHORTENED } rounding;

static const void *as_float32(void *out, const void *src, ts_dtype from, int n, rounding mode,
                              buffer *spare);

INLINE f32h canonical_nan_half(f32h x) {
    i32h nan = x != x;
    return (f32h)(((i32h)x & ~(nan & 0x3FFFFF)) | (nan & (int32_t)QUIET_NAN32));
}

/* Each half is planted in the mantissa of a power of two; only the last addition rounds. */
INLINE f64v int64_to_f64(u64v x, bool has_sign, rounding mode) {
    const uint64_t sign = has_sign ? 1ull << 63 : 0;
    const double offset = 0x1p84 + 0x1p52 + (double)sign;
    f64v high = (f64v)((x ^ sign) >> 32 | 0x4530000000000000) - offset;
    u64v low = x & UINT32_MAX;
    if (mode == TO_ODD) {
        u64v shortened = (low | ((low & 0x7FF) + 0x7FF)) & ~0x7FFull;
        low = SELECT(abs_f64(high + 0x1p52) >= 0x1p52, shortened, low);
    }
    return high + (f64v)(low | 0x4330000000000000);
}

static const void *as_float64(void *out, const void *src, ts_dtype from, int n, rounding mode,
                              buffer *spare) {
    if (from == FLOAT64) return src;
    buffer *work = spare++;
    if (from == FLOAT32) {
        EACH64(i, n) STORE(out, i, widen_f32(canonical_nan_half(FETCH(f32h, src, i))));
    } else if (!is_integer(from)) {
        src = as_float32(work, src, from, n, TO_NEAREST, spare);
        EACH64(i, n) STORE(out, i, widen_f32(FETCH(f32h, src, i)));
    } else if (fits_int32(from)) {
        src = as_int32(work, src, from, n);
        EACH64(i, n) STORE(out, i, i32_to_f64(FETCH(i32h, src, i)));
    } else {
        src = as_int64(work, src, from, n, spare);
        EACH64(i, n) STORE(out, i, int64_to_f64(FETCH(u64v, src, i), is_signed(from), mode));
    }
    return out;
}

INLINE f32h round_to_odd(f64v x) {
    f32h nearest = __builtin_convertvector(x, f32h);
    f64v got = abs_f64(widen_f32(nearest)), wanted = abs_f64(x);
    i32h too_far = __builtin_convertvector((i64v)(got > wanted), i32h);
    i32h inexact = __builtin_convertvector((i64v)(got != wanted), i32h);
    return (f32h)(((i32h)nearest + too_far) | (inexact & 1));
}

static const void *as_float32(void *out, const void *src, ts_dtype from, int n, rounding mode,
                              buffer *spare) {
    switch (from) {
    case FLOAT32: return src;
#define DECODE(type)                                                 \
    case type:                                                       \
        EACH32(i, n) STORE(out, i, load_narrow_float(src, i, type)); \
        return out;
        NARROW_FLOATS(DECODE)
    default: break;
    }

    buffer *work = spare++;
    if (fits_float32(from) || (from == INT32 && mode == TO_NEAREST)) {
        src = as_int32(work, src, from, n);
        EACH32(i, n) STORE(out, i, __builtin_convertvector(FETCH(i32v, src, i), f32v));
        return out;
    }
    src = as_float64(work, src, from, n, TO_ODD, spare);
    if (mode == TO_ODD)
        EACH64(i, n) STORE(out, i, round_to_odd(FETCH(f64v, src, i)));
    else if (mode == SHORTENED)
        EACH64(i, n) STORE(out, i, shortened(FETCH(f64v, src, i)));
    else
        EACH64(i, n)
            STORE(out, i, canonical_nan_half(__builtin_convertvector(FETCH(f64v, src, i), f32h)));
    return out;
}

/* These two keep a NaN's every bit. */
static const void *clamp_float32(void *out, const void *src, ts_dtype to, int n) {
    const f32v low = SPLAT(f32v, lowest_finite(to)), high = SPLAT(f32v, largest_finite(to));
    EACH32(i, n) STORE(out, i, min_f32(high, max_f32(low, FETCH(f32v, src, i))));
    return out;
}

static void clamp_float64(void *out, const void *src, int n) {
    const f64v high = SPLAT(f64v, DBL_MAX);
    EACH64(i, n) STORE(out, i, min_f64(high, max_f64(-high, FETCH(f64v, src, i))));
}

static void to_float64(void *dst, const void *src, ts_dtype from, int n, bool saturate,
                       buffer *spare) {
    if (as_float64(dst, src, from, n, TO_NEAREST, spare) != dst)
        EACH64(i, n) STORE(dst, i, canonical_nan64(FETCH(f64v, src, i)));
    if (saturate) clamp_float64(dst, dst, n);
}

static void to_float32(void *dst, const void *src, ts_dtype from, int n, bool saturate,
                       buffer *spare) {
    if (as_float32(dst, src, from, n, TO_NEAREST, spare) != dst)
        EACH32(i, n) STORE(dst, i, canonical_nan(FETCH(f32v, src, i)));
    if (saturate) clamp_float32(dst, dst, FLOAT32, n);
}

static void to_narrow_float(void *dst, ts_dtype to, const void *src, ts_dtype from, int n,
                            bool saturate, buffer *spare) {
    buffer *work = spare++;
    /* An integer that float32 would round is past the end of most of these types. */
    const bool rounds_once = is_integer(from) && largest_finite(to) < 0x1p24f;
    const rounding mode = rounds_once ? TO_NEAREST : to == E8M0FNU ? TO_ODD : SHORTENED;
    src = as_float32(work, src, from, n, mode, spare);
    if (saturate) src = clamp_float32(work, src, to, n);
    switch (to) {
#define ENCODE(type)                                                        \
    case type:                                                              \
        EACH32(i, n) store_narrow_float(dst, i, FETCH(f32v, src, i), type); \
        break;
        NARROW_FLOATS(ENCODE)
    default: break;
    }
}

INLINE u64v truncate_to_64_bits(f64v x, ts_dtype to) {
    /* Before AVX-512, only the conversion to 32 bits works on whole vectors. */
    if (!any_negative((i64v)(abs_f64(x) >= 0x1p31)))
        return (u64v) __builtin_convertvector(__builtin_convertvector(x, i32h), i64v);
    return to == UINT64 ? __builtin_convertvector(x, u64v)
                        : (u64v) __builtin_convertvector(x, i64v);
}

/* These two truncate and clamp; NaN gives 0. */
static void float32_to_short_integers(void *dst, ts_dtype to, const void *src, ts_dtype from,
                                      int n, buffer *spare) {
    const f32v low = SPLAT(f32v, (float)lowest_integer(to));
    const f32v high = SPLAT(f32v, (float)largest_integer(to));
    buffer *work = spare++;
    src = as_float32(work, src, from, n, TO_NEAREST, spare);
    EACH32(i, n) {
        f32v x = FETCH(f32v, src, i);
        x = min_f32(high, max_f32(low, (f32v)((i32v)x & (x == x))));
        STORE(work, i, __builtin_convertvector(x, i32v));
    }
    wrap_integers(dst, to, work, INT32, n, spare);
}

static void floats_to_integers(void *dst, ts_dtype to, const void *src, ts_dtype from, int n,
                               buffer *spare) {
    const f64v low = SPLAT(f64v, (double)lowest_integer(to));
    const f64v high = SPLAT(f64v, (double)largest_integer(to));
    buffer *doubles = spare++, *integers = spare++;
    src = as_float64(doubles, src, from, n, TO_NEAREST, spare);
    if (fits_int32(to)) {
        EACH64(i, n) {
            f64v x = FETCH(f64v, src, i);
            x = min_f64(high, max_f64(low, keep_f64((i64v)(x == x), x)));
            STORE(integers, i, __builtin_convertvector(x, i32h));
        }
        wrap_integers(dst, to, integers, INT32, n, spare);
        return;
    }
    /* A 64-bit limit rounds up to a double that is out of range, so it is put in afterwards. */
    const u64v largest = SPLAT(u64v, largest_integer(to));
    EACH64(i, n) {
        f64v x = FETCH(f64v, src, i);
        f64v inside = max_f64(low, keep_f64((i64v)(x < high), x));
        STORE(integers, i, SELECT(x >= high, largest, truncate_to_64_bits(inside, to)));
    }
    wrap_integers(dst, to, integers, INT64, n, spare);
}

static void to_bool(void *dst, const void *src, ts_dtype from, int n, buffer *spare) {
    buffer *work = spare++;
    src = as_float32(work, src, from, n, TO_ODD, spare); /* which rounds nothing else to zero */
    EACH32(i, n) STORE(dst, i, narrow_to_u8((u32v)(FETCH(f32v, src, i) != 0) & 1));
}

static void cast_real(void *dst, ts_dtype to, const void *src, ts_dtype from, int n,
                      bool saturate, buffer *spare) {
    if (to == BOOL)
        to_bool(dst, src, from, n, spare);
    else if (to == FLOAT64)
        to_float64(dst, src, from, n, saturate, spare);
    else if (to == FLOAT32)
        to_float32(dst, src, from, n, saturate, spare);
    else if (!is_integer(to))
        to_narrow_float(dst, to, src, from, n, saturate, spare);
    else if (!is_integer(from) && fits_float32(from) && fits_float32(to))
        float32_to_short_integers(dst, to, src, from, n, spare);
    else if (!is_integer(from))
        floats_to_integers(dst, to, src, from, n, spare);
    else if (saturate)
        clamp_integers(dst, to, src, from, n, spare);
    else
        wrap_integers(dst, to, src, from, n, spare);
}

/* ---- Complex numbers ---- */

INLINE void copy_parts(char *dst, int dst_step, const char *src, int src_step, int n, size_t size) {
    for (int64_t i = 0; i < n; i++)
        memcpy(dst + i * dst_step * size, src + i * src_step * size, size);
}

static void from_complex(char *dst, ts_dtype to, const char *src, ts_dtype from, int n,
                         bool saturate, buffer *spare) {
    buffer *parts = spare++;
    if (to == BOOL) {
        to_bool(parts->bytes, src, part_of(from), n, spare);
        to_bool(parts->bytes + n, src + n * size_of(part_of(from)), part_of(from), n, spare);
        for (int i = 0; i < n; i++) dst[i] = parts->bytes[2 * i] | parts->bytes[2 * i + 1];
        return;
    }
    if (from == COMPLEX64)
        copy_parts(parts->bytes, 1, src, 2, n, sizeof(float));
    else
        copy_parts(parts->bytes, 1, src, 2, n, sizeof(double));
    cast_real(dst, to, parts, part_of(from), n, saturate, spare);
}

static void to_complex(char *dst, ts_dtype to, const char *src, ts_dtype from, int n,
                       bool saturate, buffer *spare) {
    buffer *parts = spare++;
    cast_real(parts, part_of(to), src, from, n, saturate, spare);
    memset(dst, 0, n * size_of(to));
    if (to == COMPLEX64)
        copy_parts(dst, 2, parts->bytes, 1, n, sizeof(float));
    else
        copy_parts(dst, 2, parts->bytes, 1, n, sizeof(double));
}

/* ---- One type to itself ---- */

/* The code just below an infinity's is the largest finite value's. */
#define CLAMP_INFINITIES(word, infinity)                            \
    for (int64_t i = 0; i < bytes; i += sizeof(word)) {             \
        word code;                                                  \
        memcpy(&code, src + i, sizeof code);                        \
        code -= (word)(code << 1) == (word)((word)(infinity) << 1); \
        memcpy(dst + i, &code, sizeof code);                        \
    }

static void copy_saturated(char *restrict dst, const char *restrict src, ts_dtype type,
                           int64_t bytes) {
    switch (is_complex(type) ? part_of(type) : type) {
    case E5M2: CLAMP_INFINITIES(uint8_t, 0x7C) break;
    case FLOAT16: CLAMP_INFINITIES(uint16_t, 0x7C00) break;
    case BFLOAT16: CLAMP_INFINITIES(uint16_t, 0x7F80) break;
    case FLOAT32: CLAMP_INFINITIES(uint32_t, INFINITY32) break;
    case FLOAT64: CLAMP_INFINITIES(uint64_t, 0x7FF0000000000000) break;
    default: memcpy(dst, src, bytes);
    }
}

/* ---- Any length ---- */

static void cast_vectors(char *dst, ts_dtype to, const char *src, ts_dtype from, int n,
                         bool saturate) {
    buffer *spare = SCRATCH(buffer, MAX_BUFFERS);
    if (is_complex(from))
        from_complex(dst, to, src, from, n, saturate, spare);
    else if (is_complex(to))
        to_complex(dst, to, src, from, n, saturate, spare);
    else
        cast_real(dst, to, src, from, n, saturate, spare);
}

void FOR_TARGET(ts_cast)(void *dst, ts_dtype to, const void *src, ts_dtype from, int64_t n,
                         bool saturate) {
    if (to == from) {
        if (saturate)
            copy_saturated(dst, src, to, n * size_of(to));
        else
            memcpy(dst, src, n * size_of(to));
        return;
    }
    if (is_complex(to) && is_complex(from)) {
        to = part_of(to);
        from = part_of(from);
        n *= 2;
    }
    char *out = dst;
    const char *in = src;
    direct_cast *direct = saturate ? NULL : FOR_TARGET(ts_direct_cast)(to, from);
    while (n >= LANES32) {
        int64_t count = direct && n >= GROUP ? direct(out, in, n) : 0;
        if (count == 0) {
            count = min64(n - n % LANES32, CHUNK);
            cast_vectors(out, to, in, from, count, saturate);
        }
        out += count * size_of(to);
        in += count * size_of(from);
        n -= count;
    }
    if (n > 0) {
        char last_in[LANES32 * 16] = {0}, last_out[LANES32 * 16];
        memcpy(last_in, in, n * size_of(from));
        cast_vectors(last_out, to, last_in, from, LANES32, saturate);
        memcpy(out, last_out, n * size_of(to));
    }
}
