"""Operations on tensors, each with a CPU and a CUDA kernel."""
