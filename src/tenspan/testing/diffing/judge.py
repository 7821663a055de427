"""The verdict on one pair of tensors."""

import operator

from tenspan._core.handle import Handle
from tenspan.ops.comparison.elements import tally_elements
from tenspan.ops.comparison.report import Comparison, unravel
from tenspan.ops.comparison.tolerances import EXACT
from tenspan.ops.tally import Tally
from tenspan.testing.diffing import hints
from tenspan.testing.diffing.blocks import without_unit_axes
from tenspan.testing.diffing.limits import Figures
from tenspan.testing.diffing.margins import Margins, Squared
from tenspan.testing.diffing.result import LABELS, Index, TensorDiff, percent
from tenspan.testing.diffing.standard import Standard


def judge(
    name: str,
    actual_name: str,
    actual: Handle,
    expected: Handle,
    squared: Squared | None,
    standard: Standard,
    *,
    with_hint: bool,
) -> TensorDiff:
    shape, actual_shape = expected.shape, actual.shape
    dtype, actual_dtype = expected.dtype, actual.dtype
    described = shape, actual_shape, dtype.name, actual_dtype.name
    if shape != actual_shape or 1 in shape or not shape:
        actual, expected = without_unit_axes(actual), without_unit_axes(expected)
        if actual.shape != expected.shape:
            hint = hints.for_shapes(actual, expected) if with_hint else None
            cause = f"shape {actual_shape}, expected {shape}"
            return TensorDiff(name, actual_name, cause, hint, *described)
    if not (count := expected.size):
        return TensorDiff(name, actual_name, None, None, *described)

    tolerance = standard.tolerance
    judged = tolerance and tally_elements(actual, expected, tolerance, False, None)
    margins = Margins(actual, expected, judged, squared)
    tally, row, column = margins.tally, margins.row, margins.column
    whole = Comparison(tally, shape, tolerance or EXACT)
    rel_l2 = whole.rel_l2 if tolerance else max(whole.rel_l2, margins.look_beside_masks())
    allowed = standard.limits_for(actual_dtype, dtype)
    problem = _nonfinite_problem(tally) or _problem(
        whole, (rel_l2, row.ratio, column.ratio), allowed
    )
    can_hint = with_hint and problem and not tally.nonfinite_mismatches
    return TensorDiff._with(
        {
            "name": name,
            "actual_name": actual_name,
            "problem": problem,
            "hint": hints.for_values(actual, expected, margins) if can_hint else None,
            "expected_shape": shape,
            "actual_shape": actual_shape,
            "expected_dtype": dtype.name,
            "actual_dtype": actual_dtype.name,
            "count": count,
            "rel_l2": rel_l2,
            "worst_row": row.ratio,
            "worst_row_index": _row_index(row.place, shape),
            "worst_column": column.ratio,
            "worst_column_index": column.place,
            "limits": allowed,
            "max_abs_error": tally.max_abs_error,
            "max_abs_index": whole.max_abs_index,
            "cosine": whole.cosine,
            "nan_count": tally.nan_pairs,
            "nonfinite_mismatches": tally.nonfinite_mismatches,
            "mismatches": None if tolerance is None else tally.mismatches,
            "first_mismatches": tuple(whole.first_mismatches) if tally.first_mismatches else (),
            "_expected_norm": tally.expected_norm,
            "_tokens": row.tokens,
            "_by_token": row.by_token,
        }
    )


def _row_index(row: int, shape: Index) -> Index:
    """Rows run along the last axis that is longer than 1."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return unravel(row, shape[:-1])


def _nonfinite_problem(tally: Tally) -> str | None:
    if tally.nan_pairs:
        both = f", {tally.both_nan_pairs:,} on both sides" if tally.both_nan_pairs else ""
        return f"NaN in {tally.nan_pairs:,} of its elements{both}"
    if tally.nonfinite_mismatches:
        return f"an infinity that does not match in {tally.nonfinite_mismatches:,} of its elements"
    return None


def _problem(whole: Comparison, figures: tuple[float, ...], allowed: Figures | None) -> str | None:
    if allowed is None:
        outside = f"{whole.mismatches:,} of {whole.count:,} elements are outside the tolerance"
        return outside if whole.mismatches else None
    if not any(allowed):
        return "not exactly equal" if whole.max_abs_error else None
    if all(map(operator.le, figures, allowed)):
        return None
    found = Figures(*figures)
    name = found._beyond(allowed)[0]
    figure, limit = percent(getattr(found, name)), percent(getattr(allowed, name))
    return f"{LABELS[name]} is {figure}, over its limit of {limit}"
