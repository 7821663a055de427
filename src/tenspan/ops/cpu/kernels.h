/* The CPU kernels, as kernels.pyx calls them.

   A kernel cuts its tensors into pieces (walk.c), brings each piece into a dense buffer unless it
   is dense already (view.c), and hands that in chunks to code built for this CPU (simd/). */
#pragma once

#include "dtypes.h"
#include "rank.h"
#include "thread_pool.h"

/* Gives `count` working values that are too large for a stack, since a caller's thread may have
   only 32 KiB. Each thread has one set for each use of this macro, so the function that uses it
   must not be re-entered. Without the empty asm, GCC looks the address up again inside loops. */
#define SCRATCH(type, count)                                    \
    ({                                                          \
        static _Thread_local _Alignas(64) type storage_[count]; \
        type *first_ = storage_;                                \
        __asm__("" : "+r"(first_));                             \
        first_;                                                 \
    })

enum { LISTED_MISMATCHES = 10, LINE = 64 /* bytes, in a cache */ };

/* A tensor with at least one element. The kernels rearrange the views that they are given. */
typedef struct {
    char *data;
    int64_t origin; /* elements from `data` to the first one: a 4-bit view may start in a byte */
    ts_dtype type;
    int rank;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
} ts_view;

typedef struct {
    double atol, rtol; /* rtol is finite */
    bool equal_nan;
} ts_tolerance;

/* See Tally in ops/tally.py. The sums are long double, whose range no square of a double leaves. */
typedef struct {
    int64_t mismatches, nan_pairs, both_nan_pairs, nonfinite_mismatches;
    int64_t first_mismatches[LISTED_MISMATCHES];
    int listed;
    int64_t max_abs_index;
    double max_abs_error, max_rel_error, passing_atol;
    long double error_squares, actual_squares, expected_squares, products;
} ts_tally;

/* Laid out as ROW_METRICS in ops/tally.py. */
typedef struct {
    double kl;
    int64_t actual_top, expected_top, masked_one_side;
    double actual_max, expected_max, covariance, variance;
    int64_t mismatches, invalid;
} ts_row_metrics;

/* These three return false if they were interrupted, with each element either old or new. For
   `uncached`, see map.h. */
bool ts_convert(ts_view *dst, ts_view *src, bool saturate, bool uncached);
bool ts_float_power(ts_view *dst, ts_view *src, double exponent);
bool ts_integer_power(ts_view *dst, ts_view *src, uint64_t exponent);

/* memcpy, on this thread, past the caches. */
void ts_copy_uncached(char *dst, const char *src, int64_t bytes);

/* These two return false if memory ran out or they were interrupted. */
bool ts_compare(ts_view *actual, ts_view *expected, ts_tolerance tolerance, ts_tally *tally);
bool ts_compare_logits(ts_view *actual, ts_view *expected, ts_tolerance tolerance, ts_tally *tally,
                       ts_row_metrics *rows);

/* The pool lives in another extension module, and signals are Python's, so both are handed over. */
void ts_use_hooks(void (*run_parallel)(ts_task task, void *context, int64_t count),
                  bool (*is_interrupted)(void));

/* The targets that this CPU can run are numbered from 0, slowest first. NULL past the last. */
const char *ts_target_name(int number);
const char *ts_current_target(void);
void ts_use_target(int number);
