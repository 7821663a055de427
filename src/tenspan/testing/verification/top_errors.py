"""Measuring one output's `top_log_probs`, in the terms that logits are measured in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenspan.ops.comparison.tolerances import Tolerance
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
from tenspan.testing.verification.measurement import LEADING_TOKENS, Margin, Method, RowErrors
from tenspan.testing.verification.scope import NO_VALUES, Alignment, Pair, Scope, log_probs_in

EXACT_LOG_PROBS = Tolerance(5e-2, 5e-2)
_ROUNDING = Tolerance(5e-3, 2.0**-8)  # Of a log-prob with two decimals, or in bfloat16.


class Top(NamedTuple):
    errors: RowErrors | None = None
    odd_entry: OddEntry | None = None
    log_probs: np.ndarray = NO_VALUES  # Those of the chosen tokens, if every step lists its own.
    lesser_choice: tuple[int, Margin] | None = None
    leading_tops: Sequence[int] = ()
    omissions: Sequence[Omission] = ()
    has_rivals: bool = False  # A lone entry may be the best token or the chosen one.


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
    if len(own := log_probs_in(pair.output)):
        most = np.where(own + _ROUNDING.atol + _ROUNDING.rtol * abs(own) < most, own, most)
    with np.errstate(invalid="ignore"):
        gaps = entries.log_probs[:, 0] - np.where(np.isnan(chosen), most, chosen)
    gaps[: len(scope.forced_tokens)] = 0
    for step in np.flatnonzero(gaps > 0)[:1].tolist():
        lesser_choice = step, Margin(int(entries.tokens[step, 0]), float(gaps[step]))
    log_probs = NO_VALUES if np.isnan(chosen).any() else chosen
    leading_tops = entries.tokens[:LEADING_TOKENS, 0].tolist()
    has_rivals = bool(np.median(is_listed.sum(1)) >= 2)
    return Top(errors, None, log_probs, lesser_choice, leading_tops, left_out, has_rivals)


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
