"""A user's program for mypy --strict, which also fails if an ignored line has no error."""

from typing import assert_type

import tenspan as ts
from tenspan import testing

t = ts.zeros((2, 3), ts.bfloat16)
assert_type(t, ts.Tensor)
assert_type(ts.empty(4), ts.Tensor)
assert_type(ts.asarray([1, 2]), ts.Tensor)
assert_type(ts.from_blob(t.ptr, 6, ts.bfloat16, owner=t), ts.Tensor)
assert_type(t[0].reshape(3).fill(1), ts.Tensor)
assert_type(t.shape, tuple[int, ...])
assert_type(t.dtype, ts.DType)
assert_type(t.device, ts.Device)
assert_type(t.to_numpy().ndim, int)
assert_type(ts.compare(t, t).mismatches, int)
assert_type(ts.get_num_threads(), int)
assert_type(testing.diff("a", "b"), testing.Diff)
assert_type(testing.verify(testing.Run.load("a"), testing.Run.load("b")), testing.Report)

ts.empty(4, colour="red")  # type: ignore[call-arg]
ts.set_num_threads("two")  # type: ignore[arg-type]
t.no_such_method()  # type: ignore[attr-defined]
