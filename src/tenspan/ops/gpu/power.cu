// Raises each element to one power, keeping the dtype. Floats are computed in float64.
#include "cast.cuh"
#include "elementwise.cuh"
#include "modulus.cuh"

constexpr double MAX_FACTORS = 99;  // NumPy also multiplies complex powers out up to this one.

struct Arguments {
    double exponent;
    u64 integer_exponent;
    Elementwise walk;
};

INLINE Complex operator*(Complex x, Complex y) {
    return {x.real * y.real - x.imaginary * y.imaginary,
            x.real * y.imaginary + x.imaginary * y.real};
}

// Exponentiation by squaring. `factors` is not 0.
template <class Number>
INLINE Number multiply_out(Number base, u64 factors) {
    ROLLED for (; factors % 2 == 0; factors /= 2) base = base * base;
    Number result = base;
    ROLLED while (factors /= 2) {
        base = base * base;
        if (factors % 2) result = result * base;
    }
    return result;
}

INLINE bool is_small_integer(double exponent) {
    return fabs(exponent) <= MAX_FACTORS && exponent == rint(exponent);
}

// CUDA's pow may be two ulps off even where the exact result is representable. So this prefers a
// product if that is exact, or if its error will vanish in the rounding to a narrower dtype.
__device__ __noinline__ double real_pow(double base, double exponent, bool is_narrowed) {
    if (exponent == 0) return 1;
    if (exponent == 0.5 && base > 0) return sqrt(base);
    if (is_small_integer(exponent)) {
        const u64 factors = fabs(exponent);
        const double product = multiply_out(base, factors);
        const bool is_exact = factors == 1 || (base == rint(base) && fabs(product) < 0x1p53);
        if (is_exact || is_narrowed) return exponent < 0 ? 1 / product : product;
    }
    return pow(base, exponent);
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

// CUDA has no cpow. As in NumPy, small integer powers are products, so (1 + i)^2 is exactly 2i.
__device__ __noinline__ Complex complex_pow(Complex base, double exponent) {
    if (exponent == 0) return {1, 0};
    if (base.real == 0 && base.imaginary == 0) {
        return exponent > 0 ? Complex{0, 0} : Complex{NOT_A_NUMBER, NOT_A_NUMBER};
    }
    if (is_small_integer(exponent)) {
        const Complex product = multiply_out(base, (u64)fabs(exponent));
        return exponent < 0 ? reciprocal(product) : product;
    }
    const double size = pow(modulus(base), exponent);
    const double angle = exponent * atan2(base.imaginary, base.real);
    if (angle == 0) return {size, angle};
    double sine, cosine;
    sincos(angle, &sine, &cosine);
    return {size * cosine, size * sine};
}

// A NaN gets the sign that it has on an x86 CPU: that of a NaN operand, or else a negative one.
INLINE u64 rounded(int type, double value, u64 base, double exponent) {
    if (value == value) return round_to(type, value, false);
    return nan_bits(type, isnan(to_double(type, base)) ? sign_of(type, base) : !isnan(exponent));
}

INLINE Bits raise(int type, Bits bits, const Arguments &arguments) {
    if (is_integer(type)) {
        const u64 base = to_integer(type, bits.low).bits, factors = arguments.integer_exponent;
        if (factors == 0) return {1, 0};
        if (bits_of(type) == 64) return {multiply_out(base, factors), 0};
        return {multiply_out((u32)base, factors) & all_ones(type), 0};
    }
    const Complex base = to_complex(type, bits);
    const double exponent = arguments.exponent;
    if (!is_complex(type)) {
        const double x = base.real;
        double result = exponent == 2 ? x * x : real_pow(x, exponent, type != FLOAT64);
        // This format's zero would be NaN, but a power that underflows is still positive.
        if (type == E8M0FNU && result == 0 && isfinite(exponent)) result = 0x1p-1022;
        return {rounded(type, result, bits.low, exponent), 0};
    }
    const Complex result = complex_pow(base, exponent);
    const int part = type == COMPLEX64 ? FLOAT32 : FLOAT64;
    return complex_bits(type, rounded(part, result.real, real_bits(type, bits), exponent),
                        rounded(part, result.imaginary, imaginary_bits(type, bits), exponent));
}

KERNEL power(ARGUMENTS Arguments arguments) {
    const int type = arguments.walk.dst.type();
    arguments.walk.run([&](Bits bits) { return raise(type, bits, arguments); });
}
