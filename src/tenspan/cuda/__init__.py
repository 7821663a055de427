"""CUDA off the hot path: streams, the timer, and compiling kernels."""
