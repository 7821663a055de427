/* AddressSanitizer takes a pool's whole block for in use, even a cached one, unless it is told. */
#pragma once

#ifdef TENSPAN_SANITIZE
#include <sanitizer/asan_interface.h>
#include <stdint.h>

static inline void poison_past(uintptr_t block, size_t size, size_t usable) {
    __asan_unpoison_memory_region((char *)block, usable);
    __asan_poison_memory_region((char *)block + usable, size - usable);
}
#else
#define poison_past(block, size, usable) ((void)0)
#endif
