/* Choosing an instruction set at run time. */
#include "targets.h"

#include <stdatomic.h>

#define ROUTINES(target)                                                           \
    {#target, ts_cast_##target, ts_copy_panel_##target, ts_repeat_##target,        \
     ts_raise_floats_##target, ts_raise_integers_##target, ts_scan_pairs_##target, \
     ts_skim_pairs_##target, ts_scan_logits_##target, ts_find_##target,            \
     &ts_float_logits_##target}

static const ts_target TARGETS[] = {
    ROUTINES(baseline),
#ifdef HAVE_X86_TARGETS
    ROUTINES(avx2),
    ROUTINES(avx512),
#endif
};

static int runnable;
static atomic_int current;

/* Keep these tests in step with the flags in kernels.cmake. */
static int count_runnable(void) {
#ifdef HAVE_X86_TARGETS
    __builtin_cpu_init();
    /* Every CPU with these two has F16C, which not every compiler can ask about. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? 3 : 2;
#else
    return 1;
#endif
}

__attribute__((constructor)) static void choose_fastest(void) {
    runnable = count_runnable();
    current = runnable - 1;
}

const ts_target *ts_simd(void) { return &TARGETS[current]; }

const char *ts_target_name(int number) { return number < runnable ? TARGETS[number].name : NULL; }

const char *ts_current_target(void) { return ts_simd()->name; }

void ts_use_target(int number) { current = number; }
