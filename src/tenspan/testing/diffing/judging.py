"""Taking one pair of tensors through the stages: measure it, judge it, and look for a cause."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tenspan._core.handle import Handle
from tenspan.ops.comparison.report import Comparison, Index, unravel
from tenspan.ops.comparison.tolerances import EXACT
from tenspan.testing.diffing import hints
from tenspan.testing.diffing.errors import Errors, measure, shape_problem
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.rules import Rule


def judge_pair(
    name: str,
    actual_name: str,
    read_actual: Callable[[str], Handle],
    expected: Handle,
    rule: Rule,
    *,
    with_hint: bool,
) -> tuple[TensorDiff, Errors | None]:
    """The verdict, and the measurements behind it if the pair could be measured."""
    judge = rule.judge_for(name, expected)
    actual = read_actual(actual_name)
    described = TensorDiff(
        name,
        actual_name,
        expected_shape=expected.shape,
        actual_shape=actual.shape,
        expected_dtype=expected.dtype.name,
        actual_dtype=actual.dtype.name,
    )
    if problem := shape_problem(actual, expected):
        hint = hints.for_shapes(actual, expected) if with_hint else None
        return replace(described, problem=problem, hint=hint), None
    if not expected.size:
        return described, None

    errors = measure(actual, expected, rule.tolerance)
    judgement, tally = judge(errors), errors.tally
    whole = Comparison(tally, expected.shape, EXACT)
    needs_hint = with_hint and judgement.problem is not None
    tensor = replace(
        described,
        **judgement._asdict(),
        **errors.relative._asdict(),
        hint=hints.for_values(actual, expected, errors) if needs_hint else None,
        count=expected.size,
        worst_row_index=_row_index(int(errors.by_row.argmax()), expected.shape),
        worst_column_index=errors.worst_column.place,
        max_abs_error=whole.max_abs_error,
        max_abs_index=whole.max_abs_index,
        cosine=whole.cosine,
        nan_count=whole.nan_count,
        nonfinite_mismatches=tally.nonfinite_mismatches,
        mismatches=None if rule.tolerance is None else whole.mismatches,
        first_mismatches=tuple(whole.first_mismatches),
        token_errors=_token_errors(errors),
    )
    return tensor, errors


def _row_index(row: int, shape: Index) -> Index:
    """Rows run along the last axis that is longer than 1."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return unravel(row, shape[:-1])


def _token_errors(errors: Errors) -> np.ndarray:
    """Tokens lie along the second-last axis that is longer than 1."""
    lengths = [1, 1, *(length for length in errors.shape if length != 1)]
    by_row = np.where(errors.nonfinite_rows, np.nan, errors.by_row)
    by_token: np.ndarray = by_row.reshape(-1, lengths[-2]).max(0)
    return by_token
