// The dtypes, and the values that their bits stand for.
//
// Functions take the dtype as an ordinary argument. A kernel built for one dtype passes a constant
// and the branches fold away; the general kernels decide at run time, with the same code.
#include "intrinsics.cuh"

// ONNX's codes.
enum : int {
    ANY_TYPE = 0,
    FLOAT32 = 1,
    UINT8 = 2,
    INT8 = 3,
    UINT16 = 4,
    INT16 = 5,
    INT32 = 6,
    INT64 = 7,
    BOOL = 9,
    FLOAT16 = 10,
    FLOAT64 = 11,
    UINT32 = 12,
    UINT64 = 13,
    COMPLEX64 = 14,
    COMPLEX128 = 15,
    BFLOAT16 = 16,
    E4M3FN = 17,
    E4M3FNUZ = 18,
    E5M2 = 19,
    E5M2FNUZ = 20,
    UINT4 = 21,
    INT4 = 22,
    E2M1FN = 23,
    E8M0FNU = 24,
};

template <class... Types>
INLINE constexpr bool among(int type, Types... types) {
    return ((1u << types) | ...) >> type & 1;
}

INLINE constexpr int bits_of(int type) {
    return among(type, UINT4, INT4, E2M1FN)                 ? 4
           : among(type, UINT16, INT16, FLOAT16, BFLOAT16)  ? 16
           : among(type, UINT32, INT32, FLOAT32)            ? 32
           : among(type, UINT64, INT64, FLOAT64, COMPLEX64) ? 64
           : type == COMPLEX128                             ? 128
                                                            : 8;
}

INLINE constexpr bool is_signed(int type) { return among(type, INT4, INT8, INT16, INT32, INT64); }

INLINE constexpr bool is_integer(int type) {
    return is_signed(type) || among(type, BOOL, UINT4, UINT8, UINT16, UINT32, UINT64);
}

INLINE constexpr bool is_complex(int type) { return among(type, COMPLEX64, COMPLEX128); }

// The dtype of the real part.
INLINE constexpr int part_of(int type) {
    return type == COMPLEX64 ? FLOAT32 : type == COMPLEX128 ? FLOAT64 : type;
}

INLINE constexpr bool fits_float(int type) { return bits_of(type) <= 16 || type == FLOAT32; }

// One element as it is stored, padded with zeros. Only complex128 reaches into `high`.
struct Bits {
    u64 low, high;
};

INLINE u64 real_bits(int type, Bits bits) { return type == COMPLEX64 ? (u32)bits.low : bits.low; }

INLINE u64 imaginary_bits(int type, Bits bits) {
    return type == COMPLEX64 ? bits.low >> 32 : bits.high;
}

INLINE Bits complex_bits(int type, u64 real, u64 imaginary) {
    return type == COMPLEX64 ? Bits{real | imaginary << 32, 0} : Bits{real, imaginary};
}

// A signed float of at most 16 bits. The codes are those of positive values.
struct NarrowFormat {
    int mantissa_bits, bias;
    u32 largest;   // finite
    u32 overflow;  // what a larger value becomes: infinity, NaN, or `largest` again
    u32 nan;
};

INLINE constexpr NarrowFormat narrow_format(int type) {
    switch (type) {
        case FLOAT16: return {10, 15, 0x7BFF, 0x7C00, 0x7E00};
        case BFLOAT16: return {7, 127, 0x7F7F, 0x7F80, 0x7FC0};
        case E4M3FN: return {3, 7, 0x7E, 0x7F, 0x7F};
        case E4M3FNUZ: return {3, 8, 0x7F, 0x80, 0x80};
        case E5M2: return {2, 15, 0x7B, 0x7C, 0x7E};
        case E5M2FNUZ: return {2, 16, 0x7F, 0x80, 0x80};
        default: return {1, 1, 0x7, 0x7, 0x0};  // E2M1FN
    }
}

// These formats use the code of -0 for their only NaN.
INLINE constexpr bool lacks_negative_zero(int type) { return among(type, E4M3FNUZ, E5M2FNUZ); }

// Any int64 or uint64: two's complement with a 65th bit.
struct Integer {
    u64 bits;
    bool negative;
};

INLINE Integer to_integer(int type, u64 bits) {
    if (type == BOOL) return {bits != 0, false};
    if (!is_signed(type)) return {bits, false};
    const int padding = 64 - bits_of(type);
    const i64 value = (i64)(bits << padding) >> padding;
    return {(u64)value, value < 0};
}

// For dtypes that fit. The hardware drops the sign of a NaN: read that with `sign_of`.
INLINE float to_float(int type, u32 bits) {
    if (type == FLOAT32) return __uint_as_float(bits);
    if (type == BFLOAT16) return __uint_as_float(bits << 16);
    if (type == FLOAT16) return half_to_float(bits);
    if (type == E5M2) return half_to_float(bits << 8);
    if (is_integer(type)) return (float)(int)to_integer(type, bits).bits;
    if (type == E8M0FNU) {
        return bits == 0xFF ? NOT_A_NUMBER : __uint_as_float(bits ? bits << 23 : 1u << 22);
    }
    const NarrowFormat format = narrow_format(type);
    const u32 sign = 1u << (bits_of(type) - 1), magnitude = bits & (sign - 1);
    if (lacks_negative_zero(type) ? bits == sign : magnitude > format.largest) return NOT_A_NUMBER;
    // Read as a float32, the code is too small by the difference of the biases, subnormals too.
    const u32 moved =
        (bits & sign) << (32 - bits_of(type)) | magnitude << (23 - format.mantissa_bits);
    return __uint_as_float(moved) * __uint_as_float((254u - format.bias) << 23);
}

// For real dtypes. Exact, except that 64-bit integers round to nearest.
INLINE double to_double(int type, u64 bits) {
    if (fits_float(type)) return to_float(type, bits);
    if (type == FLOAT64) return __longlong_as_double(bits);
    if (type == INT32) return (int)bits;
    if (type == UINT32) return (u32)bits;
    return type == INT64 ? (double)(i64)bits : (double)bits;
}

// The sign bit of a real float.
INLINE u32 sign_of(int type, u64 bits) { return type == E8M0FNU ? 0 : bits >> (bits_of(type) - 1); }

struct Complex {
    double real, imaginary;
};

INLINE Complex to_complex(int type, Bits bits) {
    const double real = to_double(part_of(type), real_bits(type, bits));
    if (!is_complex(type)) return {real, 0};
    return {real, to_double(type == COMPLEX64 ? FLOAT32 : FLOAT64, imaginary_bits(type, bits))};
}
