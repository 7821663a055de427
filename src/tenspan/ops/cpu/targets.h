/* The routines in simd/, which are built once for each instruction set. They take dense elements
   at any alignment. */
#pragma once

#include "kernels.h"
#include "panel.h"

/* Elements handled at a time: few enough that every working buffer stays in the L1 cache. */
enum { CHUNK = 512, MAX_LANES = 16 };

/* One side of a chunk of pairs. */
typedef struct {
    const char *values;
    /* A later chunk, as the tensor stores it, to fetch from memory while this one is judged. */
    const char *upcoming;
    int64_t stored_size;
} ts_side;

typedef struct {
    ts_side actual, expected;
    ts_dtype type;          /* of both sides' values: FLOAT32 or FLOAT64 */
    int count;              /* at most CHUNK */
    bool expect_nonfinite;  /* only a hint */
    double known_rel_error; /* a relative error no larger than this need not be reported */
} ts_pairs;

/* What a comparison notes about each pair of a chunk. Padding takes the end of a last vector. */
typedef struct {
    _Alignas(64) double errors[CHUNK + MAX_LANES]; /* |a − e|; negative unless both are finite */
    int64_t fails[CHUNK + MAX_LANES];              /* -1 for a mismatch, else 0; stale if none */
} ts_pair_results;

/* The totals of one chunk. The doubles are over finite pairs. */
typedef struct {
    int64_t mismatches, nonfinite_pairs, nan_pairs, both_nan_pairs, nonfinite_mismatches;
    double max_error; /* negative if no pair is finite */
    double max_rel_error, max_excess;
    double error_squares, actual_squares, expected_squares, products;
} ts_pair_sums;

/* Pairs to pass over, while they stay within every limit. */
typedef struct {
    const char *actual, *expected;
    ts_dtype actual_type, expected_type; /* FLOAT32, FLOAT16 or BFLOAT16 */
    int64_t count;
    bool masks;  /* pairs of -inf may be passed over too; FLOAT32 only */
    float error; /* for |a − e| as float32 rounds it. The others hold for its exact value. */
    double relative_error, atol, rtol;
} ts_skimmed;

/* One side of a run of logits. */
typedef struct {
    double max;     /* NaNs aside */
    double weights; /* Σ exp(x − max) */
    double mean;    /* over live tokens */
    int64_t top;
} ts_softmax_sums;

/* The totals of a run of tokens from one row. */
typedef struct {
    ts_softmax_sums actual, expected;
    double gaps; /* Σ exp(e − max e)·((e − max e) − (a − max a)) over live tokens */
    double covariance, variance;
    int64_t live, mismatches, masked_actual_only, masked_expected_only, invalid;
} ts_logit_sums;

/* The contract's casts, between any two types. */
typedef void ts_cast(void *dst, ts_dtype to, const void *src, ts_dtype from, int64_t n,
                     bool saturate);

typedef void ts_scan_pairs(const ts_pairs *pairs, const ts_tolerance *tolerance,
                           ts_pair_results *results, ts_pair_sums *sums);

/* How many pairs it passed over, in whole chunks. If any, `sums` has their sums of squares and
   their number of `nonfinite_pairs`, and says that none is finite. */
typedef int64_t ts_skim_pairs(const ts_skimmed *pairs, ts_pair_sums *sums);

/* Sums logits, all but `top` and `mismatches`. Reads, and ignores, up to MAX_LANES beyond n. */
typedef void ts_scan_logits(const double *actual, const double *expected, int n, bool all_finite,
                            ts_logit_sums *sums);

/* The first place of `wanted` among n values, or n. Reads beyond n likewise. */
typedef int ts_find(const double *values, int n, double wanted);

/* The last two, for chunks that are left as floats. These take n values, from MAX_LANES
   to CHUNK of them, and read no further. */
typedef struct {
    /* False, with `sums` untouched, if float32 lacks the range for them, or if a token is neither
       finite on both sides nor masked on both. */
    bool (*scan)(const char *actual, const char *expected, int n, bool all_finite,
                 ts_logit_sums *sums);
    /* The first place of `wanted`; the last of all if someone has overwritten it since. */
    int (*find)(const char *values, int n, float wanted);
} ts_float_logits;

/* x², or x^0.5 if `is_root`, for FLOAT64, FLOAT32, FLOAT16 or BFLOAT16. */
typedef void ts_raise_floats(char *dst, const char *src, ts_dtype type, int64_t n, bool is_root);

/* x^exponent, wrapping, for integers of `size` bytes. The exponent is not 0. */
typedef void ts_raise_integers(char *dst, const char *src, int size, int64_t n, uint64_t exponent);

typedef struct {
    const char *name;
    ts_cast *cast;
    ts_copy_panel *copy_panel;
    ts_repeat *repeat;
    ts_raise_floats *raise_floats;
    ts_raise_integers *raise_integers;
    ts_scan_pairs *scan_pairs;
    ts_skim_pairs *skim_pairs;
    ts_scan_logits *scan_logits;
    ts_find *find;
    const ts_float_logits *float_logits;
} ts_target;

/* The target in use: the fastest, unless ts_use_target chose another. */
const ts_target *ts_simd(void);

#define DECLARE_ROUTINES(target)                  \
    ts_cast ts_cast_##target;                     \
    ts_copy_panel ts_copy_panel_##target;         \
    ts_repeat ts_repeat_##target;                 \
    ts_raise_floats ts_raise_floats_##target;     \
    ts_raise_integers ts_raise_integers_##target; \
    ts_scan_pairs ts_scan_pairs_##target;         \
    ts_skim_pairs ts_skim_pairs_##target;         \
    ts_scan_logits ts_scan_logits_##target;       \
    ts_find ts_find_##target;                     \
    extern const ts_float_logits ts_float_logits_##target

DECLARE_ROUTINES(baseline);
DECLARE_ROUTINES(avx2);
DECLARE_ROUTINES(avx512);
