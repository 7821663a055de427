"""The CPU kernels: one C source, built for each SIMD target."""
