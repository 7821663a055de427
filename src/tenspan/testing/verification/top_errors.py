"""Measuring one output's `top_log_probs`, in the terms that logits are measured in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.tensor import Tensor
from tenspan.testing.runs import NEW_ROWS, NO_TOKEN, Entries, TopRows, top_entries
from tenspan.testing.verification.compact_rows import divergence_terms
from tenspan.testing.verification.entries import (
    OddEntry,
    Omission,
    chosen_log_probs,
    errors_of,
    first_odd_entry,
    omissions,
)
from tenspan.testing.verification.measurement import (
    LEADING_TOKENS,
    Implied,
    Margin,
    Method,
    RowErrors,
    distance,
)
from tenspan.testing.verification.scope import NO_VALUES, Alignment, Pair, Scope, log_probs_in

OWN_ROW = "its own row's"
EXACT_LOG_PROBS = Tolerance(5e-2, 5e-2)
_AT_MOST = " at most"
_ROUNDING = Tolerance(5e-3, 2.0**-8)  # Of a log-prob with two decimals, or in bfloat16.


class Top(NamedTuple):
    errors: RowErrors | None = None
    odd_entry: OddEntry | None = None
    log_probs: np.ndarray = NO_VALUES  # Those of the chosen tokens, if every step lists its own.
    lesser_choice: tuple[int, Margin] | None = None
    leading_tops: Sequence[int] = ()
    omissions: Sequence[Omission] = ()
    has_rivals: bool = False  # A lone entry may be the best token or the chosen one.
    implied: Sequence[Implied] = ()


def measure_top(
    scope: Scope, method: Method, pair: Pair, aligned: Alignment, factors: np.ndarray
) -> Top:
    held, tokens, count = top_entries(pair.output), aligned.tokens, aligned.compared
    if held is None or not tokens or len(held) != len(tokens):
        return Top()
    rows = scope.golden_top_rows(pair.golden_output) if method.compares_values else None
    rows = None if rows is None else rows[:count]
    entries = held.best(NEW_ROWS.entries)
    errors, left_out = None, []
    if rows is not None:
        compared = Entries(*(array[:count] for array in entries))
        errors = _row_errors(compared, rows, factors[:count], method.tolerance is not None)
        slack = EXACT_LOG_PROBS if method.tolerance else _ROUNDING
        left_out = omissions(compared, tokens[:count], rows, slack)
    if odd_entry := first_odd_entry(entries, tokens, rows):
        return Top(errors, odd_entry)

    chosen, lesser_choice = chosen_log_probs(entries, tokens), None
    is_listed = entries.tokens != NO_TOKEN
    # A token that is left out is no likelier than the last one listed.
    most = np.where(is_listed, entries.log_probs, np.inf).min(1)
    implied = []
    if len(own := log_probs_in(pair.output)):
        if aligned.diverges and method.compares_values:
            implied = _least_agreeing(own, chosen, most, aligned.shared)
        with np.errstate(invalid="ignore"):  # A masked token's log-prob is -inf.
            most = np.where(own + _ROUNDING.atol + _ROUNDING.rtol * abs(own) < most, own, most)
    with np.errstate(invalid="ignore"):
        gaps = entries.log_probs[:, 0] - np.where(np.isnan(chosen), most, chosen)
    gaps[: len(scope.forced_tokens)] = 0
    for step in np.flatnonzero(gaps > 0)[:1].tolist():
        lesser_choice = step, Margin(int(entries.tokens[step, 0]), float(gaps[step]))
    log_probs = NO_VALUES if np.isnan(chosen).any() else chosen
    leading_tops = entries.tokens[:LEADING_TOKENS, 0].tolist()
    has_rivals = bool(np.median(is_listed.sum(1)) >= 2)
    return Top(errors, None, log_probs, lesser_choice, leading_tops, left_out, has_rivals, implied)


def implied_by_golden(
    scope: Scope, aligned: Alignment, rows: Tensor | TopRows | None, log_probs: np.ndarray
) -> list[Implied]:
    """For the token at which a beam diverges, if the golden has only an engine's top_log_probs.

    Whole rows judge that token by the candidates that it was chosen over.
    """
    is_partial = isinstance(rows, TopRows) and not rows.shape[1]
    if not (scope.is_search and aligned.diverges and is_partial and len(log_probs)):
        return []
    assert isinstance(rows, TopRows)
    step = aligned.shared
    entry = Entries(np.array([[aligned.tokens[step]]]), log_probs[None, step : step + 1])
    errors = errors_of(entry, rows[step : step + 1])
    source = "the golden's" + _AT_MOST * bool(errors.columns.item() < 0)
    return [Implied(step, float(log_probs[step] - errors.values.item()), source)]


def _least_agreeing(
    own: np.ndarray, listed: np.ndarray, most: np.ndarray, first: int
) -> list[Implied]:
    """The step, from `first` on, whose entries are farthest from the run's own log-prob."""
    implied = np.where(np.isnan(listed), np.minimum(most, own), listed)
    step = first + int(np.nan_to_num(distance(own, implied))[first:].argmax())
    return [Implied(step, float(implied[step]), OWN_ROW + _AT_MOST * math.isnan(listed[step]))]


def _row_errors(
    entries: Entries, rows: TopRows, factors: np.ndarray, is_exact: bool
) -> RowErrors | None:
    errors = errors_of(entries, rows)
    if not errors.is_compared.any():
        return None
    actual = np.where(errors.is_compared, entries.log_probs, 0)
    expected = actual - errors.values
    kl = divergence_terms(expected, actual).sum(1) / factors**2
    mismatches, first = np.empty(0), None
    if is_exact:
        is_outside = abs(errors.values) > EXACT_LOG_PROBS.atol + EXACT_LOG_PROBS.rtol * abs(
            expected
        )
        mismatches = is_outside.sum(1)
        for place in map(tuple, np.argwhere(is_outside)[:1]):
            first = int(entries.tokens[place]), float(expected[place]), float(actual[place])
    return RowErrors("top_log_probs", 0, kl, mismatches, 0, first, (), None)
