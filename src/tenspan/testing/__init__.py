"""Checking an inference engine against a reference."""

from tenspan.testing.dumps.compare import diff
from tenspan.testing.dumps.result import Diff, TensorDiff
from tenspan.testing.dumps.trace import Trace

__all__ = ["Diff", "TensorDiff", "Trace", "diff"]
