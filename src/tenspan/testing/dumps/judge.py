"""The verdict on one pair of tensors."""

import functools
from dataclasses import dataclass

import numpy as np

from tenspan._core.dtype import DType
from tenspan._core.handle import Handle
from tenspan.ops.compare import tally_elements
from tenspan.ops.report import Comparison
from tenspan.ops.tally import Tally
from tenspan.ops.tolerances import EXACT, Tolerance
from tenspan.testing.dumps import hints, limits
from tenspan.testing.dumps.blocks import without_unit_axes
from tenspan.testing.dumps.limits import Figures
from tenspan.testing.dumps.margins import Margins
from tenspan.testing.dumps.result import LABELS, TensorDiff, percent


@dataclass(frozen=True, slots=True)
class Standard:
    """What a pair is held to: the first of three that is given, or else its coarser dtype."""

    tolerance: Tolerance | None = None
    honest: Figures | None = None
    precision: DType | None = None
    slack: float = 1  # multiplies the limits of all but a tolerance

    def limits_for(self, actual: DType, expected: DType) -> Figures | None:
        if self.tolerance is not None:
            return None
        stored = limits.coarser(actual, expected)
        if self.honest is not None:
            return limits.for_baseline(self.honest, stored, self.slack)
        # Token ids and masks carry no rounding, whatever the engine computes in.
        is_rounded = all(dtype._category in ("float", "complex") for dtype in (actual, expected))
        precision = self.precision if self.precision and is_rounded else stored
        return limits.for_precision(precision, self.slack)


def judge(
    name: str,
    actual_name: str,
    actual: Handle,
    expected: Handle,
    standard: Standard,
    *,
    with_hint: bool,
) -> TensorDiff:
    verdict = functools.partial(
        TensorDiff,
        name,
        actual_name,
        expected_shape=expected.shape,
        actual_shape=actual.shape,
        expected_dtype=expected.dtype.name,
        actual_dtype=actual.dtype.name,
    )
    shape, actual_shape = expected.shape, actual.shape
    actual, expected = without_unit_axes(actual), without_unit_axes(expected)
    if actual.shape != expected.shape:
        hint = hints.for_shapes(actual, expected) if with_hint else None
        return verdict(problem=f"shape {actual_shape}, expected {shape}", hint=hint)
    if expected.size == 0:
        return verdict()

    tolerance = standard.tolerance
    if tolerance is None:
        tally = hints.norms(actual, expected)
    else:
        tally = tally_elements(actual, expected, tolerance, False, None)
    whole = Comparison(tally, shape, tolerance or EXACT)
    margins = Margins(actual, expected, tally)
    figures = Figures(whole.rel_l2, margins.row.ratio, margins.column.ratio)
    allowed = standard.limits_for(actual.dtype, expected.dtype)
    problem = _nonfinite_problem(tally) or _problem(whole, figures, allowed)
    can_hint = with_hint and problem and not tally.nonfinite_mismatches
    first_of_row = np.unravel_index(margins.row.place * expected.shape[-1], shape)
    row_axes = max((axis for axis, length in enumerate(shape) if length != 1), default=0)
    return verdict(
        problem=problem,
        hint=hints.for_values(actual, expected, tally, margins) if can_hint else None,
        count=whole.count,
        rel_l2=figures.rel_l2,
        worst_row=figures.worst_row,
        worst_row_index=tuple(map(int, first_of_row[:row_axes])),
        worst_column=figures.worst_column,
        worst_column_index=margins.column.place,
        limits=allowed,
        max_abs_error=whole.max_abs_error,
        max_abs_index=whole.max_abs_index,
        cosine=whole.cosine,
        nan_count=whole.nan_count,
        nonfinite_mismatches=tally.nonfinite_mismatches,
        mismatches=None if tolerance is None else whole.mismatches,
        first_mismatches=tuple(whole.first_mismatches),
        _expected_norm=tally.expected_norm,
        _tokens=margins.tokens,
        _by_token=margins.by_token,
    )


def _nonfinite_problem(tally: Tally) -> str | None:
    if tally.nan_pairs:
        both = f", {tally.both_nan_pairs:,} on both sides" if tally.both_nan_pairs else ""
        return f"NaN in {tally.nan_pairs:,} of its elements{both}"
    if tally.nonfinite_mismatches:
        return f"an infinity that does not match in {tally.nonfinite_mismatches:,} of its elements"
    return None


def _problem(whole: Comparison, figures: Figures, allowed: Figures | None) -> str | None:
    if allowed is None:
        outside = f"{whole.mismatches:,} of {whole.count:,} elements are outside the tolerance"
        return outside if whole.mismatches else None
    if not any(allowed):
        return "not exactly equal" if whole.max_abs_error else None
    for name in figures.beyond(allowed):
        figure, limit = percent(getattr(figures, name)), percent(getattr(allowed, name))
        return f"{LABELS[name]} is {figure}, over its limit of {limit}"
    return None
