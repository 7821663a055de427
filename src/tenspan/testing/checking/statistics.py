"""The figures of a whole run."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tenspan.ops.tally import ROW_FIGURES
from tenspan.testing.checking.matching import Match

_PERCENTILES = (50, 90, 99)


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0), *parts])


@dataclass
class Totals:
    """Every compared value of a run, divided by its factor."""

    margins: np.ndarray
    log_prob_errors: np.ndarray
    kl: np.ndarray
    figures: np.ndarray  # of the same rows as `kl`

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
            np.concatenate([np.empty(0, ROW_FIGURES), *(errors.figures for errors in rows)]),
        )

    @property
    def slope(self) -> float | None:
        """Of the run's row-centred logits against the golden's."""
        variance = self.figures["variance"].sum()
        return float(self.figures["covariance"].sum() / variance) if variance > 0 else None

    def stats(self) -> dict[str, float | None]:
        """None for a figure that nothing was compared for."""
        slope, has_rows = self.slope, len(self.kl) > 0
        agreement = self.figures["actual_top"] == self.figures["expected_top"]
        return {
            "margin": _largest(self.margins),
            "max_log_prob": _largest(self.log_prob_errors),
            "mean_log_prob": _mean(self.log_prob_errors),
            "max_kl": _largest(self.kl),
            "mean_kl": _mean(self.kl),
            "scale": None if slope is None else abs(slope - 1),
            "top1_agreement": _mean(agreement),
            **{
                f"kl_p{q}": float(np.percentile(self.kl, q, method="higher")) if has_rows else None
                for q in _PERCENTILES
            },
        }


def _largest(values: np.ndarray) -> float | None:
    return float(values.max()) if len(values) else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
