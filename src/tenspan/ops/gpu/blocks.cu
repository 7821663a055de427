// Copies scattered blocks. Either side may be pinned host memory, and so may the table.
//
// A block is a row of units, cut into spans of one warp each. The layout's outer axes place a
// unit within its block.
//
// Macros: THREADS, UNROLL, OUTER_AXES and UNIT_BYTES.
#include "layout.cuh"

constexpr int LANES = 32;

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

KERNEL blocks(ARGUMENTS Arguments arguments) {
    const Layout &units = arguments.units;
    const u64 warps = (u64)gridDim.x * (THREADS / LANES);
    u64 span = (u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    ROLLED for (; span < arguments.spans; span += warps) {
        const u64 block = units.spans_per_row.quotient(span);
        const Starts starts = *global<const Starts>(arguments.table + block * sizeof(Starts));
        const Positions origin = {{starts.dst, starts.src, 0}};
        const i64 first =
            (span - block * units.spans_per_row.value) * (LANES * UNROLL) + threadIdx.x % LANES;

        // Every load is issued before any store, since each may take a round trip over PCIe.
        Unit held[UNROLL];
        i64 targets[UNROLL];
        UNROLLED for (int i = 0; i < UNROLL; ++i) {
            if (first + i * LANES < units.row_length) {
                const Positions at = units.row_start(origin, first + i * LANES);
                targets[i] = at[0];
                held[i] = *global<const Unit>(at[1]);
            }
        }
        UNROLLED for (int i = 0; i < UNROLL; ++i) {
            if (first + i * LANES < units.row_length) *global<Unit>(targets[i]) = held[i];
        }
    }
}
