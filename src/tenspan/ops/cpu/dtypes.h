/* The element types, as the kernels see them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

/* The values are the ONNX codes. */
typedef enum {
    FLOAT32 = 1, UINT8, INT8, UINT16, INT16, INT32, INT64,
    BOOL = 9, FLOAT16, FLOAT64, UINT32, UINT64, COMPLEX64, COMPLEX128, BFLOAT16,
    E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, UINT4, INT4, E2M1FN, E8M0FNU,
} ts_dtype;

/* bool counts as the unsigned integer that is 0 or 1. */
typedef enum { UNSIGNED, SIGNED, FLOATING, COMPLEX } ts_kind;

static const struct {
    uint8_t bits, kind;
} DTYPES[] = {
    [BOOL] = {8, UNSIGNED},      [UINT4] = {4, UNSIGNED},       [UINT8] = {8, UNSIGNED},
    [UINT16] = {16, UNSIGNED},   [UINT32] = {32, UNSIGNED},     [UINT64] = {64, UNSIGNED},
    [INT4] = {4, SIGNED},        [INT8] = {8, SIGNED},          [INT16] = {16, SIGNED},
    [INT32] = {32, SIGNED},      [INT64] = {64, SIGNED},        [E2M1FN] = {4, FLOATING},
    [E4M3FN] = {8, FLOATING},    [E4M3FNUZ] = {8, FLOATING},    [E5M2] = {8, FLOATING},
    [E5M2FNUZ] = {8, FLOATING},  [E8M0FNU] = {8, FLOATING},     [FLOAT16] = {16, FLOATING},
    [BFLOAT16] = {16, FLOATING}, [FLOAT32] = {32, FLOATING},    [FLOAT64] = {64, FLOATING},
    [COMPLEX64] = {64, COMPLEX}, [COMPLEX128] = {128, COMPLEX},
};

INLINE int bits_of(ts_dtype type) { return DTYPES[type].bits; }
INLINE bool is_packed(ts_dtype type) { return bits_of(type) == 4; }
INLINE bool is_signed(ts_dtype type) { return DTYPES[type].kind == SIGNED; }
INLINE bool is_integer(ts_dtype type) { return DTYPES[type].kind <= SIGNED; }
INLINE bool is_complex(ts_dtype type) { return DTYPES[type].kind == COMPLEX; }
INLINE ts_dtype part_of(ts_dtype type) { return type == COMPLEX64 ? FLOAT32 : FLOAT64; }

/* The 64-bit type that holds every value of an integer type. */
INLINE ts_dtype widest_integer(ts_dtype type) { return is_signed(type) ? INT64 : UINT64; }

/* Whether float32 holds every value of a type. */
INLINE bool fits_float32(ts_dtype type) { return bits_of(type) <= 16 || type == FLOAT32; }

/* Bytes for each element of a working buffer, in which 4-bit elements are unpacked. */
INLINE int64_t size_of(ts_dtype type) { return (bits_of(type) + 7) / 8; }

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t abs64(int64_t a) { return a < 0 ? -a : a; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* CMPLX, which glibc defines only for GCC. */
INLINE double _Complex complex_of(double real, double imaginary) {
    return __builtin_complex(real, imaginary);
}

/* The larger of two numbers; `known` if `candidate` is NaN. */
INLINE double larger(double candidate, double known) {
    return candidate > known ? candidate : known;
}
