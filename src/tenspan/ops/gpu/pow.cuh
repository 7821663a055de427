// Real and complex powers in float64.
#include "modulus.cuh"

constexpr double LOG_2 = 0x1.62e42fefa39efp-1, LOG_2_REST = 0x1.abc9e3b39803fp-56;

// high + low, where `low` is a few units in the last place of `high` at most.
struct Extended {
    double high, low;

    // `large` is zero or no smaller in magnitude than `small`.
    static INLINE Extended sum(double large, double small) {
        const double high = large + small;
        return {high, small - (high - large)};
    }

    INLINE Extended operator*(double factor) const {
        const double product = high * factor;
        return {product, fma(low, factor, fma(high, factor, -product))};
    }

    INLINE Extended operator*(Extended other) const {
        const Extended product = *this * other.high;
        return {product.high, fma(high, other.low, product.low)};
    }

    INLINE Extended plus_smaller(Extended other) const {
        const Extended highs = sum(high, other.high);
        return {highs.high, highs.low + (low + other.low)};
    }
};

// A positive, finite, normal number as mantissa * 2^exponent, with the mantissa nearest to 1.
struct Factored {
    double mantissa;
    int exponent;

    INLINE Factored(double x) {
        constexpr int ROOT_OF_HALF = 0x3FE6A09E;
        exponent = (__double2hiint(x) - ROOT_OF_HALF) >> 20;
        mantissa = __hiloint2double(__double2hiint(x) - exponent * (1 << 20), __double2loint(x));
    }
};

// To a unit or two in the last place, for a number near 1.
INLINE double close_reciprocal(double x) {
    const double rough = rough_reciprocal(x), error = fma(-x, rough, 1.0);
    return fma(rough, fma(error, error, error), rough);
}

// 1 / FIRST + x / (FIRST + 2) + x^2 / (FIRST + 4) + ..., up to the term that divides by LAST.
template <int FIRST, int LAST>
INLINE double odd_series(double x) {
    if constexpr (FIRST == LAST) return 1.0 / LAST;
    else return fma(odd_series<FIRST + 2, LAST>(x), x, 1.0 / FIRST);
}

INLINE constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// 1 / FIRST! + x / (FIRST + 1)! + ..., up to the term that divides by LAST!.
template <int FIRST, int LAST>
INLINE double exp_series(double x) {
    constexpr double COEFFICIENT = 1 / factorial(FIRST);
    if constexpr (FIRST == LAST) return COEFFICIENT;
    else return fma(exp_series<FIRST + 1, LAST>(x), x, COEFFICIENT);
}

// The whole number that is nearest to x * scale.
struct Nearest {
    double count;
    int whole;

    INLINE Nearest(double x, double scale) {
        constexpr double LAST_PLACE_IS_ONE = 0x1.8p52;
        const double shifted = fma(x, scale, LAST_PLACE_IS_ONE);
        count = shifted - LAST_PLACE_IS_ONE;
        whole = __double2loint(shifted);
    }
};

// The logarithm of x^power, to about 64 bits.
INLINE Extended log_of_power(Factored x, double power) {
    const double m = x.mantissa, doublings = x.exponent;
    // log m = 2 (s + s^3 / 3 + s^5 / 5 + ...), where s = (m - 1) / (m + 1) is below 0.18.
    const double inverse = close_reciprocal(m + 1), rough = (m - 1) * inverse;
    const Extended s = {rough, fma(-rough, m - 1, fma(rough, -2.0, m - 1)) * inverse};
    const Extended square = s * s;
    Extended series = Extended::sum(1.0 / 3, square.high * odd_series<5, 23>(square.high));
    series.low += 0x1.5555555555555p-56;  // the rest of a third
    const Extended of_doublings = Extended{LOG_2 / 2, LOG_2_REST / 2} * doublings;
    return of_doublings.plus_smaller(s.plus_smaller(square * s * series)) * (2 * power);
}

struct Scaled {
    double near_one;
    int doublings;
};

// A little over half a unit in the last place off, so a result that a double holds is exact.
INLINE Scaled extended_exp(Extended x) {
    const Nearest doublings(x.high, 1 / LOG_2);
    const double r = fma(doublings.count, -LOG_2, x.high);  // exact
    const double rest = fma(doublings.count, -LOG_2_REST, x.low);
    const double half_square = r * (r / 2), lost = fma(r, r / 2, -half_square);
    const double tail = half_square * (2 * r) * exp_series<3, 13>(r);
    const Extended lead = Extended::sum(1, r).plus_smaller({half_square, lost});
    return {lead.high + (tail + fma(rest, lead.high + tail, lead.low)), doublings.whole};
}

// For a positive, finite base.
INLINE double positive_pow(double base, double exponent) {
    const bool is_subnormal = base < 0x1p-1022;
    Factored parts(is_subnormal ? base * 0x1p54 : base);
    if (is_subnormal) parts.exponent -= 54;
    const Extended x = log_of_power(parts, exponent);
    if (fabs(x.high) > 800) return x.high > 0 ? INFINITE : 0;
    const Scaled power = extended_exp(x);
    const int first = power.doublings / 2;  // in two steps, since the result may be subnormal
    return power.near_one * power_of_two(first) * power_of_two(power.doublings - first);
}

// An infinity counts as even.
INLINE bool is_whole(double x) { return x == rint(x); }
INLINE bool is_odd(double x) { return is_whole(x) && !is_whole(x / 2); }

// C's pow, but not CUDA's, which can be two units off even where the result is exact, as 3^2 is.
// Each short cut rounds the exact power once. `narrowed`: base and result fit float32.
INLINE double real_pow(double base, double exponent, bool narrowed) {
    if (exponent == 0 || base == 1) return 1;
    if (isnan(base) || isnan(exponent)) return NOT_A_NUMBER;
    if (exponent == 3 && narrowed) return base * base * base;
    if (exponent == -1) return 1 / base;
    if (exponent == 0.5 && base > 0) return sqrt(base);
    const double size = fabs(base);
    if (base < 0 && isfinite(base) && !is_whole(exponent)) return NOT_A_NUMBER;
    double result;
    if (size == 1) result = 1;
    else if (size == 0 || isinf(size)) result = (size > 1) == (exponent > 0) ? INFINITE : 0;
    else result = positive_pow(size, exponent);
    return is_odd(exponent) ? copysign(result, base) : result;
}

INLINE Complex operator*(Complex x, Complex y) {
    return {x.real * y.real - x.imaginary * y.imaginary,
            x.real * y.imaginary + x.imaginary * y.real};
}

// Smith's method, which does not overflow on the way.
INLINE Complex reciprocal(Complex z) {
    if (fabs(z.real) >= fabs(z.imaginary)) {
        const double ratio = z.imaginary / z.real, scale = 1 / (z.real + z.imaginary * ratio);
        return {scale, (0 - ratio) * scale};
    }
    const double ratio = z.real / z.imaginary, scale = 1 / (z.imaginary + z.real * ratio);
    return {ratio * scale, -scale};
}

// NumPy's rules: small whole powers are products, and so exact where they can be.
__device__ __noinline__ Complex complex_pow(Complex base, double exponent) {
    if (exponent == 0) return {1, 0};
    if (base.real == 0 && base.imaginary == 0) {
        return exponent > 0 ? Complex{0, 0} : Complex{NOT_A_NUMBER, NOT_A_NUMBER};
    }
    if (fabs(exponent) < 100 && exponent == (int)exponent) {
        int count = fabs(exponent);
        for (; count % 2 == 0; count /= 2) base = base * base;
        Complex result = base;
        while (count /= 2) {
            base = base * base;
            if (count % 2) result = result * base;
        }
        return exponent < 0 ? reciprocal(result) : result;
    }
    const double size = exp(exponent * log(modulus(base)));
    const double angle = exponent * atan2(base.imaginary, base.real);
    if (angle == 0) return {size, angle};
    double sine, cosine;
    sincos(angle, &sine, &cosine);
    return {size * cosine, size * sine};
}
