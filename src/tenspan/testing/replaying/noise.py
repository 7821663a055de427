"""How far correct engines are off at one tensor, and the limits that follow."""

from dataclasses import dataclass, replace

import numpy as np

from tenspan.testing.diffing import limits
from tenspan.testing.diffing.errors import Errors, RelativeErrors
from tenspan.testing.diffing.extremes import Extremes
from tenspan.testing.diffing.limits import Judgement, percent

FACTORS = RelativeErrors(5, 10, 6)
FLOORS_IN_EPS = RelativeErrors(0.25, 0.25, 1)  # A twin may be exact by luck.
# That is likeliest where one element is most of the norm, so these count for each share of it.
PEAK_FLOORS = RelativeErrors(0.6, 0.3, 0.5)
MAX_PEAK_SHARE = 5  # It is over 1 where a layer cancels a huge activation that it was given.
# A few huge activations rule the whole tensor's norm, and a few rows are far noisier than the rest.
# The median row is steadier than either, so it has a limit of its own.
TYPICAL_FACTOR = 4


@dataclass(frozen=True)
class Noise:
    """The largest errors of any twin."""

    relative: RelativeErrors = RelativeErrors(0, 0, 0)  # noqa: RUF009 (it is immutable)
    typical_row: float = 0.0
    extremes: Extremes = Extremes()  # noqa: RUF009
    is_logits: bool = False  # Only for those are the twins' extremes measured.
    peak_share: float = 0.0  # This is the largest element's share of the tensor's norm.

    def including(self, errors: Errors) -> "Noise":
        return replace(
            self,
            relative=RelativeErrors(*map(max, self.relative, errors.relative)),
            typical_row=max(self.typical_row, typical_row(errors)),
            extremes=Extremes._make(map(max, self.extremes, errors.extremes)),
        )

    def floored(self, eps: float) -> RelativeErrors:
        share = min(self.peak_share, MAX_PEAK_SHARE)
        each = zip(self.relative, FLOORS_IN_EPS, PEAK_FLOORS, strict=True)
        return RelativeErrors(*(max(own, eps * max(low, share * peak)) for own, low, peak in each))

    def limits(self, eps: float, slack: float) -> RelativeErrors:
        each = zip(self.floored(eps), FACTORS, strict=True)
        return RelativeErrors(*(slack * factor * error for error, factor in each))

    def judge(self, eps: float, slack: float, errors: Errors) -> Judgement:
        allowed = self.limits(eps, slack)
        allowed = allowed._replace(rel_l2=min(allowed.rel_l2, limits.MAX_LIMIT))
        extremes = limits.extremes_for_baseline(self.extremes, slack * FACTORS.rel_l2)
        if not self.is_logits:  # Elsewhere a row's offset and its top mean nothing special.
            extremes = extremes._replace(median_margin=allowed.worst_row, centred=allowed.worst_row)
        found = limits.judge(errors, allowed, extremes)
        usual, error = max(self.typical_row, FLOORS_IN_EPS.worst_row * eps), typical_row(errors)
        limit = slack * TYPICAL_FACTOR * usual
        if found.exceeded == ("worst_row",) and not errors.tally.nonfinite_mismatches:
            # A port that rounds more coarsely in most rows does so in its most sensitive one too.
            is_in_step = errors.relative.worst_row * usual <= allowed.worst_row * error
            return found._replace(is_doubtful=is_in_step and error <= limit)
        if found.problem is None and error > limit:
            problem = f"the typical row is {percent(error)} off, over its limit of {percent(limit)}"
            return found._replace(problem=problem)
        return found


def typical_row(errors: Errors) -> float:
    """Rows without any error are mostly padding."""
    rows = errors.by_row[errors.by_row > 0]
    return float(np.median(rows)) if len(rows) >= limits.STEADY_ROWS else 0.0


def describe(precision: str, slack: float) -> str:
    whole, row, column = (f"{slack * factor:g}" for factor in FACTORS)
    return (
        f"{whole}, {row} and {column} times the errors of {precision} twins that are fed the "
        "port's own values"
    )
