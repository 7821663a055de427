"""Comparing two tensors element by element, where they live."""

from tenspan._core.handle import Handle
from tenspan._core.ordering import host_access, stream_for
from tenspan.ops.comparison.fetching import readable_pieces
from tenspan.ops.comparison.report import Comparison
from tenspan.ops.comparison.tolerances import Tolerance, choose_tolerance
from tenspan.ops.cpu import kernels
from tenspan.ops.placement import runs_on_gpu
from tenspan.ops.tally import Tally, merge


def compare(
    actual: Handle,
    expected: Handle,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
    allow_empty: bool = False,
    stream: object = None,
) -> Comparison:
    """Judge |actual − expected| ≤ atol + rtol·|expected| for every element, in one pass."""
    shape = actual.shape
    if shape != expected.shape:
        raise ValueError(
            f"cannot compare shape {shape} with shape {expected.shape}: nothing is broadcast, "
            "so reshape, slice or broadcast_to one of them first"
        )
    tolerance = choose_tolerance(actual.dtype, expected.dtype, atol, rtol)
    equal_nan = bool(equal_nan)
    tally = tally_elements(actual, expected, tolerance, equal_nan, stream)
    return Comparison(tally, shape, tolerance, equal_nan, bool(allow_empty))


def tally_elements(
    actual: Handle, expected: Handle, tolerance: Tolerance, equal_nan: bool, stream: object
) -> Tally:
    """The raw sums of two tensors of one shape."""
    if actual.size == 0:
        return Tally()
    atol, rtol = tolerance.atol, tolerance.finite_rtol
    if not runs_on_gpu(actual, expected):
        host_access(actual)
        host_access(expected)
        return kernels.compare(actual, expected, atol, rtol, equal_nan)

    from tenspan.ops.gpu import compare as gpu

    queue = stream_for(stream, actual, expected)
    return merge(
        (gpu.compare(piece.actual, piece.expected, atol, rtol, equal_nan, queue), piece.place)
        for piece in readable_pieces(actual, expected, queue)
    )
