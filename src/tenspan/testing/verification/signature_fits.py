"""Measuring how much of a fault's signature a run's errors have, as a whole and in each output.

The factors were chosen on the tuning models of `benchmarks/verdicts`. Check a change there.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tenspan.testing.verification.entries import Errors
from tenspan.testing.verification.noise import BEST_ENTRIES, SIGMAS, FieldNoise
from tenspan.testing.verification.signatures import SIGNATURES

_LEAST_SHARE = 0.5  # Of a signature, which a run must show to fail for it.
_SPREAD = 1.5  # Rounding errors follow one more often than independent ones would.
_SHARE_OVER_TWINS = 1.5
# More steps than these, of a run and of one output, do not average a steady error away.
_MOST_STEPS, _MOST_OWN_STEPS = 256, 32


class _Terms(NamedTuple):
    """Each step's part in a weighted least-squares fit."""

    powers: np.ndarray  # Of the signature.
    products: np.ndarray  # Of the signature and the errors.
    spreads: np.ndarray  # How much rounding changes a product.


def signature_share(
    noise: FieldNoise, errors: Errors, name: str, tolerance: float
) -> tuple[float, float]:
    """How much of this fault's signature the errors have, and how much rounding could give them."""
    share, error = _whole_fit(noise, errors, name)
    return share, tolerance * max(_LEAST_SHARE, _of_rounding(noise, name)[0] + SIGMAS * error)


def output_shares(
    noise: FieldNoise, errors: Errors, name: str, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The same by the number of the output, since a setting may reach only some requests."""
    shares, deviations = _output_fits(noise, errors, name)
    # Each output is one more chance of a large error.
    sigmas = math.sqrt(SIGMAS**2 + 2 * math.log(len(shares)))
    limits = np.maximum(*_of_rounding(noise, name)) + sigmas * deviations
    return shares, tolerance * np.maximum(_LEAST_SHARE, limits)


def _of_rounding(noise: FieldNoise, name: str) -> tuple[float, np.ndarray]:
    """The share that rounding may give the whole run, and each output.

    Coarse rounding has a signature of its own: it flattens the logits, as a temperature does.
    """

    def greatest(fit: Callable[[FieldNoise, Errors, str], Any]) -> Any:
        share = np.max([abs(fit(noise, twin, name)[0]) for twin in noise.twin_errors], 0)
        if noise.temperature:
            share += abs(fit(noise, noise.selection(), name)[0])
        return _SHARE_OVER_TWINS * share

    if name not in noise.twin_fits:
        noise.twin_fits[name] = float(greatest(_whole_fit)), greatest(_output_fits)
    return noise.twin_fits[name]


def _pattern(noise: FieldNoise, errors: Errors, name: str) -> Errors:
    """The signature, in the entries that these errors have."""
    return errors.first(BEST_ENTRIES).along(noise.steps.signatures[name])


def _terms(noise: FieldNoise, errors: Errors, pattern: Errors, clusters: np.ndarray) -> _Terms:
    weights, squares = ~noise.is_swamped / noise.scales**2, pattern.dot(pattern.values)
    # No step may count for much, since a spike of rounding could fall on it.
    if ((powers := weights * squares) > 0).any():
        most = np.quantile(powers[powers > 0], 0.9)
        weights *= most / np.maximum(powers, most)
    weights /= np.bincount(clusters)[clusters]
    overlaps = pattern.dot(errors.values[:, : pattern.values.shape[1]])
    spreads = _SPREAD * noise.scales * weights * np.sqrt(np.maximum(squares, 0))
    return _Terms(weights * squares, weights * overlaps, spreads)


def _whole_fit(noise: FieldNoise, errors: Errors, name: str) -> tuple[float, float]:
    """The share, where 1 is all of the signature, and its standard error."""
    owners = noise.steps.owners
    terms = _terms(noise, errors, _pattern(noise, errors, name), noise.loops)
    if noise.flip and SIGNATURES[name].is_in_model:
        # A canary and rounding may tip the same near tie of experts, and so agree on one output.
        is_used = owners != abs(np.bincount(owners, terms.products)).argmax()
        terms = _Terms(*(each * is_used for each in terms))
    if not (total := terms.powers.sum()) > 0:
        return 0.0, math.inf
    share = terms.products.sum() / total
    residuals = terms.products - share * terms.powers
    by_output = np.bincount(owners, residuals)
    predicted = np.square(np.bincount(noise.loops, terms.spreads)).sum()
    # One set of quantised weights has a steady part of any signature, as has the lone entry of a
    # token that rounding lifted.
    if noise.is_quantised or np.median(noise.run.counts) <= 2:
        predicted *= max(1, len(np.unique(noise.loops)) / _MOST_STEPS)
    variance = max(predicted, residuals @ residuals, by_output @ by_output)
    return float(share), math.sqrt(variance) / total


def _output_fits(noise: FieldNoise, errors: Errors, name: str) -> tuple[np.ndarray, np.ndarray]:
    owners = noise.steps.owners
    pairs = owners * (noise.loops.max() + 1) + noise.loops
    _, firsts, clusters = np.unique(pairs, return_index=True, return_inverse=True)
    terms = _terms(noise, errors, pattern := _pattern(noise, errors, name), clusters)
    totals = np.bincount(owners, terms.powers)
    is_seen, totals = totals > 0, np.where(totals > 0, totals, 1)
    shares = np.bincount(owners, terms.products) / totals
    residuals = terms.products - shares[owners] * terms.powers
    predicted = np.bincount(owners[firsts], np.square(np.bincount(clusters, terms.spreads)))
    # Every step of an output inherits the errors that the prompt's pass left in the cache.
    predicted *= np.maximum(1, np.bincount(owners[firsts]) / _MOST_OWN_STEPS)
    # Those, or other experts, may also make all of its errors larger than the twins'.
    values = errors.values[:, : pattern.values.shape[1]] - shares[owners, None] * pattern.values
    left = pattern._replace(values=values * pattern.is_compared).sizes / noise.scales
    predicted *= np.maximum(1, np.bincount(owners, terms.powers * left**2) / totals)
    variances = np.maximum(predicted, np.bincount(owners, np.square(residuals)))
    return shares * is_seen, np.where(is_seen, np.sqrt(variances) / totals, np.inf)
