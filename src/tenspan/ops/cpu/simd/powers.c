/* Any real power, as exp(y·log |x|). The few elements for which that would not be exact enough go
   to the C library. Each stage is a loop, since a CPU overlaps short chains of operations best. */
#include "narrow_floats.h"

#define EACH(i) for (int64_t i = 0; i < n; i += LANES64)
#define ALL(value) SPLAT(f64v, (double)(value))

typedef struct {
    _Alignas(64) double values[CHUNK];
} stage;

static const double ROUNDER = 0x1.8p52; /* adding it leaves the nearest integer in the low bits */
static const double LN2_HIGH = 0x1.62e42fefa38p-1, LN2_LOW = 0x1.ef35793c7673p-45;
static const double WIDEST_LOG = 708; /* of a result that is a normal double */

/* Highest power first. */
#define POLYNOMIAL(x, ...)                                                                 \
    ({                                                                                     \
        static const double TERMS[] = {__VA_ARGS__};                                       \
        f64v sum = ALL(TERMS[0]);                                                          \
        _Pragma("GCC unroll 16") for (size_t k = 1; k < sizeof TERMS / sizeof *TERMS; k++) \
            sum = multiply_add(sum, x, ALL(TERMS[k]));                                     \
        sum;                                                                               \
    })

/* |x| = 2^exponent·mantissa, with the mantissa between √½ and √2. Only for a normal x. */
typedef struct {
    f64v exponent, mantissa;
} parts;

INLINE parts split(f64v x) {
    const uint64_t one = 0x3FF0000000000000, root_half = 0x3FE6A09E667F3BCD;
    u64v moved = (u64v)abs_f64(x) + (one - root_half);
    return (parts){(f64v)(moved >> 52 | 0x4330000000000000) - (0x1p52 + 1023),
                   (f64v)((moved & 0xFFFFFFFFFFFFF) + root_half)};
}

INLINE f64v scaled(f64v x, f64v rounded_exponent) {
    return (f64v)((u64v)x + ((u64v)rounded_exponent << 52));
}

/* ---- To 2⁻⁴¹, for float32 and narrower types ---- */

INLINE void raise_roughly(stage *powers, const double *x, int n, double exponent) {
    EACH(i) {
        parts p = split(LOAD(f64v, x, i));
        f64v s = (p.mantissa - 1) / (p.mantissa + 1), square = s * s;
        f64v fourth = square * square; /* two short chains, of the odd and the even terms */
        f64v series = multiply_add(square, POLYNOMIAL(fourth, 2. / 15, 2. / 11, 2. / 7, 2. / 3),
                                   POLYNOMIAL(fourth, 2. / 17, 2. / 13, 2. / 9, 2. / 5, 2));
        f64v log = multiply_add(s, series, p.exponent * M_LN2) * exponent;
        /* Far beyond float32's range, but within float64's. */
        STORE(powers, i, min_f64(max_f64(log, ALL(-200)), ALL(200)));
    }
    EACH(i) {
        f64v log = LOAD(f64v, powers, i), whole = multiply_add(log, ALL(M_LOG2E), ALL(ROUNDER));
        f64v r = multiply_add(ROUNDER - whole, ALL(M_LN2), log);
        f64v square = r * r;
        f64v odd = POLYNOMIAL(square, 1. / 362880, 1. / 5040, 1. / 120, 1. / 6, 1);
        f64v even = POLYNOMIAL(square, 1. / 3628800, 1. / 40320, 1. / 720, 1. / 24, 0.5, 1);
        STORE(powers, i, scaled(multiply_add(r, odd, even), whole));
    }
}

enum { TIE_WINDOW = 1 << 14 }; /* units in the last place: at least 2⁻³⁹ of the value */

/* Rounding to a normal float32 changes at values that end in one set bit and 28 zeros. For its
   subnormals they end in more zeros, and for narrower types in 41 at least. This is below twice the
   window near any of them. */
INLINE u64v past_tie(f64v power, ts_dtype type) {
    return ((u64v)power + TIE_WINDOW) & (((uint64_t)1 << (type == FLOAT32 ? 28 : 41)) - 1);
}

INLINE i64v is_near_a_tie(f64v power, ts_dtype type) {
    i64v near = -(i64v)((past_tie(power, type) - 2 * TIE_WINDOW) >> 63);
    if (type != FLOAT32) return near;
    return near & ((i64v)(power < FLT_MIN) | -(i64v)(((u64v)power + TIE_WINDOW) >> 28 & 1));
}

/* ---- To little over half a unit in the last place of float64. Needs fused operations. ---- */

typedef struct {
    f64v high, low;
} extended;

/* `large` is zero or no smaller in magnitude than `small`. */
INLINE extended exact_sum(f64v large, f64v small) {
    f64v high = large + small;
    return (extended){high, small - (high - large)};
}

INLINE extended exact_product(f64v a, f64v b) {
    f64v high = a * b;
    return (extended){high, multiply_add(a, b, -high)};
}

INLINE extended times(extended a, extended b) {
    extended product = exact_product(a.high, b.high);
    product.low = multiply_add(a.high, b.low, multiply_add(a.low, b.high, product.low));
    return product;
}

INLINE extended plus_smaller(extended a, extended b) {
    extended sum = exact_sum(a.high, b.high);
    sum.low += a.low + b.low;
    return sum;
}

typedef struct {
    stage high, low;
} extended_stage;

INLINE extended load_extended(const extended_stage *from, int64_t i) {
    return (extended){LOAD(f64v, &from->high, i), LOAD(f64v, &from->low, i)};
}

INLINE void store_extended(extended_stage *to, int64_t i, extended x) {
    STORE(&to->high, i, x.high);
    STORE(&to->low, i, x.low);
}

/* Gives NaN where the result is not a normal double. */
INLINE void raise_finely(stage *powers, const double *x, int n, double exponent) {
    extended_stage work, series;
    EACH(i) { /* log m = 2s + s³·(2/3 + 2s²/5 + ...), where s = (m − 1) / (m + 1) */
        parts p = split(LOAD(f64v, x, i));
        extended above = exact_sum(ALL(1), p.mantissa);
        f64v below = p.mantissa - 1, inverse = 1 / above.high, s = below * inverse;
        f64v lost = multiply_add(-s, above.low, multiply_add(-s, above.high, below));
        store_extended(&work, i, (extended){s, lost * inverse});
        STORE(powers, i, p.exponent);
    }
    EACH(i) {
        extended s = load_extended(&work, i), square = times(s, s);
        f64v z = square.high;
        f64v tail = z * POLYNOMIAL(z, 2. / 25, 2. / 23, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13,
                                   2. / 11, 2. / 9, 2. / 7);
        const extended two_fifths = {ALL(0x1.999999999999ap-2), ALL(-0x1.999999999999ap-56)};
        store_extended(&series, i, times(square, plus_smaller(two_fifths, (extended){tail})));
    }
    EACH(i) {
        const extended two_thirds = {ALL(0x1.5555555555555p-1), ALL(0x1.5555555555555p-55)};
        extended s = load_extended(&work, i), cube = times(times(s, s), s);
        extended rest = times(cube, plus_smaller(two_thirds, load_extended(&series, i)));
        store_extended(&work, i, plus_smaller((extended){2 * s.high, 2 * s.low}, rest));
    }
    EACH(i) {
        f64v twos = LOAD(f64v, powers, i);
        extended log =
            plus_smaller((extended){twos * LN2_HIGH, twos * LN2_LOW}, load_extended(&work, i));
        f64v high = log.high * exponent;
        f64v low =
            multiply_add(log.low, ALL(exponent), multiply_add(log.high, ALL(exponent), -high));
        f64v whole = multiply_add(high, ALL(M_LOG2E), ALL(ROUNDER));
        f64v r = multiply_add(ROUNDER - whole, ALL(LN2_HIGH), high);
        store_extended(&work, i, exact_sum(r, multiply_add(ROUNDER - whole, ALL(LN2_LOW), low)));
        STORE(powers, i, whole);
    }
    EACH(i) {
        extended r = load_extended(&work, i), half_square = exact_product(r.high, 0.5 * r.high);
        f64v t = r.high, whole = LOAD(f64v, powers, i);
        f64v tail = POLYNOMIAL(t, 2. / 87178291200, 2. / 6227020800, 2. / 479001600, 2. / 39916800,
                               2. / 3628800, 2. / 362880, 2. / 40320, 2. / 5040, 2. / 720, 2. / 120,
                               2. / 24, 2. / 6);
        extended sum = plus_smaller(exact_sum(ALL(1), t), half_square);
        f64v low = multiply_add(tail, t * half_square.high, multiply_add(r.low, sum.high, sum.low));
        i64v in_range = (i64v)(abs_f64(whole - ROUNDER) < WIDEST_LOG * M_LOG2E);
        STORE(powers, i, SELECT(in_range, scaled(sum.high + low, whole), ALL(NAN)));
    }
}

/* ---- Small multiples of a half, for which products are quicker and at least as exact ---- */

/* No power of a float32 up to this one leaves float64's range. */
enum { MAX_FACTORS = 6 };

/* To 2⁻⁵⁰. */
INLINE f64v close_root(f64v x) {
    if (!SLOW_ROOTS) return sqrt_f64(x);
    f64v y = rough_inverse_root_f64(x);
    for (int step = 0; step < 2; step++)
        y = multiply_add(0.5 * y, multiply_add(-(x * y), y, ALL(1)), y);
    return x * y;
}

/* `finely` needs fused operations, and gives NaN where the low parts would underflow. */
INLINE void multiply_out(stage *powers, const double *x, int n, double exponent, bool finely) {
    const int factors = fabs(exponent);
    const bool has_root = factors != fabs(exponent);
    EACH(i) {
        const f64v size = abs_f64(LOAD(f64v, x, i));
        extended power = {has_root ? close_root(size) : size};
        if (has_root && finely)
            power.low = multiply_add(-power.high, power.high, size) / (2 * power.high);
        for (int k = !has_root; k < factors; k++) {
            const extended product = exact_product(power.high, size);
            power = (extended){product.high, multiply_add(power.low, size, product.low)};
        }
        const i64v in_range = (i64v)(power.high > 0x1p-900) & (i64v)(power.high < 0x1p900);
        if (exponent < 0) {
            const f64v y = 1 / power.high, r = multiply_add(-power.high, y, ALL(1));
            power = (extended){y, y * multiply_add(-power.low, y, r)};
        }
        STORE(powers, i, finely ? SELECT(in_range, power.high + power.low, ALL(NAN)) : power.high);
    }
}

/* ---- Signs, and the bases that have no logarithm ---- */

/* A NaN has the sign of a NaN base, and is otherwise negative, as x86 makes it. */
static double exact_power(double base, double exponent) {
    const double power = pow(base, exponent);
    if (!isnan(power)) return power;
    return copysign(NAN, isnan(base) ? base : isnan(exponent) ? 1 : -1);
}

INLINE void finish(double *x, const stage *powers, ts_dtype type, int n, double exponent) {
    const bool is_whole = exponent == trunc(exponent);
    const int64_t odd_sign = is_whole && exponent / 2 != trunc(exponent / 2) ? INT64_MIN : 0;
    const f64v of_zero = ALL(exponent > 0 ? 0 : INFINITY), of_infinity = 1 / of_zero;
    int64_t start = 0;
    for (; type != FLOAT64 && start < n; start += LANES64) { /* while nothing needs mending */
        u64v base = LOAD(u64v, x, start), power = LOAD(u64v, powers, start);
        u64v kept = is_whole ? base & INT64_MAX : base;
        u64v irregular = kept | (kept - 1) | (kept + (1ull << 52));
        u64v near_a_tie = past_tie((f64v)power, type) - 2 * TIE_WINDOW;
        if (any_negative((i64v)(irregular | near_a_tie))) break;
        STORE(x, start, power | (base & odd_sign));
    }
    for (int64_t i = start; i < n; i += LANES64) {
        f64v base = LOAD(f64v, x, i), size = abs_f64(base), power = LOAD(f64v, powers, i);
        i64v doubtful = type == FLOAT64 ? (i64v)(power != power) | (i64v)(size < DBL_MIN)
                                        : is_near_a_tie(power, type);
        i64v regular = (i64v)(size > 0) & (i64v)(size < INFINITY);
        i64v imaginary = (i64v)(base < 0) & regular & -(int64_t)!is_whole;
        if (any_bit((u64v)~regular)) {
            doubtful &= regular;
            power = SELECT(regular, power, SELECT(size == 0, of_zero, of_infinity));
            power = SELECT(base == base, power, canonical_nan64(base));
        }
        power = (f64v)((i64v)power | ((i64v)base & odd_sign));
        STORE(x, i, SELECT(imaginary, ALL(-NAN), power));
        doubtful &= ~imaginary;
        if (any_bit((u64v)doubtful))
            for (int lane = 0; lane < LANES64; lane++)
                if (doubtful[lane]) x[i + lane] = pow(base[lane], exponent);
    }
}

void FOR_TARGET(ts_raise)(double *x, ts_dtype type, int n, double exponent) {
    if (!isfinite(exponent) || (type == FLOAT64 && !FUSED)) {
        for (int i = 0; i < n; i++) x[i] = exact_power(x[i], exponent);
        return;
    }
    STORE(x, n, ALL(3)); /* spare lanes get an ordinary base, which needs no mending */
    stage powers;
    const bool multiplies = fabs(exponent) <= MAX_FACTORS && 2 * exponent == (int)(2 * exponent);
    if (type == FLOAT64) {
        if (multiplies)
            multiply_out(&powers, x, n, exponent, true);
        else
            raise_finely(&powers, x, n, exponent);
        finish(x, &powers, FLOAT64, n, exponent);
    } else {
        if (multiplies)
            multiply_out(&powers, x, n, exponent, false);
        else
            raise_roughly(&powers, x, n, exponent);
        finish(x, &powers, type == FLOAT32 ? FLOAT32 : FLOAT16, n, exponent);
    }
}
