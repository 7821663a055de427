"""The log-probs of an output that has only rows, and the ways in which engines sum them."""

import numpy as np

from tenspan.tensor import Tensor
from tenspan.testing.runs import Entries, Output, TopRows
from tenspan.testing.softmax import log_probs_of
from tenspan.testing.verification.entries import chosen_log_probs
from tenspan.testing.verification.scope import NO_VALUES, Scope, log_probs_in


def implied_log_probs(logits: Tensor | TopRows | None, tokens: list[int]) -> np.ndarray:
    if not tokens:
        return NO_VALUES
    if isinstance(logits, TopRows):
        found = chosen_log_probs(Entries(logits.tokens, logits.log_probs), tokens)
        return NO_VALUES if np.isnan(found).any() else found.astype(np.float64)
    if logits is None or not 0 <= min(tokens) <= max(tokens) < logits.shape[1]:
        return NO_VALUES
    return log_probs_of(tokens, logits)


def golden_log_probs_of(scope: Scope, output: Output) -> np.ndarray:
    stated = log_probs_in(output)
    return stated if len(stated) else implied_log_probs(scope.golden_logits(output), output.tokens)


def after_forced(scope: Scope, output: Output, golden: Output) -> np.ndarray:
    """Its log-probs by its entries, and the golden's for a forced token, which those may lack."""
    count, rows = len(scope.forced_tokens), scope.golden_top_rows(output)
    if rows is None or not count:
        return NO_VALUES
    later = implied_log_probs(rows[count:], output.tokens[count:])
    found = np.concatenate([golden_log_probs_of(scope, golden)[:count], later])
    return found if len(found) == len(output.tokens) else NO_VALUES


def uncounted_steps(scope: Scope) -> int:
    """How many first steps a sum may leave out. An engine's own golden shows that by its sums."""
    if scope.forced_tokens:
        return len(scope.forced_tokens)
    for output in scope.golden.outputs.values():
        given = output.cum_log_prob
        if given is not None and scope.is_finished(output.tokens):
            log_probs = golden_log_probs_of(scope, output)
            total = float(log_probs.sum())
            return int(nearest_sum(total, given, log_probs[:1]) > total)
    return 0


def nearest_sum(total: float, given: float, *parts: np.ndarray) -> float:
    """`total`, without any of these parts of it that the `given` sum seems to leave out.

    An engine may or may not count an end token that it drops, or a token that it must start with.
    """
    sums = [total]
    for part in parts:
        sums += [each - float(part.sum()) for each in sums]
    return min(sums, key=lambda each: abs(each - given))
