// What the kernels would otherwise take from headers, which NVRTC does not have.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Starts the definition of an entry point. RESIDENT_BLOCKS, where the planner gives it, limits the
// registers so that this many blocks fit on a multiprocessor. NVRTC 12.8 and 12.9 crash when a
// kernel for sm_12x exceeds its limit, so there every kernel may use all the registers.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDA_ARCH__ >= 1200
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#elif defined(RESIDENT_BLOCKS)
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#endif

// Lets a kernel index its arguments in place, instead of copying them to each thread's stack.
#define ARGUMENTS const __grid_constant__

#define INFINITE __uint_as_float(0x7F800000u)
#define NOT_A_NUMBER __uint_as_float(0x7FC00000u)

template <bool CONDITION, class Then, class Otherwise>
struct Choose {
    typedef Then Type;
};
template <class Then, class Otherwise>
struct Choose<false, Then, Otherwise> {
    typedef Otherwise Type;
};

// Not __cvta_global_to_generic, with which NVRTC 12.8 and 13.0 never finish compiling some kernels.
template <class T>
INLINE T *global(u64 address) {
    return reinterpret_cast<T *>(address);
}

INLINE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// 2^x to two units in the last place; results below 2^-126 are 0.
INLINE float rough_exp2(float x) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(x));
    return value;
}

INLINE double power_of_two(int exponent) {
    return exponent < -1022 ? 0 : __longlong_as_double((i64)(exponent + 1023) << 52);
}

// Starts fetching into the L2 cache, without holding a register for the result.
INLINE void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
