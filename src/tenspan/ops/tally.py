"""What the CPU and CUDA comparison kernels both report."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

LISTED_MISMATCHES = 10


class Tally:
    """Raw metrics of one pass. Indices are flat, in row-major order of the compared shape."""

    # Not a dataclass: `import tenspan` cannot spare the time to import and apply that decorator.
    def __init__(
        self,
        mismatches: int = 0,
        nan_pairs: int = 0,  # a NaN on either side
        both_nan_pairs: int = 0,
        nonfinite_mismatches: int = 0,  # mismatches with a NaN or an infinity on either side
        first_mismatches: Sequence[int] = (),  # ascending
        # The rest is over the pairs that are finite on both sides.
        max_abs_error: float = 0.0,
        max_abs_index: int = -1,  # the first pair that has it; -1 if no pair is finite
        max_rel_error: float = 0.0,  # zero references are skipped
        passing_atol: float = 0.0,  # max(|a − e| − rtol·|e|, 0), rounded up so that it does pass
        error_norm: float = 0.0,  # ‖a − e‖
        actual_norm: float = 0.0,
        expected_norm: float = 0.0,
        cosine: float = 0.0,  # 0 if either norm is 0
    ) -> None:
        self.mismatches = mismatches
        self.nan_pairs = nan_pairs
        self.both_nan_pairs = both_nan_pairs
        self.nonfinite_mismatches = nonfinite_mismatches
        self.first_mismatches = first_mismatches
        self.max_abs_error = max_abs_error
        self.max_abs_index = max_abs_index
        self.max_rel_error = max_rel_error
        self.passing_atol = passing_atol
        self.error_norm = error_norm
        self.actual_norm = actual_norm
        self.expected_norm = expected_norm
        self.cosine = cosine


def merge(parts: Iterable[tuple[Tally, Callable[[int], int]]]) -> Tally:
    """The tally of a whole, from those of its disjoint parts, in any order.

    Each comes with a rising function from the part's flat indices to the whole's.
    """
    whole = Tally()
    for part, place in parts:
        whole.mismatches += part.mismatches
        whole.nan_pairs += part.nan_pairs
        whole.both_nan_pairs += part.both_nan_pairs
        whole.nonfinite_mismatches += part.nonfinite_mismatches
        listed = [*whole.first_mismatches, *map(place, part.first_mismatches)]
        whole.first_mismatches = sorted(listed)[:LISTED_MISMATCHES]
        if part.max_abs_index >= 0:
            _merge_errors(whole, part, place(part.max_abs_index))
            _merge_norms(whole, part)
    return whole


def _merge_errors(whole: Tally, part: Tally, index: int) -> None:
    is_worse = (part.max_abs_error, -index) > (whole.max_abs_error, -whole.max_abs_index)
    if whole.max_abs_index < 0 or is_worse:
        whole.max_abs_error, whole.max_abs_index = part.max_abs_error, index
    whole.max_rel_error = max(whole.max_rel_error, part.max_rel_error)
    whole.passing_atol = max(whole.passing_atol, part.passing_atol)


def _merge_norms(whole: Tally, part: Tally) -> None:
    # Through hypot and ratios, since a product of two norms may overflow or underflow.
    actual = math.hypot(whole.actual_norm, part.actual_norm)
    expected = math.hypot(whole.expected_norm, part.expected_norm)
    if actual and expected:
        whole.cosine = sum(
            t.cosine * (t.actual_norm / actual) * (t.expected_norm / expected)
            for t in (whole, part)
        )
    whole.actual_norm, whole.expected_norm = actual, expected
    whole.error_norm = math.hypot(whole.error_norm, part.error_norm)


# One record for each row of logits. A token is live if it is finite on both sides.
ROW_METRICS = np.dtype(
    [
        ("kl", "f8"),  # NaN if `invalid`, or if either side masks every token
        ("actual_top", "i8"),  # the first column that holds the maximum
        ("expected_top", "i8"),
        ("masked_one_side", "i8"),  # -inf on exactly one side
        ("actual_max", "f8"),  # NaNs aside
        ("expected_max", "f8"),
        ("covariance", "f8"),  # Σ (a − mean a)(e − mean e) over live tokens
        ("variance", "f8"),  # Σ (e − mean e)² over live tokens
        ("mismatches", "i8"),  # by the elementwise tolerance
        ("invalid", "i8"),  # NaN or +inf on either side
    ]
)
# All that a report needs. Where rows are short, a GPU takes longer to send records than to judge.
BRIEF_ROW_METRICS = np.dtype(ROW_METRICS.descr[:4])
