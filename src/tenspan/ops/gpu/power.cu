// Raises each element to one power, keeping the dtype.
//
// Macro: SHORT_CUT, if the build is for one of the commonest exponents.
#include "quick_pow.cuh"

enum : int { ANY_POWER, SQUARE, CUBE, RECIPROCAL, ROOT };

constexpr bool IS_COMMON = DST_TYPE == FLOAT32 || DST_TYPE == FLOAT16 || DST_TYPE == BFLOAT16;

struct Arguments {
    double exponent;
    u64 integer_exponent;
    Elementwise walk;
};

template <class Unsigned>
INLINE Unsigned wrapping_pow(Unsigned base, u64 exponent) {
    if (SHORT_CUT == SQUARE) return base * base;
    if (SHORT_CUT == CUBE) return base * base * base;
    Unsigned result = 1;
    ROLLED for (; exponent; exponent /= 2, base *= base) {
        if (exponent % 2) result *= base;
    }
    return result;
}

// A NaN has the sign that the CPU's has on x86: a NaN operand's, or else a negative one.
INLINE u64 nan_from(int type, u64 base, double exponent) {
    const bool is_operand =
        fits_float(type) ? isnan(to_float(type, base)) : isnan(to_double(type, base));
    return nan_bits(type, is_operand ? sign_of(type, base) : !isnan(exponent));
}

template <class Real>
INLINE u64 rounded(int type, Real value, u64 base, double exponent) {
    return value == value ? round_to(type, value, false) : nan_from(type, base, exponent);
}

// A product, quotient or root that was rounded to float32 rounds to 11 bits as the exact one does.
INLINE u32 take_short_cut(int type, u32 base) {
    const float x = to_float(type, base);
    if (SHORT_CUT == SQUARE) return rounded(type, x * x, base, 2);
    if (SHORT_CUT == CUBE) return rounded(type, (double)x * x * x, base, 3);
    if (SHORT_CUT == RECIPROCAL) return rounded(type, 1 / x, base, -1);
    // CUDA's root is slow for what is not positive, which in real data is every other element.
    const float other = x == -INFINITE ? INFINITE : x == 0 ? 0 : NOT_A_NUMBER;
    const float root = sqrtf(x > 0 ? x : 1);
    return rounded(type, x > 0 ? root : other, base, 0.5);
}

INLINE Bits raise(int type, Bits bits, const Arguments &arguments) {
    if (IS_COMMON && SHORT_CUT != ANY_POWER) return {take_short_cut(type, bits.low), 0};
    if (is_integer(type)) {
        const u64 base = to_integer(type, bits.low).bits, exponent = arguments.integer_exponent;
        if (bits_of(type) == 64) return {wrapping_pow(base, exponent), 0};
        return {wrapping_pow((u32)base, exponent) & all_ones(type), 0};
    }
    const Complex base = to_complex(type, bits);
    const double exponent = arguments.exponent;
    if (!is_complex(type)) {
        const double x = base.real;
        const bool squares = SHORT_CUT == SQUARE || exponent == 2;
        double result = squares ? x * x : real_pow(x, exponent, type != FLOAT64);
        // This format's zero would be NaN, but a power that underflows is still positive.
        if (type == E8M0FNU && result == 0 && isfinite(exponent)) result = 0x1p-1022;
        return {rounded(type, result, bits.low, exponent), 0};
    }
    const Complex result = complex_pow(base, exponent);
    const int part = type == COMPLEX64 ? FLOAT32 : FLOAT64;
    return complex_bits(type, rounded(part, result.real, real_bits(type, bits), exponent),
                        rounded(part, result.imaginary, imaginary_bits(type, bits), exponent));
}

extern "C" __global__ void __launch_bounds__(THREADS) power(ARGUMENTS Arguments arguments) {
    const int type = arguments.walk.dst.type();
    const auto exactly = [&](Bits bits) { return raise(type, bits, arguments); };
    constexpr bool ESTIMATES = DST_TYPE == FLOAT64 ? SHORT_CUT == ANY_POWER || SHORT_CUT == CUBE
                                                   : IS_COMMON && SHORT_CUT == ANY_POWER;
    if constexpr (ESTIMATES) {
        const QuickPower<DST_TYPE> estimate(arguments.exponent);
        arguments.walk.run(exactly, [&](Bits bits) { return estimate(bits.low); });
    } else {
        arguments.walk.run(exactly);
    }
}
