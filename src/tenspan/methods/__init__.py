"""The calls of `Tensor` that are compiled, so that small tensors cost little."""
