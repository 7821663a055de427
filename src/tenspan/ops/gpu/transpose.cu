// Copies and casts between tensors whose fastest axes differ. A tile is read along the source's
// fastest axis (its height) and written along the destination's (its width), through shared memory.
//
// Macros: DST_TYPE, SRC_TYPE, TILE_WIDTH, TILE_HEIGHT, and DST_GROUP and SRC_GROUP, which exceed 1
// only where every group is aligned and whole.
#include "access.cuh"
#include "cast.cuh"
#include "layout.cuh"

typedef Operand<DST_TYPE, (DST_GROUP > 1 ? ALIGNED : STRIDED), DST_GROUP> Destination;
typedef Operand<SRC_TYPE, (SRC_GROUP > 1 ? ALIGNED : STRIDED), SRC_GROUP> Source;

enum : int { DST, SRC, TOP };  // TOP follows how far down the height a tile starts

struct Arguments {
    u64 saturate;
    Positions origin;
    Destination dst;
    Source src;
    i64 height;
    Positions down;  // one step along the height
    Layout layout;   // rows run along the width, and a span is a tile
};

constexpr int TILE_SIZE = TILE_WIDTH * TILE_HEIGHT;
constexpr int WORDS = (Destination::WIDTH + 31) / 32;

// An odd pitch spreads both directions over the banks.
typedef u32 Tile[WORDS][TILE_WIDTH][TILE_HEIGHT + 1];

INLINE void read_tile(const Arguments &arguments, Tile &tile, i64 corner, int width, int height) {
    constexpr int TURNS = TILE_SIZE / SRC_GROUP / THREADS;
    const Source &src = arguments.src;
    const i64 across = arguments.layout.step[SRC], down = src.step(arguments.down[SRC]);
    Group loaded[TURNS];
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const u32 cell = (turn * THREADS + threadIdx.x) * SRC_GROUP;
        const int x = cell / TILE_HEIGHT, y = cell % TILE_HEIGHT;
        loaded[turn] = {};
        const i64 position = corner + x * across + y * down;
        if (x < width && y < height) loaded[turn] = src.load_group(position, down);
    }
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const u32 cell = (turn * THREADS + threadIdx.x) * SRC_GROUP;
        const int x = cell / TILE_HEIGHT, y = cell % TILE_HEIGHT;
        UNROLLED for (int slot = 0; slot < SRC_GROUP; ++slot) {
            const Bits bits = src.get(loaded[turn], slot);
            const Group element = Group::of(cast(DST_TYPE, SRC_TYPE, bits, arguments.saturate));
            UNROLLED for (int i = 0; i < WORDS; ++i) tile[i][x][y + slot] = element.word[i];
        }
    }
}

INLINE void write_tile(const Arguments &arguments, Tile &tile, i64 corner, int width, int height) {
    const Destination &dst = arguments.dst;
    const i64 across = dst.step(arguments.layout.step[DST]), down = arguments.down[DST];
    UNROLLED for (int turn = 0; turn < TILE_SIZE / DST_GROUP / THREADS; ++turn) {
        const u32 cell = (turn * THREADS + threadIdx.x) * DST_GROUP;
        const int x = cell % TILE_WIDTH, y = cell / TILE_WIDTH;
        Group group = {};
        UNROLLED for (int slot = 0; slot < DST_GROUP; ++slot) {
            Group element = {};
            UNROLLED for (int i = 0; i < WORDS; ++i) element.word[i] = tile[i][x + slot][y];
            dst.put(group, slot, element.bits());
        }
        if (x < width && y < height) dst.store_group(corner + x * across + y * down, group);
    }
}

KERNEL transpose(ARGUMENTS Arguments arguments) {
    __shared__ Tile tile;
    const Layout &layout = arguments.layout;
    for (u64 index = blockIdx.x; index < layout.spans; index += gridDim.x) {
        const Span span = layout.span(arguments.origin, index);
        const i64 left = span.number * TILE_WIDTH;
        const Positions corner = span.start.moved(left, layout.step);
        const int width = min(layout.row_length - left, (i64)TILE_WIDTH);
        const int height = min(arguments.height - corner[TOP], (i64)TILE_HEIGHT);
        read_tile(arguments, tile, corner[SRC], width, height);
        __syncthreads();
        write_tile(arguments, tile, corner[DST], width, height);
        __syncthreads();
    }
}
