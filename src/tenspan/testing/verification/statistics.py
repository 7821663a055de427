"""The figures of a whole run."""

import math
from collections.abc import Iterator

import numpy as np

from tenspan.testing.verification.line_fit import LineFit
from tenspan.testing.verification.match import Match, log_prob_errors
from tenspan.testing.verification.series import Summary, in_pieces, ranked

_PERCENTILES = (50, 90, 99)


class Totals:
    """Of every compared value of a run, divided by its factor."""

    def __init__(
        self, matches: list[Match], generated: LineFit, context: LineFit, judges_margins: bool
    ) -> None:
        self._matches, self.generated, self.context = matches, generated, context
        self.margins = Summary(in_pieces(self._margins()) if judges_margins else ())
        self.log_prob_errors = Summary(
            map(
                log_prob_errors,
                in_pieces(match.log_probs for match in matches),
                in_pieces(match.golden_log_probs for match in matches),
                in_pieces(match.factors[: len(match.log_probs)] for match in matches),
            )
        )
        self.kl = Summary(self._kl())

    def _margins(self) -> Iterator[np.ndarray]:
        yield np.zeros(1)
        for match in self._matches:
            if margins := match.margins.items():
                yield np.array([margin / match.factors[step] for step, (_, margin) in margins])

    def _kl(self) -> Iterator[np.ndarray]:
        return in_pieces(errors.kl for match in self._matches for errors in match.row_errors)

    @property
    def slope(self) -> float | None:
        """Of the run's row-centred logits against the golden's.

        The worse of two fits, since a long prompt would hide a temperature on the new rows alone.
        """
        slopes = [
            sum(fit.covariance for fit in fits) / variance
            for fits in ((self.context, self.generated), (self.generated,))
            if (variance := sum(fit.variance for fit in fits)) > 0
        ]
        return max(slopes, key=lambda slope: abs(slope - 1), default=None)

    def stats(self) -> dict[str, float | None]:
        """None for a figure that nothing was compared for."""
        slope, rows = self.slope, self.kl.count
        same_tops = self.generated.same_tops + self.context.same_tops
        return {
            "margin": self.margins.largest,
            "max_log_prob": self.log_prob_errors.largest,
            "mean_log_prob": self.log_prob_errors.mean,
            "max_kl": self.kl.largest,
            "mean_kl": self.kl.mean,
            "scale": None if slope is None else abs(slope - 1),
            "top1_agreement": same_tops / rows if rows else None,
            **{f"kl_p{q}": kl for q, kl in zip(_PERCENTILES, self._percentiles(), strict=True)},
        }

    def _percentiles(self) -> list[float | None]:
        """Each is the next higher value."""
        largest, count = self.kl.largest, self.kl.count
        if largest is None or math.isnan(largest):
            return [largest] * len(_PERCENTILES)
        ranks = [math.ceil((count - 1) * q / 100) for q in _PERCENTILES]
        return list(ranked(self._kl, count, ranks))
