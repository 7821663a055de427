// Turning values into the bits of a dtype: one rounding, to nearest even, as ml_dtypes does.
#include "formats.cuh"

INLINE u64 nan_bits(int type, u32 sign) {
    if (type == FLOAT64) return (u64)sign << 63 | 0x7FF8000000000000ull;
    if (type == FLOAT32) return sign << 31 | 0x7FC00000u;
    if (type == E8M0FNU) return 0xFF;
    if (type == E2M1FN) return sign ? 0x0 : 0x8;  // it has no NaN: ml_dtypes gives the other zero
    return sign << (bits_of(type) - 1) | narrow_format(type).nan;
}

// A power of two without sign or zero. Ties round up.
INLINE u32 round_to_e8m0(float value, bool saturate) {
    if (value <= 0) return saturate ? 0x00 : 0xFF;
    const u32 bits = __float_as_uint(value);
    // The smallest code is 2^-127, a subnormal float32, so its midpoint lies one bit lower.
    const u32 code = bits < 0x800000u ? bits >= 0x600000u : (bits + 0x400000u) >> 23;
    return saturate ? min(code, 0xFEu) : code;
}

INLINE u32 round_to_narrow(int type, float value, bool saturate) {
    const NarrowFormat format = narrow_format(type);
    const int dropped = 23 - format.mantissa_bits;
    const u32 magnitude = __float_as_uint(fabsf(value));
    const u32 almost_half = (1u << (dropped - 1)) - 1, odd = magnitude >> dropped & 1;
    u32 code = (magnitude - ((127u - format.bias) << 23) + almost_half + odd) >> dropped;
    if (type == FLOAT16) {
        code = float_to_half(fabsf(value));
    } else if (type != BFLOAT16 && magnitude < (128u - format.bias) << 23) {
        // Added to a float32 whose last place is the format's smallest step, it rounds itself.
        const u32 anchor = (128u - format.bias + dropped) << 23;
        code = __float_as_uint(fabsf(value) + __uint_as_float(anchor)) - anchor;
    }
    code = min(code, saturate ? format.largest : format.overflow);
    if (lacks_negative_zero(type) && code == 0) return 0;
    return __float_as_uint(value) >> 31 << (bits_of(type) - 1) | code;
}

// `type` is a real float and `value` is not NaN, here and in the next function.
INLINE u64 round_to(int type, float value, bool saturate) {
    if (type == FLOAT64) {
        const u64 bits = __double_as_longlong(value);
        return bits - (saturate && isinf(value));  // the code below infinity is the largest
    }
    if (type == FLOAT32) return __float_as_uint(value) - (saturate && isinf(value));
    if (type == E8M0FNU) return round_to_e8m0(value, saturate);
    return round_to_narrow(type, value, saturate);
}

INLINE u64 round_to(int type, double value, bool saturate) {
    if (type == FLOAT64) return __double_as_longlong(value) - (saturate && isinf(value));
    float nearby = (float)value;
    if (type != FLOAT32) {
        // Truncating, and marking any loss in the last bit, leaves all rounding to the next step.
        nearby = __double2float_rz(value);
        nearby = __uint_as_float(__float_as_uint(nearby) | ((double)nearby != value));
    }
    return round_to(type, nearby, saturate);
}

// A double that any narrower format rounds as it would round the integer itself.
INLINE double sticky_double(Integer value) {
    u64 magnitude = value.negative ? 0 - value.bits : value.bits;
    if (magnitude >> 53 && magnitude & 0x7FF) magnitude = (magnitude | 0x800) & ~0x7FFull;
    return value.negative ? -(double)magnitude : (double)magnitude;
}

INLINE u64 all_ones(int type) { return ~0ull >> (64 - bits_of(type)); }
INLINE u64 highest_integer(int type) { return all_ones(type) >> is_signed(type); }
INLINE i64 lowest_integer(int type) { return is_signed(type) ? ~highest_integer(type) : 0; }

INLINE u64 narrow_integer(int type, Integer value, bool saturate) {
    if (type == BOOL) return value.bits != 0;
    if (saturate) {
        value.bits = value.negative ? (u64)max((i64)value.bits, lowest_integer(type))
                                    : min(value.bits, highest_integer(type));
    }
    return value.bits & all_ones(type);
}

template <class Real>
INLINE u64 truncate_to(int type, Real value) {
    if (type == BOOL) return value != 0;
    if (value != value) return 0;
    // A limit that `Real` cannot hold rounds up to the first value out of range.
    if (value >= (Real)highest_integer(type)) return highest_integer(type);
    if (value <= (Real)lowest_integer(type)) return lowest_integer(type) & all_ones(type);
    if (bits_of(type) < 32 || type == INT32) return (int)value & all_ones(type);
    return is_signed(type) ? (u64)(i64)value : (u64)value;
}

template <class Real>
INLINE u64 cast_value(int to, int from, u64 bits, Real value, bool saturate) {
    if (is_integer(to)) return truncate_to(to, value);
    return value != value ? nan_bits(to, sign_of(from, bits)) : round_to(to, value, saturate);
}

INLINE u64 cast_real(int to, int from, u64 bits, bool saturate) {
    if (is_integer(from) && is_integer(to)) {
        return narrow_integer(to, to_integer(from, bits), saturate);
    }
    if (fits_float(from)) return cast_value(to, from, bits, to_float(from, bits), saturate);
    const bool rounds_again = among(from, INT64, UINT64) && to != FLOAT64;
    const double value =
        rounds_again ? sticky_double(to_integer(from, bits)) : to_double(from, bits);
    return cast_value(to, from, bits, value, saturate);
}

// The bits of a real float, with an infinity replaced by the largest finite value.
INLINE u64 clamp_infinity(int type, u64 bits) { return bits - isinf(to_double(type, bits)); }

INLINE Bits cast(int to, int from, Bits bits, bool saturate) {
    if (to == from && (!saturate || is_integer(to))) return bits;
    const int from_part = part_of(from);
    const u64 source = real_bits(from, bits);
    const u64 real = to == from ? clamp_infinity(from_part, source)
                                : cast_real(part_of(to), from_part, source, saturate);
    u64 imaginary = 0;
    if (is_complex(from)) {
        // Spelling out the two choices lets the general kernels drop every other dtype here.
        const int part = from == COMPLEX64 ? FLOAT32 : FLOAT64;
        const u64 second = imaginary_bits(from, bits);
        if (to == BOOL) return {real | (to_double(part, second) != 0), 0};
        if (to == from) imaginary = clamp_infinity(part, second);
        else if (to == COMPLEX64) imaginary = cast_real(FLOAT32, FLOAT64, second, saturate);
        else if (to == COMPLEX128) imaginary = cast_real(FLOAT64, FLOAT32, second, saturate);
    }
    return is_complex(to) ? complex_bits(to, real, imaginary) : Bits{real, 0};
}
