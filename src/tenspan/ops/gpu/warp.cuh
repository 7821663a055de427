// Sharing values among the 32 lanes of a warp. Every lane must make the same calls.
#include "intrinsics.cuh"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;

INLINE int lane() { return threadIdx.x % LANES; }
INLINE u64 warp_in_grid() { return (u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES; }
INLINE u64 warps_in_grid() { return (u64)gridDim.x * (THREADS / LANES); }
INLINE bool any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }

// Folds all lanes' values with `combine(mine, other)`, in a fixed order, and gives each the result.
template <class T, class Combine>
INLINE T across_lanes(T value, Combine combine) {
    ROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        u32 word[sizeof(T) / 4];
        memcpy(word, &value, sizeof(T));
        UNROLLED for (u32 i = 0; i < sizeof(T) / 4; ++i) {
            word[i] = __shfl_xor_sync(ALL_LANES, word[i], distance);
        }
        T other;
        memcpy(&other, word, sizeof(T));
        value = combine(value, other);
    }
    return value;
}

template <class T>
INLINE T merged_across_lanes(T value) {
    return across_lanes(value, [](T mine, const T &other) {
        mine.merge(other);
        return mine;
    });
}
