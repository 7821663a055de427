// Copies scattered blocks. Either side may be pinned host memory, and so may the table.
//
// A block is a row of units, cut into spans of one warp each. The layout's outer axes place a
// unit within its block.
//
// Macros: THREADS, UNROLL, OUTER_AXES and UNIT_BYTES.
#include "layout.cuh"
#include "warp.cuh"

template <int BYTES> struct Sized { typedef uint4 Type; };
template <> struct Sized<8> { typedef u64 Type; };
template <> struct Sized<4> { typedef u32 Type; };
template <> struct Sized<2> { typedef u16 Type; };
template <> struct Sized<1> { typedef u8 Type; };
typedef Sized<UNIT_BYTES>::Type Unit;

struct alignas(16) Starts {
    i64 dst, src;
};

struct Arguments {
    u64 table;  // of Starts, one for each block
    u64 spans;
    Layout units;
};

// Every load is issued before any store, since each may take a round trip over PCIe.
INLINE void copy_span(const Layout &units, const Positions &origin, i64 first) {
    Unit held[UNROLL];
    UNROLLED for (int i = 0; i < UNROLL; ++i) {
        if (first + i * LANES < units.row_length) {
            held[i] = *global<const Unit>(units.row_start(origin, first + i * LANES)[1]);
        }
    }
    UNROLLED for (int i = 0; i < UNROLL; ++i) {
        if (first + i * LANES < units.row_length) {
            *global<Unit>(units.row_start(origin, first + i * LANES)[0]) = held[i];
        }
    }
}

KERNEL blocks(ARGUMENTS Arguments arguments) {
    const Layout &units = arguments.units;
    const u64 warps = warps_in_grid();
    Starts fetched = {};
    int turn = 0;
    ROLLED for (u64 span = warp_in_grid(); span < arguments.spans; span += warps) {
        // The table is across PCIe too, so each lane fetches the entry of one of the next spans.
        if (turn == 0 && span + lane() * warps < arguments.spans) {
            const u64 later = units.spans_per_row.quotient(span + lane() * warps);
            fetched = *global<const Starts>(arguments.table + later * sizeof(Starts));
        }
        const Positions origin = {{
            __shfl_sync(ALL_LANES, fetched.dst, turn), __shfl_sync(ALL_LANES, fetched.src, turn), 0
        }};
        turn = (turn + 1) % LANES;
        const u64 number = span - units.spans_per_row.quotient(span) * units.spans_per_row.value;
        copy_span(units, origin, number * (LANES * UNROLL) + lane());
    }
}
