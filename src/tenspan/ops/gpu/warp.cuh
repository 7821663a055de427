// Sharing values among the 32 lanes of a warp. Every lane must make the same calls.
#include "intrinsics.cuh"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;
constexpr int WARPS = THREADS / LANES;

INLINE int lane() { return threadIdx.x % LANES; }
INLINE u64 warps_in_grid() { return (u64)gridDim.x * WARPS; }
INLINE bool any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }

// The shuffle shows the compiler that the lanes agree, so it keeps one copy of all that follows.
INLINE u64 warp_in_grid() {
    return (u64)blockIdx.x * WARPS + __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0);
}

// The value of the lane whose number differs in the bits of `distance`.
template <class T>
INLINE T from_lane_across(T value, int distance) {
    u32 word[sizeof(T) / 4];
    memcpy(word, &value, sizeof(T));
    UNROLLED for (u32 i = 0; i < sizeof(T) / 4; ++i) {
        word[i] = __shfl_xor_sync(ALL_LANES, word[i], distance);
    }
    memcpy(&value, word, sizeof(T));
    return value;
}

// Folds all lanes' numbers with `combine(mine, other)`, in a fixed order. Each gets the result.
template <class T, class Combine>
INLINE T across_lanes(T value, Combine combine) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        value = combine(value, from_lane_across(value, distance));
    }
    return value;
}

// The same for a struct with `merge`, among at least the first `lanes` lanes.
template <class T>
INLINE T merged_across_lanes(T value, int lanes = LANES) {
    ROLLED for (int distance = 1; distance < lanes; distance *= 2) {
        value.merge(from_lane_across(value, distance));
    }
    return value;
}
