"""The results of comparisons: verdicts, metrics and their printed form."""

import math

import numpy as np

from tenspan.ops.comparison.result import Result
from tenspan.ops.comparison.tolerances import DefaultTolerance, Tolerance
from tenspan.ops.tally import Tally

Index = tuple[int, ...]

_JSON_FIELDS = (
    "shape",
    "count",
    "atol",
    "rtol",
    "mismatches",
    "nan_count",
    "first_mismatches",
    "passing_atol",
    "max_abs_error",
    "max_abs_index",
    "max_rel_error",
    "rel_l2",
    "cosine",
)


class Comparison(Result):
    """What `compare` found. It is truthy when it passes, and prints as a short report.

    The errors, `rel_l2` and `cosine` are over the pairs that are finite on both sides.
    """

    __slots__ = ("_allow_empty", "_equal_nan", "_shape", "_tally", "_tolerance")

    def __init__(
        self,
        tally: Tally,
        shape: tuple[int, ...],
        tolerance: Tolerance,
        equal_nan: bool = False,
        allow_empty: bool = False,
    ) -> None:
        self._tally = tally
        self._shape = shape
        self._tolerance = tolerance
        self._equal_nan = equal_nan
        self._allow_empty = allow_empty

    @property
    def ok(self) -> bool:
        """Whether the comparison passed."""
        return self._allow_empty if 0 in self._shape else self._passes()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that was compared, which the indices refer to."""
        return self._shape

    @property
    def count(self) -> int:
        """How many pairs were compared."""
        return math.prod(self._shape)

    @property
    def atol(self) -> float:
        """The absolute tolerance that was applied."""
        return self._tolerance.atol

    @property
    def rtol(self) -> float:
        """The relative tolerance that was applied."""
        return self._tolerance.rtol

    @property
    def mismatches(self) -> int:
        """How many pairs are outside the tolerance."""
        return self._tally.mismatches

    @property
    def nan_count(self) -> int:
        """How many pairs have a NaN on either side."""
        return self._tally.nan_pairs

    @property
    def first_mismatches(self) -> list[Index]:
        """The indices of the first ten mismatches, in row-major order."""
        return [unravel(flat, self._shape) for flat in self._tally.first_mismatches]

    @property
    def passing_atol(self) -> float:
        """The smallest `atol` that would pass with this `rtol`; infinite if none would."""
        return math.inf if self._tally.nonfinite_mismatches else self._tally.passing_atol

    @property
    def max_abs_error(self) -> float:
        """The largest `|actual − expected|`."""
        return self._tally.max_abs_error

    @property
    def max_abs_index(self) -> Index | None:
        """The first index with the largest error; None if no pair is finite."""
        flat = self._tally.max_abs_index
        return None if flat < 0 else unravel(flat, self._shape)

    @property
    def max_rel_error(self) -> float:
        """The largest `|actual − expected| / |expected|`, skipping zero references."""
        return self._tally.max_rel_error

    @property
    def rel_l2(self) -> float:
        """‖actual − expected‖ / ‖expected‖; 0 if they are equal, even when both are zero."""
        error, size = self._tally.error_norm, self._tally.expected_norm
        if error == 0:
            return 0.0
        return error / size if size else math.inf

    @property
    def cosine(self) -> float:
        """The cosine of their angle: 1 if both are zero, 0 if one is, NaN if no pair is finite."""
        tally = self._tally
        if tally.max_abs_index < 0:
            return math.nan
        return 1.0 if tally.error_norm == 0 else min(max(tally.cosine, -1.0), 1.0)

    def _json_fields(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _JSON_FIELDS}

    def _report_lines(self) -> list[str]:
        verdict = "PASS" if self.ok else "FAIL"
        if 0 in self._shape:
            return [f"{verdict}: nothing to compare in shape {self._shape}{self._empty_remedy()}"]
        headline, *details = self._lines()
        return [f"{verdict}: {headline}", *(f"  {line}" for line in details)]

    def _passes(self) -> bool:
        return self._tally.mismatches == 0 and not self._atol_hides_error()

    def _atol_hides_error(self) -> bool:
        tolerance = self._tolerance
        if self._tally.mismatches or not isinstance(tolerance, DefaultTolerance):
            return False
        return tolerance.hides_gross_error(self._tally, self.count)

    def _empty_remedy(self) -> str:
        return "" if self._allow_empty else " (allow_empty=True accepts that)"

    def _lines(self) -> list[str]:
        if self._atol_hides_error():
            return [
                f"the values disagree, but are too small for the default atol={self.atol:g} "
                f"to show it; shape {self._shape}",
                *self._error_lines(),
                f"pass an atol that suits them; atol={self.atol:g} accepts them as they are",
            ]
        return [
            self._mismatch_line(),
            *self._nonfinite_lines(),
            *self._error_lines(),
            *self._remedy_lines(),
        ]

    def _mismatch_line(self) -> str:
        share = f" ({100 * self.mismatches / self.count:.3g}%)" if self.mismatches else ""
        return (
            f"{self.mismatches:,} of {self.count:,} elements{share} are outside "
            f"atol={self.atol:g}, rtol={self.rtol:g}; shape {self._shape}"
        )

    def _nonfinite_lines(self) -> list[str]:
        tally = self._tally
        one_sided = tally.nan_pairs - tally.both_nan_pairs
        failed_nans = one_sided if self._equal_nan else tally.nan_pairs
        treatment = "passed by equal_nan=True" if self._equal_nan else "counted as mismatches"
        counts = {
            f"NaN on both sides, {treatment}": tally.both_nan_pairs,
            "NaN on one side": one_sided,
            "infinities that do not match": tally.nonfinite_mismatches - failed_nans,
        }
        return [f"{label}: {count:,}" for label, count in counts.items() if count]

    def _error_lines(self) -> list[str]:
        if self.max_abs_index is None:
            return []
        return [
            f"max abs error {self.max_abs_error:.6g} at {self.max_abs_index}, "
            f"max rel error {self.max_rel_error:.6g}",
            f"rel L2 {self.rel_l2:.6g}, cosine {self.cosine:.9g}",
        ]

    def _remedy_lines(self) -> list[str]:
        listed = self.first_mismatches
        if not listed:
            return []
        more = ", ..." if self.mismatches > len(listed) else ""
        lines = [f"first mismatches: {', '.join(map(str, listed))}{more}"]
        if math.isfinite(self.passing_atol):
            atol = _rounded_up(self.passing_atol)
            lines.append(f"every element would pass with atol={atol}, rtol={self.rtol!r}")
        return lines


class LogitsComparison(Comparison):
    """What `compare_logits` found: a `Comparison`, with metrics for each row of the last axis."""

    __slots__ = ("_max_kl", "_rows")

    def __init__(
        self,
        tally: Tally,
        shape: tuple[int, ...],
        tolerance: Tolerance,
        rows: np.ndarray,
        max_kl: float | None,
    ) -> None:
        super().__init__(tally, shape, tolerance)
        self._rows = rows.reshape(shape[:-1])  # with the fields of BRIEF_ROW_METRICS
        self._max_kl = max_kl

    @property
    def kl(self) -> np.ndarray:
        """Σ p·log(p/q) of each row, with p from `expected`.

        Infinite if a token is masked only in `actual`. NaN if the row has a NaN or +inf, or if
        either side masks all of it.
        """
        return np.array(self._rows["kl"], np.float64)

    @property
    def top1_equal(self) -> np.ndarray:
        """Whether each row has the same first maximum on both sides; never where `kl` is NaN."""
        rows = self._rows
        return np.asarray((rows["actual_top"] == rows["expected_top"]) & ~np.isnan(rows["kl"]))

    @property
    def max_kl(self) -> float | None:
        """The limit that gave the verdict; None if the elementwise tolerance did."""
        return self._max_kl

    def _json_fields(self) -> dict[str, object]:
        own = {"max_kl": self._max_kl, "kl": self.kl, "top1_equal": self.top1_equal}
        return super()._json_fields() | own

    def _passes(self) -> bool:
        if self._max_kl is None:
            return super()._passes() and self.max_abs_index is not None
        return not (self._rows_over(self._max_kl) or self._masked_on_one_side())

    def _rows_over(self, limit: float) -> int:
        return self._rows.size - int(np.count_nonzero(self._rows["kl"] <= limit))  # NaNs too

    def _masked_on_one_side(self) -> int:
        return int(self._rows["masked_one_side"].sum())

    def _empty_remedy(self) -> str:
        return ""

    def _lines(self) -> list[str]:
        if self._max_kl is None:
            nothing = self.count and self.max_abs_index is None
            remark = ["no token is finite on both sides, so nothing was checked"] if nothing else []
            return [*super()._lines(), *remark, *self._row_lines()]
        over = self._rows_over(self._max_kl)
        return [
            f"{over:,} of {self._rows.size:,} rows are not within max_kl={self._max_kl:g}",
            *self._row_lines(),
            *self._nonfinite_lines(),
            f"not judged: {self._mismatch_line()}",
            *self._error_lines(),
        ]

    def _row_lines(self) -> list[str]:
        kl = self.kl
        worst = int(kl.argmax())  # the first NaN, if there is one
        place = f" in row {unravel(worst, kl.shape)}" if kl.ndim else ""
        lines = [
            f"KL divergence: mean {kl.mean():.3g}, max {kl.flat[worst]:.3g}{place}",
            f"same top token in {np.count_nonzero(self.top1_equal):,} of {kl.size:,} rows",
        ]
        if undefined := np.count_nonzero(np.isnan(kl)):
            lines.append(f"rows with a NaN, +inf or no token left, and so no KL: {undefined:,}")
        if masked := self._masked_on_one_side():
            lines.append(f"tokens masked on one side only: {masked:,}")
        return lines


def unravel(flat: int, shape: tuple[int, ...]) -> Index:
    index: Index = ()
    for extent in shape[::-1]:
        index = (flat % extent, *index)
        flat //= extent
    return index


def _rounded_up(value: float) -> str:
    """Three digits that are not below `value`, so that pasting them does pass."""
    text = f"{value:.3g}"
    if float(text) >= value:
        return text
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(f'{float(digits) + 0.01:.2f}e{exponent}'):.3g}"
