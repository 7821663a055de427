"""Judging whether a sampled run's tokens could have been drawn as its settings say.

Each test here fails a correct sampler at most a few times in 100,000 runs, whatever their size.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tenspan.testing.runs import Key, RequestId, describe, shared_prefix
from tenspan.testing.verification.failure import Failure, Kind, failure_at
from tenspan.testing.verification.measurement import Draws, Match, Measurement, Slack

_MAX_SIGMAS = 4
_MAX_SURPRISE = 12.0  # An event of probability exp(−12), about 6 in a million, fails.

_COLD = "a lower temperature, top_k or top_p than the run states"
_HOT = "a higher temperature than the run states, or tokens not drawn from these logits"
_MIXED = "the requests of a batch are sampled with each other's settings"
_SEED = "the samples share a random seed or state"


def sampling_failures(measured: Measurement, slack: Slack) -> Iterator[Failure]:
    if not (draws := measured.draws):
        return
    yield from _impossible_draws(measured, draws, slack)
    yield from _ends(measured, draws)
    yield from _repeated_samples(measured, draws)
    # If the whole run is too cold or too hot, so is each request, and one failure says that.
    yield from list(_whole_run(measured, draws)) or _requests(draws)


def _impossible_draws(
    measured: Measurement, draws: dict[Key, Draws], slack: Slack
) -> Iterator[Failure]:
    run = measured.scope.run
    least_tail = math.exp(-_MAX_SURPRISE) / max(sum(len(d.tails) for d in draws.values()), 1)
    for match in measured.matches:
        own, found = draws[match.key], []
        for step, gap, best_logit in own.excluded:
            # The run's own rounding may have let in a token that lies just outside the cut.
            if not math.isfinite(gap) or gap > slack.allowed_gap(match, step, best_logit):
                found.append((step, f"top_k={run.top_k} and top_p={run.top_p:g} give it no chance"))
        for step in np.flatnonzero(own.tails < least_tail)[:1].tolist():
            found.append((step, f"a token so unlikely has a chance of {own.tails[step]:.1g}"))
        for step, message in found:
            kind: Kind = "sampler"
            if step == len(match.aligned.tokens):
                kind, message = "length", f"it stops as if by an end token, but {message}"
            token = match.aligned.golden_tokens[step]
            yield failure_at(kind, match.key, message, step, None, token)


def _ends(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    """As many outputs must end as the probabilities of the end tokens predict."""
    ends = measured.scope.end_ids
    count = 0
    for match in measured.matches:
        own = draws[match.key]
        # Rounding let in the excluded tokens, so the probabilities do not account for them.
        steps = set(range(len(own.tails))) - {excluded.step for excluded in own.excluded}
        count += sum(match.aligned.golden_tokens[step] in ends for step in steps)
    expected = max(sum(own.expected_ends for own in draws.values()), 1e-300)
    # This is Chernoff's bound for a count of rare events.
    if (count * math.log(count / expected) if count else 0) - count + expected > _MAX_SURPRISE:
        message = f"{count} outputs stop at an end token, where the model predicts {expected:.3g}"
        yield Failure("length", expected=expected, actual=count, message=message)


def _repeated_samples(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    """Independent samples of one prompt share an unlikely start only rarely."""
    by_prompt: dict[tuple[int, ...], list[Match]] = defaultdict(list)
    for match in measured.matches:
        by_prompt[tuple(match.aligned.prompt)].append(match)
    repeats = []
    for samples in by_prompt.values():
        samples.sort(key=lambda match: match.aligned.tokens)
        for first, second in itertools.pairwise(samples):
            shared = shared_prefix(first.aligned.tokens, second.aligned.tokens)
            surprise = -float(draws[second.key].log_probs[:shared].sum()) - math.log(len(samples))
            repeats.append((max(surprise, 0), first.key, second.key, shared))
    count, total = len(repeats), sum(repeat[0] for repeat in repeats)
    # For a correct sampler each surprise is at most exponential, which bounds their sum.
    all_fail = total > count and total - count - count * math.log(total / count) > _MAX_SURPRISE
    for surprise, other, key, shared in repeats:
        if surprise > (1 if all_fail else _MAX_SURPRISE + math.log(count)):
            message = f"its first {shared} tokens repeat {describe(*other)}, beyond all chance"
            yield Failure("sampler", *key, cause=_SEED, message=message)


def _whole_run(measured: Measurement, draws: dict[Key, Draws]) -> Iterator[Failure]:
    run, sigmas = measured.scope.run, measured.sampling_sigmas or 0.0
    if abs(sigmas) <= _MAX_SIGMAS:
        return
    # A few unlikely draws give the sum a long lower tail. Cornish and Fisher's term allows for it.
    variance = sum(own.variance for own in draws.values())
    skewness = sum(own.third_moment for own in draws.values()) / variance / math.sqrt(variance)
    if 0 > sigmas >= -_MAX_SIGMAS + skewness * (_MAX_SIGMAS**2 - 1) / 6:
        return
    drawn = sum(float(own.log_probs.sum()) for own in draws.values())
    mean = sum(own.mean for own in draws.values())
    message = (
        f"the draws' summed log-prob, {drawn:.1f}, is {abs(sigmas):.1f}σ "
        f"{'above' if sigmas > 0 else 'below'} the {mean:.1f} expected at temperature "
        f"{run.temperature:g}, top_k={run.top_k}, top_p={run.top_p:g}"
    )
    cause = _COLD if sigmas > 0 else _HOT
    yield Failure("sampler", expected=mean, actual=drawn, cause=cause, message=message)


def _requests(draws: dict[Key, Draws]) -> Iterator[Failure]:
    """Requests that are too cold and too hot cancel in the whole run's sum, but not in squares."""
    sums: dict[RequestId, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for (request, _), own in draws.items():
        if own.coldness_variance > 0:
            sums[request] += own.coldness, own.coldness_variance
    for request, (coldness, variance) in sums.items():
        sigmas = coldness / math.sqrt(variance)
        if sigmas**2 / 2 > _MAX_SURPRISE + math.log(len(sums)):
            message = f"its draws are {abs(sigmas):.1f}σ too {'' if sigmas > 0 else 'un'}likely"
            yield Failure("sampler", request, cause=_COLD if sigmas > 0 else _HOT, message=message)
    if len(sums) > 1:
        coldness, variance = np.transpose(list(sums.values()))
        ratio = float(coldness @ coldness / variance.sum())
        # The ratio is close to a scaled chi-square, whose cube root is close to normal.
        spread = 2 / 9 * float(np.square(variance / variance.sum()).sum())
        if (ratio ** (1 / 3) - 1 + spread) / math.sqrt(spread) > _MAX_SIGMAS:
            message = (
                "some requests draw too likely tokens and others too unlikely ones: "
                f"they vary {ratio:.1f} times as much as chance explains"
            )
            yield Failure("sampler", expected=1.0, actual=ratio, cause=_MIXED, message=message)
