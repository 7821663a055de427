"""The CUDA kernels and their launches."""
