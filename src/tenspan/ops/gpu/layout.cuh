// Finding elements. layout.py packs these structs.
//
// A position is an address in bytes, or in nibbles for a 4-bit dtype. Tensors are walked as rows,
// each cut into equal spans. A layout follows three things at once: two operands, and a count of
// the kernel's choosing, such as the flat index.
//
// Macro: OUTER_AXES, the capacity for axes besides the row's own.
#include "intrinsics.cuh"

constexpr int TRACKS = 3;

struct Positions {
    i64 of[TRACKS];

    INLINE i64 operator[](int track) const { return of[track]; }

    INLINE Positions moved(i64 steps, const Positions &stride) const {
        return {{of[0] + steps * stride[0], of[1] + steps * stride[1], of[2] + steps * stride[2]}};
    }
};

// Divides numbers below 2^63 by multiplying: the GPU has no instruction for division.
struct Divisor {
    u64 value, reciprocal, shift;

    INLINE u64 quotient(u64 number) const {
        return __umul64hi(2 * number, reciprocal) >> (u32)shift;
    }
};

struct Axis {
    Divisor size;
    Positions stride;
};

struct Span {
    u64 row;
    i64 number;       // within the row
    Positions start;  // of the row
};

struct Layout {
    u64 spans;  // in all rows together
    i64 row_length;
    i64 outer_axes;
    Divisor spans_per_row;
    Positions step;                           // from one column to the next
    Axis outer[OUTER_AXES ? OUTER_AXES : 1];  // fastest first

    INLINE Positions row_start(const Positions &origin, u64 row) const {
        if (OUTER_AXES == 0) return origin;
        if (OUTER_AXES == 1) return origin.moved(row, outer[0].stride);
        Positions start = origin;
        int axis = 0;
        ROLLED for (; axis + 1 < (int)outer_axes; ++axis) {
            const u64 rest = outer[axis].size.quotient(row);
            start = start.moved(row - rest * outer[axis].size.value, outer[axis].stride);
            row = rest;
        }
        return start.moved(row, outer[axis].stride);
    }

    INLINE Span span(const Positions &origin, u64 index) const {
        const u64 row = OUTER_AXES ? spans_per_row.quotient(index) : 0;
        return {row, (i64)(index - row * spans_per_row.value), row_start(origin, row)};
    }
};
