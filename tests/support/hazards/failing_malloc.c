/* For LD_PRELOAD: fails one request for memory that tenspan's compiled code makes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

/* The requests that succeed before one fails; negative once it has, or if none should. */
atomic_long requests_left = -1;

static bool is_refused(void *caller) {
    Dl_info library;
    if (requests_left < 0 || !dladdr(caller, &library) || !strstr(library.dli_fname, "/tenspan/"))
        return false;
    errno = ENOMEM;
    return requests_left-- == 0;
}

#define REFUSED is_refused(__builtin_return_address(0))

void *malloc(size_t size) { return REFUSED ? NULL : __libc_malloc(size); }

void *calloc(size_t count, size_t size) { return REFUSED ? NULL : __libc_calloc(count, size); }

void *realloc(void *block, size_t size) { return REFUSED ? NULL : __libc_realloc(block, size); }

void *aligned_alloc(size_t alignment, size_t size) {
    return REFUSED ? NULL : __libc_memalign(alignment, size);
}

int posix_memalign(void **block, size_t alignment, size_t size) {
    return REFUSED || !(*block = __libc_memalign(alignment, size)) ? ENOMEM : 0;
}

void *mmap(void *start, size_t size, int protection, int flags, int descriptor, off_t offset) {
    if (REFUSED) return MAP_FAILED;
    return (void *)syscall(SYS_mmap, start, size, protection, flags, descriptor, offset);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int mprotect(void *start, size_t size, int protection) {
    return REFUSED ? -1 : syscall(SYS_mprotect, start, size, protection);
}
