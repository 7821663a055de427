"""The verdict on one pair of tensors."""

from tenspan._core.handle import Handle
from tenspan.ops.compare import tally_elements
from tenspan.ops.report import Comparison
from tenspan.ops.tally import Tally
from tenspan.ops.tolerances import EXACT
from tenspan.testing.dumps import hints
from tenspan.testing.dumps.blocks import without_unit_axes
from tenspan.testing.dumps.limits import Figures
from tenspan.testing.dumps.margins import Margins
from tenspan.testing.dumps.result import LABELS, Index, TensorDiff, percent
from tenspan.testing.dumps.standard import Standard


def judge(
    name: str,
    actual_name: str,
    actual: Handle,
    expected: Handle,
    standard: Standard,
    *,
    with_hint: bool,
) -> TensorDiff:
    shape, actual_shape = expected.shape, actual.shape
    described = shape, actual_shape, expected.dtype.name, actual.dtype.name
    actual, expected = without_unit_axes(actual), without_unit_axes(expected)
    if actual.shape != expected.shape:
        hint = hints.for_shapes(actual, expected) if with_hint else None
        cause = f"shape {actual_shape}, expected {shape}"
        return TensorDiff(name, actual_name, cause, hint, *described)
    if expected.size == 0:
        return TensorDiff(name, actual_name, None, None, *described)

    tolerance = standard.tolerance
    judged = tolerance and tally_elements(actual, expected, tolerance, False, None)
    margins = Margins(actual, expected, judged)
    tally = margins.tally
    whole = Comparison(tally, shape, tolerance or EXACT)
    rel_l2 = whole.rel_l2 if tolerance else max(whole.rel_l2, margins.look_beside_masks())
    figures = Figures(rel_l2, margins.row.ratio, margins.column.ratio)
    allowed = standard.limits_for(actual.dtype, expected.dtype)
    problem = _nonfinite_problem(tally) or _problem(whole, figures, allowed)
    can_hint = with_hint and problem and not tally.nonfinite_mismatches
    return TensorDiff(
        name,
        actual_name,
        problem,
        hints.for_values(actual, expected, margins) if can_hint else None,
        *described,
        count=whole.count,
        rel_l2=figures.rel_l2,
        worst_row=figures.worst_row,
        worst_row_index=_row_index(margins.row.place, shape),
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


def _row_index(row: int, shape: Index) -> Index:
    """Rows run along the last axis that is longer than 1."""
    outer = list(shape)
    while outer and outer.pop() == 1:
        pass
    for axis in reversed(range(len(outer))):
        row, outer[axis] = divmod(row, outer[axis])
    return tuple(outer)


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
    for name in figures._beyond(allowed):
        figure, limit = percent(getattr(figures, name)), percent(getattr(allowed, name))
        return f"{LABELS[name]} is {figure}, over its limit of {limit}"
    return None
