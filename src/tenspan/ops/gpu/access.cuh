// Loading and storing elements, singly or in groups of up to 16 bytes.
#include "formats.cuh"

// How the elements of a group lie in memory. layout.py decides.
enum : int {
    STRIDED,  // anywhere
    SHIFTED,  // side by side
    ALIGNED,  // side by side, from a multiple of the group's size
};

INLINE Bits load_aligned(u64 address, int bytes) {
    if (bytes == 1) return {*global<const u8>(address), 0};
    if (bytes == 2) return {*global<const u16>(address), 0};
    if (bytes == 4) return {*global<const u32>(address), 0};
    if (bytes == 8) return {*global<const u64>(address), 0};
    const uint4 words = *global<const uint4>(address);
    return {words.x | (u64)words.y << 32, words.z | (u64)words.w << 32};
}

INLINE void store_aligned(u64 address, int bytes, Bits bits) {
    if (bytes == 1) *global<u8>(address) = bits.low;
    else if (bytes == 2) *global<u16>(address) = bits.low;
    else if (bytes == 4) *global<u32>(address) = bits.low;
    else if (bytes == 8) *global<u64>(address) = bits.low;
    else *global<uint4>(address) = make_uint4(bits.low, bits.low >> 32, bits.high, bits.high >> 32);
}

// Elements packed as they are in memory. With constant slots it stays in registers.
struct Group {
    u32 word[4];

    static INLINE Group of(Bits bits) {
        return {{(u32)bits.low, (u32)(bits.low >> 32), (u32)bits.high, (u32)(bits.high >> 32)}};
    }

    INLINE u64 pair(int first) const { return word[first] | (u64)word[first + 1] << 32; }
    INLINE Bits bits() const { return {pair(0), pair(2)}; }

    template <int WIDTH>
    INLINE Bits get(int slot) const {
        if constexpr (WIDTH == 128) return bits();
        else if constexpr (WIDTH == 64) return {pair(2 * slot), 0};
        else return {word[slot * WIDTH / 32] >> slot * WIDTH % 32 & ~0u >> (32 - WIDTH), 0};
    }

    // The slot must hold zeros.
    template <int WIDTH>
    INLINE void put(int slot, Bits element) {
        if constexpr (WIDTH >= 64) {
            const Group words = of(element);
            constexpr int WORDS = WIDTH / 32;
            UNROLLED for (int i = 0; i < WORDS; ++i) word[slot * WORDS + i] = words.word[i];
        } else {
            word[slot * WIDTH / 32] |= (u32)element.low << slot * WIDTH % 32;
        }
    }
};

// BYTES bytes that begin `skipped` bits after the aligned `address`, cut from two aligned loads.
template <int BYTES>
INLINE Group load_shifted(u64 address, u32 skipped) {
    const Bits first = load_aligned(address, BYTES), second = load_aligned(address + BYTES, BYTES);
    if constexpr (BYTES < 4) {
        return {{(u32)(first.low | second.low << 8 * BYTES) >> skipped}};
    } else {
        constexpr int WORDS = BYTES / 4;
        u32 word[2 * WORDS];
        UNROLLED for (int i = 0; i < WORDS; ++i) {
            word[i] = Group::of(first).word[i];
            word[WORDS + i] = Group::of(second).word[i];
        }
        // Selecting, unlike indexing by `skipped`, keeps the words in registers.
        UNROLLED for (int by = WORDS / 2; by > 0; by /= 2) {
            UNROLLED for (int i = 0; i < WORDS + by; ++i) {
                word[i] = skipped & 32 * by ? word[i + by] : word[i];
            }
        }
        Group group = {};
        UNROLLED for (int i = 0; i < WORDS; ++i) {
            group.word[i] = __funnelshift_r(word[i], word[i + 1], skipped);
        }
        return group;
    }
}

// One tensor's elements, taken SIZE at a time. With ANY_TYPE, SIZE is 1, the dtype is given at run
// time, and elements may have any address; otherwise each lies on a multiple of its own size.
template <int TYPE, int ACCESS, int SIZE>
struct Operand {
    static constexpr int WIDTH = TYPE == ANY_TYPE ? 128 : bits_of(TYPE);
    static constexpr int BYTES = SIZE * WIDTH / 8;
    static constexpr int UNIT = WIDTH == 4 ? 1 : WIDTH / 8;  // an element's size, in positions
    // A shifted load touches up to a group's length on either side, which must be in the row.
    static constexpr int OVERREAD = ACCESS == SHIFTED ? SIZE : 0;

    int given_type;

    INLINE int type() const { return TYPE == ANY_TYPE ? given_type : TYPE; }
    INLINE bool is_packed() const { return bits_of(type()) == 4; }
    INLINE i64 step(i64 given_step) const { return ACCESS == STRIDED ? given_step : UNIT; }
    static INLINE u64 address(u64 position) { return WIDTH == 4 ? position / 2 : position; }

    static INLINE bool is_aligned(u64 position, int bytes) {
        return TYPE != ANY_TYPE || (position & (bytes - 1)) == 0;
    }

    INLINE Bits load(u64 position) const {
        if (is_packed()) return {load_aligned(position / 2, 1).low >> position % 2 * 4 & 0xF, 0};
        const int bytes = bits_of(type()) / 8;
        if (is_aligned(position, bytes)) return load_aligned(position, bytes);
        Bits bits = {};
        ROLLED for (int i = bytes - 1; i >= 0; --i) {
            const u8 byte = *global<const u8>(position + i);
            bits = {bits.low << 8 | byte, bits.high << 8 | bits.low >> 56};
        }
        return bits;
    }

    // Not for 4-bit dtypes, whose bytes are shared.
    INLINE void store(u64 position, Bits bits) const {
        const int bytes = bits_of(type()) / 8;
        if (is_aligned(position, bytes)) return store_aligned(position, bytes, bits);
        ROLLED for (int i = 0; i < bytes; ++i) {
            *global<u8>(position + i) = bits.low;
            bits = {bits.low >> 8 | bits.high << 56, bits.high >> 8};
        }
    }

    // The first `count` elements of a group, one by one. The other slots hold zeros.
    INLINE Group gather(u64 position, i64 given_step, int count) const {
        Group group = {};
        UNROLLED for (int slot = 0; slot < SIZE; ++slot) {
            if (slot < count) put(group, slot, load(position + slot * step(given_step)));
        }
        return group;
    }

    INLINE Group load_group(u64 position, i64 given_step) const {
        if constexpr (ACCESS == STRIDED) {
            return gather(position, given_step, SIZE);
        } else if constexpr (ACCESS == ALIGNED) {
            return Group::of(load_aligned(address(position), BYTES));
        } else {
            const u32 offset = position % (SIZE * UNIT);
            return load_shifted<BYTES>(address(position - offset), offset * (WIDTH / UNIT));
        }
    }

    INLINE void prefetch_from_row(i64 row, i64 column) const {
        if (ACCESS != STRIDED) prefetch(address(row + column * UNIT));
    }

    // The group is ALIGNED, or a single element.
    INLINE void store_group(u64 position, const Group &group) const {
        if constexpr (SIZE == 1) store(position, get(group, 0));
        else store_aligned(address(position), BYTES, group.bits());
    }

    static INLINE Bits get(const Group &group, int slot) { return group.get<WIDTH>(slot); }
    static INLINE void put(Group &group, int slot, Bits bits) { group.put<WIDTH>(slot, bits); }
};
