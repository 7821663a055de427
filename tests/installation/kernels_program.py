"""Runs each CPU kernel once, on enough elements for its threads and vector loops."""

import ml_dtypes
import numpy as np

import tenspan as ts
from tenspan.ops.cpu.kernels import simd_target

values = np.random.default_rng(0).standard_normal((64, 4099), np.float32)
t = ts.asarray(values)

for dtype in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float64):
    cast = t.astype(dtype)
    assert cast.to_numpy().tobytes() == values.astype(dtype).tobytes()
assert np.array_equal(ts.asarray(values.T).contiguous().to_numpy(), values.T)
assert np.array_equal(ts.pow(t, 2).to_numpy(), values * values)
assert np.all(ts.full(t.shape, 3, "int16").to_numpy() == 3)

changed = values.copy()
changed[::2, 7] += 1
assert ts.compare(changed, t).mismatches == 32
assert ts.compare_logits(values.copy(), t)
assert not ts.compare_logits(changed, t)
print(f"the {simd_target()} kernels agree with NumPy")
