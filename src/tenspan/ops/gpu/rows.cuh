// The metrics of one row of logits, or of a piece of one.
#include "metrics.cuh"

// The greatest logit, NaNs aside, and the first column that holds it.
struct Peak {
    double value;
    i64 column;

    static INLINE Peak none() { return {-INFINITE, NO_INDEX}; }

    INLINE void merge(const Peak &other) {
        if (other.value > value || (other.value == value && other.column < column)) *this = other;
    }
};

// With a and e measured from their peaks: the sums of exp(a), of exp(e), and of exp(e) * (a - e).
struct SoftmaxSums {
    double actual, expected, gap;

    // Measures from peaks that are higher by these amounts.
    INLINE void lower(double actual_by, double expected_by) {
        const double factor = exp(-expected_by);
        actual *= exp(-actual_by);
        expected *= factor;
        gap = expected > 0 ? gap * factor + expected * (expected_by - actual_by) : 0;
    }

    INLINE void merge(const SoftmaxSums &other) {
        actual += other.actual;
        expected += other.expected;
        gap += other.gap;
    }
};

// How far a peak rose. Subtracting would give NaN for one that is still at -inf.
INLINE double rise(double from, double to) { return to > from ? to - from : 0; }

// Sums over the tokens that are finite on both sides.
struct Moments {
    double actual, expected, cross, expected_squared;
};

template <class Count>
struct TokenCounts {
    Count mismatches, live, masked_in_actual, masked_in_expected, invalid;
};

template <class Count>
struct RowSums {
    SoftmaxSums softmax;
    Moments moments;
    TokenCounts<Count> counts;

    INLINE void merge(const RowSums &other) {
        softmax.merge(other.softmax);
        moments.actual += other.moments.actual;
        moments.expected += other.moments.expected;
        moments.cross += other.moments.cross;
        moments.expected_squared += other.moments.expected_squared;
        counts.mismatches += other.counts.mismatches;
        counts.live += other.counts.live;
        counts.masked_in_actual += other.counts.masked_in_actual;
        counts.masked_in_expected += other.counts.masked_in_expected;
        counts.invalid += other.counts.invalid;
    }
};

// Where each row gets the first `fields` of ROW_METRICS.
struct Records {
    u64 address, fields;
};

// logits.py knows its size.
struct RowPiece {
    Peak actual, expected;
    RowSums<u64> sums;

    INLINE double kl() const {
        const bool all_masked = isinf(actual.value) || isinf(expected.value);
        if (sums.counts.invalid || all_masked) return NOT_A_NUMBER;
        const SoftmaxSums &softmax = sums.softmax;
        if (sums.counts.masked_in_actual || !isfinite(softmax.gap)) return INFINITE;
        return fmax(log(softmax.actual / softmax.expected) - softmax.gap / softmax.expected, 0.0);
    }

    // Writes a whole row's record. For the whole warp, whose lanes take a field each, so that
    // the record crosses PCIe in one piece.
    INLINE void write_record(const Records &records, u64 row) const {
        const Moments &moments = sums.moments;
        const TokenCounts<u64> &counts = sums.counts;
        const double mean = counts.live ? moments.expected / counts.live : 0;
        const double variance = moments.expected_squared - mean * moments.expected;
        const i64 fields[] = {
            __double_as_longlong(kl()),
            actual.column == NO_INDEX ? 0 : actual.column,
            expected.column == NO_INDEX ? 0 : expected.column,
            (i64)(counts.masked_in_actual + counts.masked_in_expected),
            __double_as_longlong(actual.value),
            __double_as_longlong(expected.value),
            __double_as_longlong(moments.cross - mean * moments.actual),
            __double_as_longlong(variance < 0 ? 0 : variance),
            (i64)counts.mismatches,
            (i64)counts.invalid,
        };
        constexpr int FIELDS = sizeof(fields) / sizeof(i64);
        i64 mine = 0;
        UNROLLED for (int field = 0; field < FIELDS; ++field) {
            if (lane() == field) mine = fields[field];
        }
        if (lane() < (int)records.fields) {
            global<i64>(records.address)[row * records.fields + lane()] = mine;
        }
    }
};
