/* Copying bytes past the caches. A GPU reads lines that a core still holds several times slower. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

enum { LINE = 64 };

__attribute__((target("avx512f"))) static void stream_avx512(char *dst, const char *src, size_t n) {
    for (size_t i = 0; i < n; i += LINE)
        _mm512_stream_si512((void *)(dst + i), _mm512_loadu_si512(src + i));
}

static void stream_sse2(char *dst, const char *src, size_t n) {
    for (size_t i = 0; i < n; i += LINE)
#pragma GCC unroll 4
        for (size_t j = 0; j < LINE; j += 16)
            _mm_stream_si128((void *)(dst + i + j), _mm_loadu_si128((const void *)(src + i + j)));
}
#endif

static void ts_copy_uncached(char *dst, const char *src, size_t n, bool avx512) {
    size_t streamed = 0;
#ifdef __x86_64__
    if ((uintptr_t)dst % LINE == 0) {
        streamed = n - n % LINE;
        (avx512 ? stream_avx512 : stream_sse2)(dst, src, streamed);
        _mm_sfence();
    }
#endif
    memcpy(dst + streamed, src + streamed, n - streamed);
}
