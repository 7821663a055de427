"""How much a check that found nothing has shown: what it is blind to, and whether it may pass."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tenspan.testing.arguments import as_optional_integer
from tenspan.testing.canaries import CANARIES, LENGTH_CANARIES, TEMPERATURE, is_gross
from tenspan.testing.precisions import Precision
from tenspan.testing.runs import TopRows, describe, top_entries
from tenspan.testing.verification.best_beams import missed_searches
from tenspan.testing.verification.compact_rows import divergence_terms
from tenspan.testing.verification.measurement import Measurement, joined
from tenspan.testing.verification.sampler_canaries import missed_samplers
from tenspan.testing.verification.steps import new_steps

NO_VALUES_REMEDY = "give the run the engine's top_log_probs or logits"

_LEAST_LISTED = 0.25
_OUTGROWN = 1.25  # A few tokens beyond a window change too little to be seen.
_RESCORE = "verify against score(model, run) (`tenspan record --score`), which cannot diverge"


class Strength(NamedTuple):
    """What a rule can say of a golden with canaries, beyond the run's failures."""

    precision: Precision
    blind_to: list[str]
    doubts: list[str]  # Why a run without failures is inconclusive, each with its remedy.
    is_calibrated: bool = False
    noise_ratio: float | None = None
    limit: float | None = None  # Of that ratio, in a run of this size.


def is_wrong_choice(rows: TopRows, errors: np.ndarray, margins: np.ndarray) -> bool:
    """Whether an engine with these errors would choose a token beyond its allowed margin."""
    expected = rows.log_probs[:, : errors.shape[1]]
    chosen = expected[np.arange(len(rows)), (expected + errors).argmax(1)]
    return bool((expected.max(1) - chosen > margins).any())


def missed_under_limits(measured: Measurement, limits: Mapping[str, float]) -> list[str] | None:
    """The canaries that fixed limits would pass, or None if the golden has none."""
    matches = measured.matches
    if not measured.scope.precisions:
        return None
    if (steps := new_steps(measured.scope, [match.aligned for match in matches])) is None:
        return None
    places = zip(steps.owners.tolist(), steps.steps.tolist(), strict=True)
    factors = np.array([matches[owner].factor(step) for owner, step in places])
    has_rows = not steps.entries.keys().isdisjoint(("logits", "top_log_probs"))

    def exceeds(errors: np.ndarray, name: str) -> bool:
        mean, largest = limits[f"mean_{name}"], limits[f"max_{name}"]
        return bool(errors.max() > largest or errors.mean() > mean + largest / len(errors))

    def is_caught(name: str, errors: np.ndarray) -> bool:
        expected = steps.rows.log_probs[:, : errors.shape[1]].astype(np.float64)
        shown = errors
        if "logits" not in steps.entries and has_rows:  # A few entries show only their own errors.
            columns = steps.errors["top_log_probs"].columns[:, :, None]
            shown = errors * (columns == np.arange(errors.shape[1])).any(1)
        kl = divergence_terms(expected, expected + shown).sum(1) / factors**2
        is_scaled = name == "temperature" and limits["scale"] < 1 - 1 / TEMPERATURE
        return (
            (has_rows and exceeds(kl, "kl"))
            or (
                measured.log_prob_errors.size > 0
                and exceeds(abs(errors[:, 0]) / factors, "log_prob")
            )
            or ("logits" in steps.entries and is_scaled)
            or (
                measured.is_greedy
                and is_wrong_choice(steps.rows, errors, limits["margin"] * factors)
            )
        )

    return [name for name, errors in steps.canaries.items() if not is_caught(name, errors)]


def missed_faults(measured: Measurement, canaries: list[str]) -> list[str]:
    """In words, these canaries, the faults at steps that were not reached, and those of choices."""
    names = [CANARIES[name] for name in canaries]
    names += [*_missed_lengths(measured), *missed_stops(measured), *missed_samplers(measured)]
    return [*names, *missed_searches(measured)]


def _missed_lengths(measured: Measurement) -> Iterator[str]:
    """Faults in what the model does only to sequences that are longer than those compared.

    An engine's pass over a prompt has its own code, so a long output does not stand for that.
    """
    shown = (match for match in measured.matches if match.has_rows)
    longest = min(max((len(match.aligned.prompt) for match in shown), default=0), measured.reach)
    for key, fault in LENGTH_CANARIES.items():
        length = as_optional_integer(f"the golden's {key}", measured.scope.golden.meta.get(key))
        if length and longest < _OUTGROWN * length:
            yield fault.format(length)


def missed_stops(measured: Measurement) -> Iterator[str]:
    """An end token that the engine leaves out may excuse a stop that the golden does not have."""
    aligned = measured.stops.outputs if measured.stops.leaves_out_ends else []
    if any(map(measured.stops.may_end_unseen, aligned)):
        yield "an output that is cut short after it has diverged"
    if any(map(measured.stops.stops_inside_beam, aligned)):
        yield "a beam that is cut short where an end token is a candidate"


def blindness_doubts(
    measured: Measurement, precision: Precision, missed: list[str], is_calibrated: bool
) -> Iterator[str]:
    if not (gross := [CANARIES[name] for name in missed if is_gross(name, precision)]):
        return
    remedy = (
        "check more tokens, with longer prompts that make the model copy, or run the engine at a "
        "finer precision"
    )
    if not any(match.has_rows for match in measured.matches):
        remedy = NO_VALUES_REMEDY
    elif not is_calibrated:
        remedy = f"record the golden with --precision {precision.name}, and give no fixed limits"
    elif measured.coverage < 0.5:
        remedy = _RESCORE
    yield f"an engine with {' or '.join(gross)} would pass this check too: {remedy}"


def coverage_doubts(measured: Measurement, least: float) -> Iterator[str]:
    aligned = [match.aligned for match in measured.matches]
    reached = max((each.compared for each in aligned), default=0)
    longest = max((len(each.golden_tokens) for each in aligned), default=0)
    if measured.coverage < least:
        yield f"only {measured.coverage:.0%} of the golden's tokens were compared: {_RESCORE}"
    elif 2 * reached < longest:
        yield f"no output was compared beyond {reached} of its {longest} tokens: {_RESCORE}"


def sparse_entry_doubts(measured: Measurement) -> Iterator[str]:
    """A field that is empty at most steps must not be reported as compared."""
    outputs = (measured.scope.run[match.key] for match in measured.matches)
    held = (top_entries(output) for output in outputs if output.fields == ("top_log_probs",))
    counts = joined(entries.arrays()[0] for entries in held if entries is not None)
    if (listed := np.count_nonzero(counts)) < _LEAST_LISTED * len(counts):
        yield (
            f"only {listed:,} of {len(counts):,} steps have any top_log_probs: give them for every "
            "new token"
        )


def stop_doubts(measured: Measurement) -> Iterator[str]:
    stops = measured.stops
    for match in measured.matches:
        aligned = match.aligned
        if (stops.may_end_unseen(aligned) and not stops.leaves_out_ends) or (
            stops.may_end_beam(aligned)
            and not stops.accounts_for_stop(aligned, match.own_log_probs)
        ):
            stop = "diverges and then stops" if aligned.diverges else "stops early"
            yield f"{describe(*match.key)} {stop} without an end token: {_RESCORE}"
            return
