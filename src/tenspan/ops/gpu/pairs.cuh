// Reading pairs of elements, and judging one pair.
//
// Macros: ACTUAL_TYPE, EXPECTED_TYPE, ACTUAL_ACCESS, EXPECTED_ACCESS, ARITHMETIC, GROUP (pairs in
// one load) and UNROLL (groups for a lane).
#include "access.cuh"
#include "layout.cuh"
#include "modulus.cuh"

typedef Operand<ACTUAL_TYPE, ACTUAL_ACCESS, GROUP> Actual;
typedef Operand<EXPECTED_TYPE, EXPECTED_ACCESS, GROUP> Expected;

enum : int { ACTUAL, EXPECTED, INDEX };

// What holds both dtypes' values. reduction.py decides.
enum : int { IN_FLOAT, IN_DOUBLE, IN_INTEGER, IN_COMPLEX };
typedef Choose<ARITHMETIC == IN_FLOAT, float, double>::Type Real;
typedef Choose<ARITHMETIC == IN_INTEGER, Integer,
               Choose<ARITHMETIC == IN_COMPLEX, Complex, Real>::Type>::Type Value;

INLINE void decode(int type, Bits bits, float &value) { value = to_float(type, bits.low); }
INLINE void decode(int type, Bits bits, double &value) { value = to_double(type, bits.low); }
INLINE void decode(int type, Bits bits, Integer &value) { value = to_integer(type, bits.low); }
INLINE void decode(int type, Bits bits, Complex &value) { value = to_complex(type, bits); }

INLINE Real real_part(Real value) { return value; }
INLINE double real_part(Complex value) { return value.real; }
INLINE double real_part(Integer value) {
    return value.negative ? (double)(i64)value.bits : (double)value.bits;
}

template <class T>
INLINE Real imaginary_part(T) { return 0; }
INLINE double imaginary_part(Complex value) { return value.imaginary; }

INLINE bool is_nan(Value x) { return isnan(real_part(x)) || isnan(imaginary_part(x)); }
INLINE bool is_finite(Value x) { return isfinite(real_part(x)) && isfinite(imaginary_part(x)); }
INLINE bool are_equal(Value x, Value y) {
    return real_part(x) == real_part(y) && imaginary_part(x) == imaginary_part(y);
}

struct Tolerance {
    double atol, rtol;
    u64 equal_nan;
};

// The measurements of a finite pair.
struct Distance {
    double error;      // |actual - expected|
    double reference;  // |expected|
    double excess;     // the atol that would let it pass
    bool passes;
};

// `ceiling` is the least double that is not below the error.
INLINE Distance judge(double error, double ceiling, double reference, const Tolerance &tolerance) {
    const double relative = tolerance.rtol * reference;
    return {error, reference, __dsub_ru(ceiling, relative), ceiling <= tolerance.atol + relative};
}

INLINE Distance measure(double actual, double expected, const Tolerance &tolerance) {
    const double error = fabs(actual - expected);
    return judge(error, error, fabs(expected), tolerance);
}

INLINE Distance measure(Complex actual, Complex expected, const Tolerance &tolerance) {
    const double error =
        modulus({actual.real - expected.real, actual.imaginary - expected.imaginary});
    return judge(error, error, modulus(expected), tolerance);
}

INLINE Distance measure(Integer actual, Integer expected, const Tolerance &tolerance) {
    const bool same_sign = actual.negative == expected.negative;
    const bool is_below = same_sign ? actual.bits < expected.bits : actual.negative;
    const u64 higher = is_below ? expected.bits : actual.bits;
    const u64 lower = is_below ? actual.bits : expected.bits;
    u64 gap = higher - lower;
    // From a negative int64 to a uint64 can take 65 bits. Halve it, and mark the lost bit.
    const bool halved = !same_sign && higher >= lower;
    if (halved) gap = 1ull << 63 | gap >> 1 | (gap & 1);
    const double scale = halved ? 2 : 1;
    const double error = (double)gap * scale, ceiling = __ull2double_ru(gap) * scale;
    return judge(error, ceiling, fabs(real_part(expected)), tolerance);
}

constexpr u32 WHOLE_GROUP = (1u << GROUP) - 1;

// Neighbours in a row.
struct Pairs {
    Value actual[GROUP], expected[GROUP];
    u32 present;  // a bit for each slot that lies within the row
};

// The same, as they are in memory.
struct Fetched {
    Group actual, expected;
    u32 present;
};

// Where a group is: the start of its row, and its first column.
struct Place {
    Positions row;
    i64 column;
};

struct Comparison {
    Tolerance tolerance;
    u64 reports;  // the address of a Report for each block
    Positions origin;
    Actual actual;
    Expected expected;
    Layout layout;

    INLINE i64 index(const Place &place) const {
        return place.row[INDEX] + place.column * layout.step[INDEX];
    }

    // Whether all groups from column `first` to the one at `last` can be loaded in one piece each.
    INLINE bool are_whole(i64 first, i64 last) const {
        if (ACTUAL_TYPE == ANY_TYPE) return false;  // keeps the general kernel small
        constexpr int OVERREAD = Actual::OVERREAD ? Actual::OVERREAD : Expected::OVERREAD;
        return (OVERREAD == 0 || first >= OVERREAD) && last <= layout.row_length - GROUP - OVERREAD;
    }

    // Asks for the cache lines of a column, which must be in the row.
    INLINE void prefetch(const Place &place) const {
        actual.prefetch_from_row(place.row[ACTUAL], place.column);
        expected.prefetch_from_row(place.row[EXPECTED], place.column);
    }

    // `place_of(turn)` says where each group is.
    template <int TURNS, class PlaceOf>
    INLINE void fetch(PlaceOf place_of, bool whole, Fetched (&groups)[TURNS]) const {
        const i64 actual_step = actual.step(layout.step[ACTUAL]);
        const i64 expected_step = expected.step(layout.step[EXPECTED]);
        i64 actual_at[TURNS], expected_at[TURNS];
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const Place place = place_of(turn);
            actual_at[turn] = place.row[ACTUAL] + place.column * actual_step;
            expected_at[turn] = place.row[EXPECTED] + place.column * expected_step;
        }
        // No branch between the loads, so that all are in flight at once.
        if (whole) {
            UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
                groups[turn].actual = actual.load_group(actual_at[turn], actual_step);
                groups[turn].expected = expected.load_group(expected_at[turn], expected_step);
                groups[turn].present = WHOLE_GROUP;
            }
        } else {
            UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
                const i64 left = layout.row_length - place_of(turn).column;
                const int count = max(min(left, (i64)GROUP), 0ll);
                groups[turn].actual = actual.gather(actual_at[turn], actual_step, count);
                groups[turn].expected = expected.gather(expected_at[turn], expected_step, count);
                groups[turn].present = (1u << count) - 1;
            }
        }
    }

    INLINE Pairs decoded(const Fetched &group) const {
        Pairs pairs;
        UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
            decode(actual.type(), actual.get(group.actual, slot), pairs.actual[slot]);
            decode(expected.type(), expected.get(group.expected, slot), pairs.expected[slot]);
        }
        pairs.present = group.present;
        return pairs;
    }
};

// False only if the group is whole and finite. It costs one instruction for a pair, because any
// NaN or infinity spoils a sum of products; so does a huge value, which merely takes the slow path.
INLINE bool may_be_irregular(const Pairs &pairs) {
    Real sum = 0;
    UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
        const Value actual = pairs.actual[slot], expected = pairs.expected[slot];
        sum = fma((Real)real_part(actual), (Real)real_part(expected), sum);
        if (ARITHMETIC == IN_COMPLEX) sum += imaginary_part(actual) + imaginary_part(expected);
    }
    return (pairs.present != WHOLE_GROUP) | !isfinite(sum);
}
