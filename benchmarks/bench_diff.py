"""`diff` of two dumps in the page cache"""

import math
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open

import tenspan as ts
from benchmarks import limits
from benchmarks.harness import Ceiling, Race, featured
from benchmarks.memory import in_new_process, peak_growth
from tenspan.testing import diff

METRICS = ("rel_l2", "worst_row", "worst_column", "max_abs_error", "cosine")


def numpy_script(expected_path, actual_path):
    """As fast as NumPy goes: float32 throughout, and einsum in place of squared temporaries."""
    found = {}
    with safe_open(expected_path, "numpy") as expected, safe_open(actual_path, "numpy") as actual:
        for name in expected.offset_keys():
            e, a = (side.get_tensor(name).astype("f4", copy=False) for side in (expected, actual))
            e, a = e.reshape(-1, e.shape[-1]), a.reshape(-1, e.shape[-1])
            size_of_a = np.einsum("ij,ij->i", a, a).sum(dtype="f8")
            d = np.subtract(a, e, out=a)
            row_errors, rows = (np.einsum("ij,ij->i", x, x) for x in (d, e))
            column_errors, columns = (np.sqrt(np.einsum("ij,ij->j", x, x)) for x in (d, e))
            error, size = row_errors.sum(dtype="f8"), rows.sum(dtype="f8")
            found[name] = (
                math.sqrt(error / size),
                math.sqrt((row_errors / rows).max()),
                (column_errors / np.maximum(columns, np.median(columns))).max(),
                max(d.max(), -d.min()),
                (size_of_a + size - error) / 2 / math.sqrt(size_of_a * size),
            )
    return found


def write_dumps(folder, count, shape, dtype=np.float32, scale=1.0, fewer_rows=0):
    random = np.random.default_rng(0)
    expected = random.standard_normal(shape, np.float32)
    noise = 1 + 0.004 * random.standard_normal(shape, np.float32)
    paths = folder / "expected.safetensors", folder / "actual.safetensors"
    for path, values in zip(
        paths, (expected, (expected * noise * scale).astype(dtype)), strict=True
    ):
        ts.save(path, {f"h.{n}": values[(count - 1 - n) * fewer_rows :] for n in range(count)})
    return paths


def race(job, paths):
    def is_right(found):
        metrics = [[getattr(tensor, name) for name in METRICS] for tensor in found.tensors]
        return np.allclose(metrics, list(numpy_script(*paths).values()), rtol=1e-3)

    return Race(
        job,
        lambda: diff(*paths, precision="bfloat16"),
        "NumPy script",
        lambda: numpy_script(*paths),
        floor=None,
        check=is_right,
        nbytes=sum(path.stat().st_size for path in paths),
        limit=limits.HOST_READ,
    )


def peak_bytes(expected, actual):
    diff([[1.0, 2.0]], [[1.0, 3.0]], precision="bfloat16")  # This imports what diff loads late.
    return peak_growth(lambda: diff(expected, actual, precision="float32"))


def scratch(job, folder, count, shape, **options):
    def measure():
        peak = in_new_process(peak_bytes, *write_dumps(folder, count, shape, **options))
        return (peak - 2 * 4 * math.prod(shape)) / 2**20

    return Ceiling(f"memory beyond one pair, {job}", measure, 64, "MiB")


def rows():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = write_dumps(folder, 32, (2048, 4096))
        yield featured(race("1 GiB each: 32 × (2048, 4096) float32", paths))
        yield race(
            "bfloat16, all wrong: 16 × (1999, 4099)",
            write_dumps(folder, 16, (1999, 4099), ml_dtypes.bfloat16, scale=1.05),
        )
        yield featured(scratch("32 tensors of 32 sizes", folder, 32, (2048, 4096), fewer_rows=50))
        yield scratch("one of 2²⁴ columns", folder, 1, (4, 1 << 24))
