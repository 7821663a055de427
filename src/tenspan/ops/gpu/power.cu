// Raises each element to one power, keeping the dtype.
#include "cast.cuh"
#include "elementwise.cuh"
#include "pow.cuh"

struct Arguments {
    double exponent;
    u64 integer_exponent;
    Elementwise walk;
};

template <class Unsigned>
INLINE Unsigned wrapping_pow(Unsigned base, u64 exponent) {
    Unsigned result = 1;
    ROLLED for (; exponent; exponent /= 2, base *= base) {
        if (exponent % 2) result *= base;
    }
    return result;
}

// A NaN has the sign that the CPU's has on x86: a NaN operand's, or else a negative one.
INLINE u64 rounded(int type, double value, u64 base, double exponent) {
    if (value == value) return round_to(type, value, false);
    return nan_bits(type, isnan(to_double(type, base)) ? sign_of(type, base) : !isnan(exponent));
}

INLINE Bits raise(int type, Bits bits, const Arguments &arguments) {
    if (is_integer(type)) {
        const u64 base = to_integer(type, bits.low).bits, exponent = arguments.integer_exponent;
        if (bits_of(type) == 64) return {wrapping_pow(base, exponent), 0};
        return {wrapping_pow((u32)base, exponent) & all_ones(type), 0};
    }
    const Complex base = to_complex(type, bits);
    const double exponent = arguments.exponent;
    if (!is_complex(type)) {
        // The commonest power is cheaper than the call.
        const double x = base.real;
        const double result = exponent == 2 ? x * x : real_pow(x, exponent, type != FLOAT64);
        return {rounded(type, result, bits.low, exponent), 0};
    }
    const Complex result = complex_pow(base, exponent);
    const int part = type == COMPLEX64 ? FLOAT32 : FLOAT64;
    return complex_bits(type, rounded(part, result.real, real_bits(type, bits), exponent),
                        rounded(part, result.imaginary, imaginary_bits(type, bits), exponent));
}

extern "C" __global__ void __launch_bounds__(THREADS) power(ARGUMENTS Arguments arguments) {
    const int type = arguments.walk.dst.type();
    arguments.walk.run([&](Bits bits) { return raise(type, bits, arguments); });
}
