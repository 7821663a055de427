/* A loop over dense elements that writes as many bytes as it reads. */
#pragma once

#include "vectors.h"

/* Vectors that go through each operation together, so that one's wait is another's turn. */
enum { WAYS = 4 };

#define EACH_WAY(i) _Pragma("GCC unroll 8") for (int i = 0; i < WAYS; i++)

/* Runs a statement from each `step` bytes of `src`, called `in`, to those of `dst`, called `out`.
   The last few pass through a padded buffer. */
#define EACH_STEP(step, bytes, ...)                                                  \
    {                                                                                \
        const int64_t whole = (bytes) / (step) * (step), rest = (bytes) - whole;     \
        char last[WAYS * VECTOR_BYTES];                                              \
        for (int pass = 0; pass <= (rest > 0); pass++) {                             \
            if (pass) memcpy(memset(last, ORDINARY_BYTE, step), src + whole, rest);  \
            const char *in = pass ? last : src, *end = in + (pass ? step : whole);   \
            for (char *out = pass ? last : dst; in < end; in += step, out += step) { \
                prefetch_lines_ahead(in, step);                                      \
                __VA_ARGS__                                                          \
            }                                                                        \
        }                                                                            \
        if (rest) memcpy(dst + whole, last, rest);                                   \
    }

/* Repeated, it makes a positive number of moderate size in every float type. */
enum { ORDINARY_BYTE = 0x3F };
