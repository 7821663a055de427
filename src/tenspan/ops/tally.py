"""What the CPU and CUDA comparison kernels both report."""

from dataclasses import dataclass, field

import numpy as np

LISTED_MISMATCHES = 10


@dataclass(slots=True)
class Tally:
    """Raw figures of one pass. Indices are flat, in row-major order of the compared shape."""

    mismatches: int = 0
    nan_pairs: int = 0  # a NaN on either side
    both_nan_pairs: int = 0
    nonfinite_mismatches: int = 0  # mismatches with a NaN or an infinity on either side
    first_mismatches: list[int] = field(default_factory=list)  # ascending

    # The rest is over the pairs that are finite on both sides.
    max_abs_error: float = 0.0
    max_abs_index: int = -1  # the first pair that has it; -1 if no pair is finite
    max_rel_error: float = 0.0  # zero references are skipped
    passing_atol: float = 0.0  # max(|a − e| − rtol·|e|, 0), rounded up so that it does pass
    error_norm: float = 0.0  # ‖a − e‖
    actual_norm: float = 0.0
    expected_norm: float = 0.0
    cosine: float = 0.0  # 0 if either norm is 0


# One record for each row of logits. A token is live if it is finite on both sides.
ROW_FIGURES = np.dtype(
    [
        ("kl", "f8"),  # NaN if `invalid`, or if either side masks every token
        ("actual_max", "f8"),  # NaNs aside
        ("expected_max", "f8"),
        ("covariance", "f8"),  # Σ (a − mean a)(e − mean e) over live tokens
        ("variance", "f8"),  # Σ (e − mean e)² over live tokens
        ("actual_top", "i8"),  # the first column that holds the maximum
        ("expected_top", "i8"),
        ("mismatches", "i8"),  # by the elementwise tolerance
        ("masked_one_side", "i8"),  # -inf on exactly one side
        ("invalid", "i8"),  # NaN or +inf on either side
    ]
)
