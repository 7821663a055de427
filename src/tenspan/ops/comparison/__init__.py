"""Comparing two tensors, element by element or as logits, and reporting the result."""
