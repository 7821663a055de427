/* Passing over chunks in float32, which has twice the lanes of the float64 in pairs.c.

   Most chunks hold no mismatch and break no record, so they add only to the sums of squares.
   float32 can prove that, given limits with room for its rounding. It decides nothing else. */
#include "narrow_floats.h"

/* Vectors summed before they join a chunk's sums: short sums round little. */
enum { RUN = 8 };

typedef struct {
    f32v error, relative, atol, rtol; /* all but the first are scaled */
} limits;

typedef struct {
    f32v errors, expecteds, products; /* Σ d², Σ e² and Σ d·e, where d = a − e */
} square_sums;

/* Errors are scaled by this, so that any bound which underflows is far below every one but 0. */
static const float SCALE = 0x1p40f;

/* A bound is rounded a few times, and an error once. */
INLINE f32v scaled_limit(double limit) {
    double scaled = limit * (SCALE * (1 - 0x1p-20));
    return SPLAT(f32v, (float)(scaled < FLT_MIN ? 0 : scaled < FLT_MAX ? scaled : FLT_MAX));
}

INLINE f32v load_floats(const char *values, int64_t i, ts_dtype type) {
    if (type == FLOAT32) return LOAD(f32v, values, i);
    u16v codes = LOAD(u16v, values, i);
    return type == FLOAT16 ? decode_f16(codes) : (f32v)(widen_u16(codes) << 16);
}

/* Two vectors. Their lanes may come in any order, if it is the same on both sides. */
INLINE void load_two(f32v x[2], const char *values, int64_t i, ts_dtype type, bool any_order) {
    if (any_order) {
        u32v codes = LOAD(u32v, values, i / 2);
        x[0] = (f32v)(codes << 16);
        x[1] = (f32v)(codes & 0xFFFF0000);
    } else {
        x[0] = load_floats(values, i, type);
        x[1] = load_floats(values, i + LANES32, type);
    }
}

typedef struct {
    square_sums squares;
    i32v doubts; /* negative if a bound was passed */
    f32v max_error;
    i32v masked;
} lane_state;

INLINE void add_pair(lane_state *state, square_sums *run, f32v a, f32v e, limits limit,
                     bool masks) {
    if (masks) {
        i32v masked = (a == -INFINITY) & (e == -INFINITY);
        state->masked += masked;
        a = keep_f32(~masked, a);
        e = keep_f32(~masked, e);
    }
    f32v d = a - e, error = abs_f32(d), size = abs_f32(e);
    f32v bound = min_f32(limit.relative * size, multiply_add_f32(limit.rtol, size, limit.atol));
    state->doubts |= (i32v)multiply_add_f32(error, SPLAT(f32v, -SCALE), bound);
    state->max_error = max_f32(error, state->max_error);
    run->errors = multiply_add_f32(d, d, run->errors);
    run->expecteds = multiply_add_f32(e, e, run->expecteds);
    run->products = multiply_add_f32(d, e, run->products);
}

INLINE lane_state skim_chunk(const char *actual, ts_dtype a_type, const char *expected,
                             ts_dtype e_type, limits limit, bool masks) {
    const bool any_order = a_type == BFLOAT16 && e_type == BFLOAT16;
    lane_state state = {0};
    for (int64_t start = 0; start < CHUNK; start += RUN * LANES32) {
        prefetch_lines_ahead(actual + start * size_of(a_type), RUN * LANES32 * size_of(a_type));
        prefetch_lines_ahead(expected + start * size_of(e_type), RUN * LANES32 * size_of(e_type));
        square_sums run = {0};
#pragma GCC unroll 1
        for (int64_t i = start; i < start + RUN * LANES32; i += 2 * LANES32) {
            f32v a[2], e[2];
            load_two(a, actual, i, a_type, any_order);
            load_two(e, expected, i, e_type, any_order);
            add_pair(&state, &run, a[0], e[0], limit, masks);
            add_pair(&state, &run, a[1], e[1], limit, masks);
        }
        state.squares.errors += run.errors;
        state.squares.expecteds += run.expecteds;
        state.squares.products += run.products;
    }
    return state;
}

INLINE int64_t skim(const ts_skimmed *pairs, ts_dtype a_type, ts_dtype e_type, bool masks,
                    ts_pair_sums *sums) {
    const limits limit = {SPLAT(f32v, pairs->error), scaled_limit(pairs->relative_error),
                          scaled_limit(pairs->atol), scaled_limit(pairs->rtol)};
    f64v errors = {0}, expecteds = {0}, products = {0};
    i32v masked = {0};
    int64_t done = 0;
    for (; done + CHUNK <= pairs->count; done += CHUNK) {
        lane_state chunk =
            skim_chunk(pairs->actual + done * size_of(a_type), a_type,
                       pairs->expected + done * size_of(e_type), e_type, limit, masks);
        /* Any NaN, infinity or overflow reaches these sums. Short of that, only a bound that is
           above every scaled error can overflow. */
        i32v finite = chunk.squares.errors + chunk.squares.expecteds < 0x1p126f;
        if (any_set((chunk.doubts < 0) | (chunk.max_error > limit.error) | ~finite)) break;
        errors += sum_of_halves(chunk.squares.errors);
        expecteds += sum_of_halves(chunk.squares.expecteds);
        products += sum_of_halves(chunk.squares.products);
        masked += chunk.masked;
    }
    const double dd = sum_of_lanes(errors), ee = sum_of_lanes(expecteds),
                 de = sum_of_lanes(products);
    /* Measured from e, the cosine stays accurate near 1. But a far smaller a would cancel. */
    *sums = (ts_pair_sums){.max_error = -1,
                           .nonfinite_pairs = masks ? count_of_lanes32(masked) : 0,
                           .error_squares = dd,
                           .actual_squares = ee + 2 * de + dd,
                           .expected_squares = ee,
                           .products = ee + de};
    return 4 * sums->actual_squares >= ee + dd ? done : 0;
}

INLINE int64_t skim_against(const ts_skimmed *pairs, ts_dtype a_type, ts_pair_sums *sums) {
    switch (pairs->expected_type) {
    case FLOAT32: return skim(pairs, a_type, FLOAT32, false, sums);
    case FLOAT16: return skim(pairs, a_type, FLOAT16, false, sums);
    default: return skim(pairs, a_type, BFLOAT16, false, sums);
    }
}

int64_t FOR_TARGET(ts_skim_pairs)(const ts_skimmed *pairs, ts_pair_sums *sums) {
    if (pairs->masks) return skim(pairs, FLOAT32, FLOAT32, true, sums);
    switch (pairs->actual_type) {
    case FLOAT32: return skim_against(pairs, FLOAT32, sums);
    case FLOAT16: return skim_against(pairs, FLOAT16, sums);
    default: return skim_against(pairs, BFLOAT16, sums);
    }
}
