#include "tally.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { MAX_FAILED_SKIMS = 10 };

/* ---- Tallies ---- */

ts_tally ts_empty_tally(void) { return (ts_tally){.max_abs_index = -1}; }

static bool would_list(const ts_tally *tally, int64_t index) {
    return tally->listed < LISTED_MISMATCHES ||
           index < tally->first_mismatches[LISTED_MISMATCHES - 1];
}

/* Tiles bring mismatches out of order, so the list is kept sorted. False if it came too late. */
static bool list_mismatch(ts_tally *tally, int64_t index) {
    if (!would_list(tally, index)) return false;
    if (tally->listed < LISTED_MISMATCHES) tally->listed++;
    int64_t *list = tally->first_mismatches;
    int place = tally->listed - 1;
    for (; place > 0 && list[place - 1] > index; place--) list[place] = list[place - 1];
    list[place] = index;
    return true;
}

static bool is_worst(const ts_tally *tally, double error, int64_t index) {
    return tally->max_abs_index < 0 || error > tally->max_abs_error ||
           (error == tally->max_abs_error && index < tally->max_abs_index);
}

static void offer_worst(ts_tally *tally, double error, int64_t index) {
    if (!is_worst(tally, error, index)) return;
    tally->max_abs_error = error;
    tally->max_abs_index = index;
}

void ts_merge_tally(ts_tally *into, const ts_tally *part) {
    into->mismatches += part->mismatches;
    into->nan_pairs += part->nan_pairs;
    into->both_nan_pairs += part->both_nan_pairs;
    into->nonfinite_mismatches += part->nonfinite_mismatches;
    for (int i = 0; i < part->listed; i++) list_mismatch(into, part->first_mismatches[i]);
    if (part->max_abs_index >= 0) offer_worst(into, part->max_abs_error, part->max_abs_index);
    into->max_rel_error = larger(part->max_rel_error, into->max_rel_error);
    into->passing_atol = larger(part->passing_atol, into->passing_atol);
    into->error_squares += part->error_squares;
    into->actual_squares += part->actual_squares;
    into->expected_squares += part->expected_squares;
    into->products += part->products;
}

void ts_finish_tally(ts_tally *tally, ts_tolerance tolerance) {
    /* Subtracting rtol·|e| may have rounded down, unless the result is subnormal. */
    if (tolerance.rtol > 0 && tally->passing_atol >= DBL_MIN)
        tally->passing_atol = nextafter(tally->passing_atol, INFINITY);
}

/* ---- The pairs that vectors of doubles cannot judge ---- */

/* `ceiling` is what is judged: the error, rounded up if a double cannot hold it. */
INLINE void add_finite(ts_judge *judge, ts_pair_sums *sums, int i, double error, double ceiling,
                       double size) {
    const double slack = judge->tolerance.rtol * size;
    const bool passes = ceiling <= judge->tolerance.atol + slack;
    judge->results.errors[i] = error;
    judge->results.fails[i] = -!passes;
    sums->mismatches += !passes;
    sums->error_squares += error * error;
    sums->max_error = larger(error, sums->max_error);
    sums->max_excess = larger(ceiling - slack, sums->max_excess);
    if (size != 0) sums->max_rel_error = larger(error / size, sums->max_rel_error);
}

/* An integer as its distance from zero and its side: int64 and uint64 both fit. */
typedef struct {
    uint64_t size;
    bool negative;
} signed_size;

static signed_size split_sign(uint64_t bits, ts_dtype type) {
    bool negative = is_signed(type) && (int64_t)bits < 0;
    return (signed_size){negative ? -bits : bits, negative};
}

static void judge_integers(ts_judge *judge, const char *actual, const char *expected, int n) {
    const ts_dtype a_type = judge->actual_type, e_type = judge->expected_type;
    uint64_t *a_bits = SCRATCH(uint64_t, 2 * CHUNK), *e_bits = a_bits + CHUNK;
    judge->simd->cast(a_bits, widest_integer(a_type), actual, a_type, n, false);
    judge->simd->cast(e_bits, widest_integer(e_type), expected, e_type, n, false);

    ts_pair_sums sums = {.actual_squares = judge->sums.actual_squares,
                         .expected_squares = judge->sums.expected_squares,
                         .products = judge->sums.products};
    for (int i = 0; i < n; i++) {
        signed_size a = split_sign(a_bits[i], a_type), e = split_sign(e_bits[i], e_type);
        unsigned __int128 exact = a.negative != e.negative ? (unsigned __int128)a.size + e.size
                                  : a.size > e.size        ? a.size - e.size
                                                           : e.size - a.size;
        /* The least double that is not below the error: any bound holds both or neither. */
        double error, ceiling;
        if (exact <= 1ull << 53) {
            error = ceiling = (int64_t)exact;
        } else {
            error = exact;
            ceiling = (unsigned __int128)error < exact ? nextafter(error, INFINITY) : error;
        }
        add_finite(judge, &sums, i, error, ceiling, e.size);
    }
    judge->sums = sums;
}

INLINE double modulus(double x, double y) {
    double squares = x * x + y * y;
    if (squares > 1e-280 && squares < 1e280) return sqrt(squares); /* far quicker than hypot */
    return x == 0 && y == 0 ? 0 : hypot(x, y);
}

static void judge_complexes(ts_judge *judge, int n) {
    ts_pair_sums sums = {.max_error = -1};
    for (int i = 0; i < n; i++) {
        const double *a = judge->actual_buffer + 2 * i, *e = judge->expected_buffer + 2 * i;
        if (isfinite(a[0]) && isfinite(a[1]) && isfinite(e[0]) && isfinite(e[1])) {
            double error = modulus(a[0] - e[0], a[1] - e[1]), size = modulus(e[0], e[1]);
            /* An overflowed size would make a NaN of rtol = 0. */
            add_finite(judge, &sums, i, error, error, size < DBL_MAX ? size : DBL_MAX);
            sums.actual_squares += a[0] * a[0] + a[1] * a[1];
            sums.expected_squares += e[0] * e[0] + e[1] * e[1];
            sums.products += a[0] * e[0] + a[1] * e[1];
            continue;
        }
        bool a_nan = isunordered(a[0], a[1]), e_nan = isunordered(e[0], e[1]);
        bool passes = a_nan && e_nan ? judge->tolerance.equal_nan : a[0] == e[0] && a[1] == e[1];
        judge->results.errors[i] = -1;
        judge->results.fails[i] = -!passes;
        sums.nonfinite_pairs++;
        sums.nan_pairs += a_nan || e_nan;
        sums.both_nan_pairs += a_nan && e_nan;
        sums.mismatches += !passes;
        sums.nonfinite_mismatches += !passes;
    }
    judge->sums = sums;
}

/* ---- Sums of squares ---- */

static bool is_in_range(double squares) { return squares > 1e-250 && squares < 1e300; }

static bool has_doubles(ts_dtype type) { return type == FLOAT64 || type == COMPLEX128; }

static bool squares_left_range(const ts_judge *judge) {
    const ts_pair_sums *sums = &judge->sums;
    if (!has_doubles(judge->actual_type) && !has_doubles(judge->expected_type)) return false;
    return !is_in_range(sums->actual_squares) || !is_in_range(sums->expected_squares) ||
           (sums->max_error > 0 && !is_in_range(sums->error_squares));
}

static void add_squares_slowly(ts_judge *judge, int n) {
    const int shift = judge->wide == COMPLEX128; /* two parts to an element */
    long double errors = 0, actuals = 0, expecteds = 0, products = 0;
    for (int i = 0; i < n << shift; i++) {
        if (judge->results.errors[i >> shift] < 0) continue;
        double a_part, e_part;
        memcpy(&a_part, judge->pairs.actual.values + i * sizeof(double), sizeof(double));
        memcpy(&e_part, judge->pairs.expected.values + i * sizeof(double), sizeof(double));
        long double a = a_part, e = e_part;
        errors += (a - e) * (a - e);
        actuals += a * a;
        expecteds += e * e;
        products += a * e;
    }
    judge->tally.error_squares += errors;
    judge->tally.actual_squares += actuals;
    judge->tally.expected_squares += expecteds;
    judge->tally.products += products;
}

static void add_squares_quickly(ts_judge *judge) {
    judge->tally.error_squares += judge->sums.error_squares;
    judge->tally.actual_squares += judge->sums.actual_squares;
    judge->tally.expected_squares += judge->sums.expected_squares;
    judge->tally.products += judge->sums.products;
}

/* ---- Passing over chunks that change only the sums of squares ---- */

static bool can_skim(ts_dtype type) {
    return type == FLOAT32 || type == FLOAT16 || type == BFLOAT16;
}

/* Whether the squares that underflow in float32 are nothing beside those summed so far. */
static bool dwarfs_underflow(const ts_tally *tally) {
    return tally->actual_squares > 0x1p-60 && tally->expected_squares > 0x1p-60 &&
           (tally->max_abs_error > 0x1p-30 || tally->max_abs_error == 0);
}

static void set_limits(ts_skimmed *pairs, const ts_judge *judge, int64_t first) {
    const ts_tally *tally = &judge->tally;
    const double worst = tally->max_abs_error;
    pairs->relative_error = tally->max_rel_error;
    pairs->atol = tally->passing_atol < judge->tolerance.atol ? tally->passing_atol
                                                              : judge->tolerance.atol;
    pairs->rtol = judge->tolerance.rtol;
    /* Narrow types repeat their worst error often. A repeat that is within the tolerance is exact
       in float32 if that makes it at most half of |e|, and then the earlier one keeps its place. */
    const bool repeats_are_harmless = (float)worst == worst && first > tally->max_abs_index &&
                                      pairs->atol <= worst * (1 - 2 * pairs->rtol);
    pairs->error = repeats_are_harmless ? worst : worst * (1 - 0x1p-22) - FLT_MIN;
}

/* Gives how many pairs it passed over. After failures in a row, it waits ever longer to try. */
static int64_t skim(ts_judge *judge, ts_skimmed pairs, int64_t first) {
    if (pairs.count < CHUNK || judge->chunks_until_skim > 0 || !dwarfs_underflow(&judge->tally))
        return 0;
    set_limits(&pairs, judge, first);
    ts_pair_sums sums;
    const int64_t done = judge->simd->skim_pairs(&pairs, &sums);
    if (done == 0) {
        judge->failed_skims += judge->failed_skims < MAX_FAILED_SKIMS;
        judge->chunks_until_skim = 1 << judge->failed_skims / 2;
        return 0;
    }
    judge->failed_skims = 0;
    judge->chunks_until_skim = pairs.count - done >= CHUNK; /* the chunk that stopped it */
    judge->sums = sums;
    add_squares_quickly(judge);
    return done;
}

/* ---- Chunks ---- */

ts_judge *ts_start_judge(const ts_target *simd, ts_dtype actual, ts_dtype expected,
                         ts_tolerance tolerance, bool buffered) {
    ts_judge *judge = SCRATCH(ts_judge, 1);
    judge->simd = simd;
    judge->actual_type = actual;
    judge->expected_type = expected;
    if (is_complex(actual) || is_complex(expected))
        judge->wide = COMPLEX128;
    else if (fits_float32(actual) && fits_float32(expected) && !buffered)
        judge->wide = FLOAT32;
    else
        judge->wide = FLOAT64;
    judge->buffered = buffered || judge->wide == COMPLEX128;
    judge->tolerance = tolerance;
    judge->tally = ts_empty_tally();
    judge->sums.nonfinite_pairs = judge->failed_skims = judge->chunks_until_skim = 0;
    return judge;
}

static ts_side widen(const ts_judge *judge, const char *stored, ts_dtype type, int n,
                     double *buffer) {
    ts_side side = {stored, stored + CHUNK * size_of(type), size_of(type)};
    if (type != judge->wide || judge->buffered) {
        judge->simd->cast(buffer, judge->wide, stored, type, n, false);
        side.values = (const char *)buffer;
    }
    return side;
}

/* Doubles hold integers below 2⁵², and their differences, exactly. No square exceeds its sum. */
static bool integers_were_rounded(const ts_judge *judge) {
    return is_integer(judge->actual_type) && is_integer(judge->expected_type) &&
           larger(judge->sums.actual_squares, judge->sums.expected_squares) >= 0x1p104;
}

static void note_places(ts_judge *judge, const ts_piece *piece, int64_t start, int n) {
    ts_tally *tally = &judge->tally;
    const double worst = judge->sums.max_error;
    const int64_t first = flat_index(piece, start);
    if (worst >= 0 && is_worst(tally, worst, first)) {
        int i = judge->simd->find(judge->results.errors, n, worst);
        offer_worst(tally, worst, flat_index(piece, start + i));
    }
    if (judge->sums.mismatches && would_list(tally, first))
        for (int i = 0; i < n; i++)
            if (judge->results.fails[i] && !list_mismatch(tally, flat_index(piece, start + i)))
                break;
}

void ts_judge_chunk(ts_judge *judge, const char *actual, const char *expected,
                    const ts_piece *piece, int64_t start, int n) {
    ts_pair_sums *sums = &judge->sums;
    actual += start * size_of(judge->actual_type);
    expected += start * size_of(judge->expected_type);
    judge->pairs = (ts_pairs){
        .actual = widen(judge, actual, judge->actual_type, n, judge->actual_buffer),
        .expected = widen(judge, expected, judge->expected_type, n, judge->expected_buffer),
        .type = judge->wide,
        .count = n,
        .expect_nonfinite = sums->nonfinite_pairs > 0, /* as in the chunk before */
        .known_rel_error = judge->tally.max_rel_error,
    };
    if (judge->wide == FLOAT32) {
        const ts_skimmed widened = {judge->pairs.actual.values,
                                    judge->pairs.expected.values,
                                    FLOAT32,
                                    FLOAT32,
                                    n,
                                    .masks = judge->pairs.expect_nonfinite};
        if (skim(judge, widened, flat_index(piece, start))) return;
    }
    judge->chunks_until_skim -= judge->chunks_until_skim > 0;
    if (judge->wide == COMPLEX128) {
        judge_complexes(judge, n);
    } else {
        judge->simd->scan_pairs(&judge->pairs, &judge->tolerance, &judge->results, sums);
        if (integers_were_rounded(judge)) judge_integers(judge, actual, expected, n);
    }

    ts_tally *tally = &judge->tally;
    tally->mismatches += sums->mismatches;
    tally->nan_pairs += sums->nan_pairs;
    tally->both_nan_pairs += sums->both_nan_pairs;
    tally->nonfinite_mismatches += sums->nonfinite_mismatches;
    tally->max_rel_error = larger(sums->max_rel_error, tally->max_rel_error);
    tally->passing_atol = larger(sums->max_excess, tally->passing_atol);
    if (squares_left_range(judge))
        add_squares_slowly(judge, n);
    else
        add_squares_quickly(judge);
    note_places(judge, piece, start, n);
}

void ts_judge_piece(ts_judge *judge, const char *actual, const char *expected,
                    const ts_piece *piece) {
    const ts_dtype a_type = judge->actual_type, e_type = judge->expected_type;
    for (int64_t start = 0, size = piece_size(piece); start < size; start += CHUNK) {
        if (can_skim(a_type) && can_skim(e_type) && judge->sums.nonfinite_pairs == 0) {
            const ts_skimmed rest = {actual + start * size_of(a_type),
                                     expected + start * size_of(e_type), a_type, e_type,
                                     size - start};
            start += skim(judge, rest, flat_index(piece, start));
            if (start == size) return;
        }
        ts_judge_chunk(judge, actual, expected, piece, start, min64(CHUNK, size - start));
    }
}
