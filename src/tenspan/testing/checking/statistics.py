"""The figures of a whole run."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tenspan.testing.checking.figures import RowErrors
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

    def figure(self, name: str, of_prompts: bool = True) -> np.ndarray:
        """One of ROW_FIGURES for every row, or for those of new tokens alone."""
        return joined(
            part.figures[name] for part in self.rows if of_prompts or part.name == "logits"
        )

    def agreement(self, of_prompts: bool = True) -> float | None:
        tops = [self.figure(name, of_prompts) for name in ("actual_top", "expected_top")]
        return _mean(tops[0] == tops[1])

    @property
    def slope(self) -> float | None:
        """Of the run's row-centred logits against the golden's.

        The worse of two fits, since a long prompt would hide a temperature on the new rows alone.
        """
        slopes = [
            float(self.figure("covariance", of_prompts).sum() / variance)
            for of_prompts in (True, False)
            if (variance := self.figure("variance", of_prompts).sum()) > 0
        ]
        return max(slopes, key=lambda slope: abs(slope - 1), default=None)

    def stats(self) -> dict[str, float | None]:
        """None for a figure that nothing was compared for."""
        slope, has_rows = self.slope, len(self.kl) > 0
        return {
            "margin": _largest(self.margins),
            "max_log_prob": _largest(self.log_prob_errors),
            "mean_log_prob": _mean(self.log_prob_errors),
            "max_kl": _largest(self.kl),
            "mean_kl": _mean(self.kl),
            "scale": None if slope is None else abs(slope - 1),
            "top1_agreement": self.agreement(),
            **{
                f"kl_p{q}": float(np.percentile(self.kl, q, method="higher")) if has_rows else None
                for q in _PERCENTILES
            },
        }


def _largest(values: np.ndarray) -> float | None:
    return float(values.max()) if len(values) else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
