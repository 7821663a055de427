"""Taking one pair of tensors through the stages: measure it, judge it, and look for a cause."""

from dataclasses import replace
from typing import NamedTuple

from tenspan._core.handle import Handle
from tenspan.ops.comparison.report import Comparison, Index, unravel
from tenspan.ops.comparison.tolerances import EXACT, Tolerance
from tenspan.testing.diffing import hints
from tenspan.testing.diffing.errors import Errors, measure, shape_problem
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.names import names_tokens
from tenspan.testing.diffing.rules import Judge
from tenspan.testing.diffing.tiles import array_tiles, without_unit_axes


class Pair(NamedTuple):
    """Two tensors with their verdict, and the measurements behind it if they could be measured."""

    tensor: TensorDiff
    errors: Errors | None
    actual: Handle
    expected: Handle

    def hinted(self) -> TensorDiff:
        """The verdict, with the likeliest cause of any problem."""
        if self.tensor.ok:
            return self.tensor
        if self.errors is None:
            fit = hints.for_shapes(self.actual, self.expected)
        else:
            fit = hints.for_values(self.actual, self.expected, self.errors)
        return replace(self.tensor, hint=fit and fit.hint)


def judge_pair(
    name: str,
    actual_name: str,
    actual: Handle,
    expected: Handle,
    judge: Judge,
    tolerance: Tolerance | None = None,
    *,
    extremes: bool = True,
) -> Pair:
    described = TensorDiff(
        name,
        actual_name,
        expected_shape=expected.shape,
        actual_shape=actual.shape,
        expected_dtype=expected.dtype.name,
        actual_dtype=actual.dtype.name,
    )
    problem = shape_problem(actual, expected)
    if problem or not expected.size:
        return Pair(replace(described, problem=problem), None, actual, expected)

    # Extremes are costly, and add nothing where the norms already fail.
    errors = measure(
        actual, expected, tolerance, lambda norms: extremes and judge(norms).problem is None
    )
    whole = Comparison(errors.tally, expected.shape, EXACT)
    tensor = replace(
        described,
        **judge(errors)._asdict(),
        **errors.relative._asdict(),
        count=expected.size,
        worst_row_index=_row_index(int(errors.by_row.argmax()), expected.shape),
        worst_column_index=errors.worst_column.place,
        max_abs_error=whole.max_abs_error,
        max_abs_index=whole.max_abs_index,
        cosine=whole.cosine,
        nan_count=whole.nan_count,
        nonfinite_mismatches=errors.tally.nonfinite_mismatches,
        mismatches=None if tolerance is None else whole.mismatches,
        first_mismatches=tuple(whole.first_mismatches),
        token_errors=errors.by_sequence.max(0),
    )
    return Pair(tensor, errors, actual, expected)


def has_other_ids(pair: Pair) -> bool:
    """Whether tokens differ that a dump stores as floats, whose limits would hide that."""
    if not names_tokens(pair.tensor.name) or (pair.tensor.max_abs_error or 0.0) < 1:
        return False
    expected = without_unit_axes(pair.expected)
    return all((e.real % 1 == 0).all() for _, _, e in array_tiles(expected, expected))


def _row_index(row: int, shape: Index) -> Index:
    """Rows run along the last axis that is longer than 1."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return unravel(row, shape[:-1])
