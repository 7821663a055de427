/* The logits routines of targets.h, for chunks that are left as floats. These take n finite
   values, from MOST_LANES to CHUNK of them, and read no further. */
#pragma once

#include "../targets.h"

typedef struct {
    /* As ts_scan_logits. False, with `sums` untouched, if float32 lacks the range for them. */
    bool (*scan)(const char *actual, const char *expected, int n, ts_logit_sums *sums);
    /* The first place of `wanted`, which must be there. */
    int (*find)(const char *values, int n, float wanted);
} ts_float_logits;

extern const ts_float_logits ts_float_logits_baseline, ts_float_logits_avx2, ts_float_logits_avx512;
