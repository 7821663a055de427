"""Judging whether a sampled run's tokens could have been drawn as its settings say."""

import math
from collections.abc import Callable, Iterator

from tenspan.testing.verification.failure import Failure, failure_at
from tenspan.testing.verification.measurement import Match, Measurement

MAX_SIGMAS = 4


def sampling_failures(
    measured: Measurement, allowed_gap: Callable[[Match, int, float], float]
) -> Iterator[Failure]:
    if measured.draws is None:
        return
    run = measured.scope.run
    for match in measured.matches:
        for step, gap, best_logit in measured.draws[match.key].excluded:
            # The run's own rounding may have let in a token that lies just outside the cut.
            if not gap <= allowed_gap(match, step, best_logit) or gap == math.inf:
                message = f"top_k={run.top_k} and top_p={run.top_p:g} give the token no chance"
                token = match.aligned.tokens[step]
                yield failure_at("sampler", match.key, message, step, None, token)

    sigmas = measured.sampling_sigmas or 0.0
    if abs(sigmas) > MAX_SIGMAS:
        drawn = sum(draws.log_prob for draws in measured.draws.values())
        mean = sum(draws.mean for draws in measured.draws.values())
        message = (
            f"the draws' summed log-prob, {drawn:.1f}, is {abs(sigmas):.1f}σ "
            f"{'above' if sigmas > 0 else 'below'} the {mean:.1f} expected at temperature "
            f"{run.temperature:g}, top_k={run.top_k}, top_p={run.top_p:g}"
        )
        cause = (
            "a lower temperature, top_k or top_p than the run states"
            if sigmas > 0
            else "a higher temperature than the run states, or tokens not drawn from these logits"
        )
        yield Failure("sampler", expected=mean, actual=drawn, cause=cause, message=message)
