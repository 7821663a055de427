"""The figures of a whole run."""

import math
from dataclasses import dataclass

import numpy as np

from tenspan.testing.checking.comparing import RowErrors
from tenspan.testing.checking.figures import joined
from tenspan.testing.checking.matching import Match

_PERCENTILES = (50, 90, 99)


@dataclass
class Totals:
    """Every compared value of a run, divided by its factor."""

    margins: np.ndarray
    log_prob_errors: np.ndarray
    kl: np.ndarray
    rows: list[RowErrors]

    @classmethod
    def of(cls, matches: list[Match], judges_margins: bool) -> "Totals":
        rows = [errors for match in matches for errors in match.row_errors]
        margins = [
            margin / match.factors[step]
            for match in matches
            for step, (_, margin) in match.margins.items()
        ]
        return cls(
            np.array([0.0, *margins] if judges_margins else []),
            joined(match.log_prob_errors for match in matches),
            joined(errors.kl for errors in rows),
            rows,
        )

    def _parts(self, of_prompts: bool) -> list[RowErrors]:
        """Every row, or those of new tokens alone."""
        return self.rows if of_prompts else [part for part in self.rows if part.name == "logits"]

    def row_slopes(self, of_prompts: bool) -> np.ndarray:
        slopes = joined(part.slopes for part in self._parts(of_prompts))
        return np.asarray(slopes[np.isfinite(slopes)])

    def agreement(self, of_prompts: bool = True) -> float | None:
        parts = self._parts(of_prompts)
        rows = sum(len(part.kl) for part in parts)
        return sum(part.same_tops for part in parts) / rows if rows else None

    @property
    def slope(self) -> float | None:
        """Of the run's row-centred logits against the golden's.

        The worse of two fits, since a long prompt would hide a temperature on the new rows alone.
        """
        slopes = [
            sum(part.covariance for part in parts) / variance
            for parts in map(self._parts, (True, False))
            if (variance := sum(part.variance for part in parts)) > 0
        ]
        return max(slopes, key=lambda slope: abs(slope - 1), default=None)

    def stats(self) -> dict[str, float | None]:
        """None for a figure that nothing was compared for."""
        slope = self.slope
        return {
            "margin": _largest(self.margins),
            "max_log_prob": _largest(self.log_prob_errors),
            "mean_log_prob": _mean(self.log_prob_errors),
            "max_kl": _largest(self.kl),
            "mean_kl": _mean(self.kl),
            "scale": None if slope is None else abs(slope - 1),
            "top1_agreement": self.agreement(),
            **{f"kl_p{q}": kl for q, kl in zip(_PERCENTILES, _percentiles(self.kl), strict=True)},
        }


def _percentiles(values: np.ndarray) -> list[float | None]:
    """Each is the next higher value. NumPy's own function is far slower."""
    ordered = np.sort(values)
    if not len(ordered) or np.isnan(ordered[-1]):
        return [_largest(values)] * len(_PERCENTILES)
    return [float(ordered[math.ceil((len(ordered) - 1) * q / 100)]) for q in _PERCENTILES]


def _largest(values: np.ndarray) -> float | None:
    return float(values.max()) if len(values) else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
