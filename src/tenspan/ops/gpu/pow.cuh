// Real and complex powers in float64.
#include "modulus.cuh"

// high + low: about 106 bits.
struct Extended {
    double high, low;

    // `large` is zero or no smaller in magnitude than `small`.
    static INLINE Extended sum(double large, double small) {
        const double high = large + small;
        return {high, small - (high - large)};
    }

    INLINE Extended operator*(Extended other) const {
        const double product = high * other.high;
        const double lost = fma(high, other.high, -product);
        return sum(product, lost + fma(high, other.low, low * other.high));
    }

    INLINE Extended plus_smaller(Extended other) const {
        const Extended highs = sum(high, other.high);
        return sum(highs.high, highs.low + (low + other.low));
    }
};

// The logarithm of a positive, finite number, to about 70 bits.
__device__ __noinline__ Extended extended_log(double x) {
    int exponent;
    double m = frexp(x, &exponent);
    if (m < 0.7071067811865476) m *= 2, --exponent;

    // log m = 2 (s + s^3 / 3 + s^5 / 5 + ...), where s = (m - 1) / (m + 1) is below 0.18.
    const Extended above = Extended::sum(1, m);
    const double rough = (m - 1) / above.high;
    const Extended s = {rough, (fma(-rough, above.high, m - 1) - rough * above.low) / above.high};
    const Extended square = s * s;
    double tail = 0;
    UNROLLED for (int odd = 29; odd >= 7; odd -= 2) tail = (tail + 1.0 / odd) * square.high;
    const Extended fifth = {0x1.999999999999ap-3, -0x1.999999999999ap-57};
    const Extended third = {0x1.5555555555555p-2, 0x1.5555555555555p-56};
    Extended series = third.plus_smaller(fifth.plus_smaller({tail, 0}) * square);
    series = Extended{1, 0}.plus_smaller(series * square) * s;

    const Extended log_2 = {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
    return (log_2 * Extended{(double)exponent, 0}).plus_smaller({2 * series.high, 2 * series.low});
}

// CUDA's pow can be two units off in the last place, even where the result is exact, as 3^2 is.
// One Newton step on the logarithm mends that. A result that will be `narrowed` needs it only near
// a rounding boundary of float32 or a narrower type, where its low 28 bits are close to zero.
INLINE double general_pow(double base, double exponent, bool narrowed) {
    const double rough = pow(base, exponent);
    if (narrowed && ((__double2loint(rough) + 8u) & 0xFFFFFFF) > 16) return rough;
    if (rough == 0 || !isfinite(rough)) return rough;
    if (base == 0 || fabs(base) == 1 || !isfinite(base)) return rough;
    const Extended wanted = extended_log(fabs(base)) * Extended{exponent, 0};
    const Extended got = extended_log(fabs(rough));
    return fma(rough, (wanted.high - got.high) + (wanted.low - got.low), rough);
}

// Each short cut rounds the exact power once. `narrowed`: base and result fit float32.
__device__ __noinline__ double real_pow(double base, double exponent, bool narrowed) {
    if (exponent == 3 && narrowed) return base * base * base;
    if (exponent == -1) return 1 / base;
    if (exponent == 0.5 && base > 0) return sqrt(base);
    return general_pow(base, exponent, narrowed);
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
