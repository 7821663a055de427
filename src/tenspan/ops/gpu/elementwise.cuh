// dst[i] = operation(src[i]) for any layout. elementwise.py plans the launch.
//
// Macros: DST_TYPE, SRC_TYPE, SRC_ACCESS, GROUP (elements in a span), UNROLL (spans for a thread).
#include "access.cuh"
#include "layout.cuh"

typedef Operand<DST_TYPE, (GROUP > 1 ? ALIGNED : STRIDED), GROUP> Destination;
typedef Operand<SRC_TYPE, SRC_ACCESS, GROUP> Source;

enum : int { DST, SRC };

struct Elementwise {
    Positions origin;
    Destination dst;
    Source src;
    Layout layout;

    template <class Operation>
    INLINE void run(Operation operation) const {
        const u64 block_spans = (u64)blockDim.x * UNROLL;
        for (u64 first = blockIdx.x * block_spans + threadIdx.x; first < layout.spans;
             first += gridDim.x * block_spans) {
            u32 left = write_whole_groups(first, operation);
            ROLLED for (u64 index = first; left && index < layout.spans; index += blockDim.x) {
                if (left & 1) write_one_by_one(layout.span(origin, index), operation);
                left >>= 1;
            }
        }
    }

   private:
    // Groups are cut where the destination is aligned, so a row's first may start before it.
    INLINE i64 first_column(const Span &span) const {
        return span.number * GROUP - (i64)((u64)span.start[DST] / Destination::UNIT % GROUP);
    }

    INLINE i64 dst_at(const Positions &row, i64 column) const {
        return row[DST] + column * dst.step(layout.step[DST]);
    }

    INLINE i64 src_at(const Positions &row, i64 column) const {
        return row[SRC] + column * src.step(layout.step[SRC]);
    }

    // Returns a bit for each of the thread's spans that is still to be written.
    template <class Operation>
    INLINE u32 write_whole_groups(u64 first, Operation operation) const {
        constexpr u32 ALL = (1u << UNROLL) - 1;
        if (GROUP == 1 && (DST_TYPE == ANY_TYPE || dst.is_packed())) return ALL;
        u32 left = 0;
        i64 to[UNROLL], from[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            const u64 index = first + turn * blockDim.x;
            const Span span = layout.span(origin, index);
            const i64 column = first_column(span);
            to[turn] = dst_at(span.start, column);
            from[turn] = src_at(span.start, column);
            const bool whole = column >= Source::OVERREAD && index < layout.spans &&
                               column <= layout.row_length - GROUP - Source::OVERREAD;
            if (!whole) left |= 1u << turn;
        }
        // All loads start before the first is needed: bandwidth depends on the bytes in flight.
        Group loaded[UNROLL];
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            if (!(left >> turn & 1)) loaded[turn] = src.load_group(from[turn], layout.step[SRC]);
        }
        UNROLLED for (int turn = 0; turn < UNROLL; ++turn) {
            if (left >> turn & 1) continue;
            Group result = {};
            UNROLLED for (int slot = 0; slot < GROUP; ++slot) {
                dst.put(result, slot, operation(src.get(loaded[turn], slot)));
            }
            dst.store_group(to[turn], result);
        }
        return left;
    }

    template <class Operation>
    INLINE void write_one_by_one(const Span &span, Operation operation) const {
        const i64 first = first_column(span), end = min(first + GROUP, layout.row_length);
        ROLLED for (i64 column = max(first, 0ll); column < end; ++column) {
            const u64 to = dst_at(span.start, column);
            i64 from = src_at(span.start, column);
            // Of two elements that share a byte, the first writes both: else their threads race.
            i64 partner_from = 0;
            const bool paired = dst.is_packed() && find_partner(span, column, to, partner_from);
            if (paired && to % 2) continue;
            Bits result;
            u32 previous = 0;
            ROLLED for (int turn = 0; turn <= paired; ++turn, from = partner_from) {
                if (turn) previous = result.low;
                result = operation(src.load(from));
            }
            if (!dst.is_packed()) {
                dst.store(to, result);
                continue;
            }
            u8 &byte = *global<u8>(to / 2);
            if (paired) byte = previous | result.low << 4;
            else byte = to % 2 ? (byte & 0x0F) | result.low << 4 : (byte & 0xF0) | result.low;
        }
    }

    // Whether the other nibble of the byte at `to` is in the view; if so, where its source is.
    // The walk is in the order of the destination's addresses, so it is the next or previous one.
    INLINE bool find_partner(const Span &span, i64 column, u64 to, i64 &from) const {
        const int direction = to % 2 ? -1 : 1;
        Positions row = span.start;
        column += direction;
        if (column < 0 || column == layout.row_length) {
            const u64 other_row = span.row + direction;  // wraps around before the first row
            if (other_row >= layout.spans_per_row.quotient(layout.spans)) return false;
            row = layout.row_start(origin, other_row);
            column -= direction * layout.row_length;
        }
        from = src_at(row, column);
        return (u64)dst_at(row, column) == (to ^ 1);
    }
};
