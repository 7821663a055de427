"""What `diff` found."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenspan.ops.comparison.result import strict_json
from tenspan.testing.diffing.limits import Figures

Index = tuple[int, ...]

LABELS = {"rel_l2": "rel L2", "worst_row": "worst row", "worst_column": "worst column"}


def percent(ratio: float) -> str:
    if not math.isfinite(ratio):
        return str(ratio)
    return f"{100 * ratio:,.0f}%" if 1 <= ratio < 1e4 else f"{100 * ratio:.3g}%"


@dataclass(frozen=True)
class TensorDiff:
    """One tensor's verdict. Its figures are None if it is unmatched, empty or of another shape.

    They are over the pairs that are finite on both sides, and indices are in `expected_shape`.

    - `name` and `actual_name`: its names in the two dumps. If only one has it, `name` is that.
    - `problem`: why it fails, or None. `hint`: a likely cause, for the first bad tensor alone.
    - `expected_shape`, `actual_shape`, `expected_dtype`, `actual_dtype`, `count`: what was
      compared.
    - `rel_l2`, `worst_row` and `worst_column`: relative L2 errors, the last two at
      `worst_row_index` and `worst_column_index`. `limits` has the limit on each, under its name,
      or is None where an elementwise tolerance decides.
    - `max_abs_error`, `max_abs_index`, `cosine`, `nan_count`: as in a `Comparison`.
    - `nonfinite_mismatches`: how many NaNs there are, and infinities that do not match.
    - `mismatches`, `first_mismatches`: the elements outside an elementwise tolerance. Without one,
      there is no count, and only the first non-finite ones are listed.
    """

    name: str
    actual_name: str | None = None
    problem: str | None = None
    hint: str | None = None
    expected_shape: Index | None = None
    actual_shape: Index | None = None
    expected_dtype: str | None = None
    actual_dtype: str | None = None
    count: int = 0
    rel_l2: float | None = None
    worst_row: float | None = None
    worst_row_index: Index | None = None
    worst_column: float | None = None
    worst_column_index: int | None = None
    limits: Figures | None = None
    max_abs_error: float | None = None
    max_abs_index: Index | None = None
    cosine: float | None = None
    nan_count: int | None = None
    nonfinite_mismatches: int | None = None
    mismatches: int | None = None
    first_mismatches: tuple[Index, ...] = ()
    _expected_norm: float = field(default=0.0, repr=False)
    _tokens: int = field(default=0, repr=False)
    _by_token: NDArray[np.float64] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def _with(cls, fields: dict[str, Any]) -> "TensorDiff":
        """A frozen class sets its fields one by one, which takes as long as a small tensor."""
        tensor = object.__new__(cls)
        object.__setattr__(tensor, "__dict__", fields)
        return tensor

    @property
    def ok(self) -> bool:
        """Whether the tensor passed."""
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The figures as strict JSON, which has no infinity or NaN: those become None."""
        names = [each.name for each in dataclasses.fields(self) if not each.name.startswith("_")]
        found = {name: getattr(self, name) for name in ["name", "ok", *names]}
        return dict(strict_json(found | {"limits": self.limits and self.limits._asdict()}))

    @property
    def _figures(self) -> Figures | None:
        if self.rel_l2 is None or self.worst_row is None or self.worst_column is None:
            return None
        return Figures(self.rel_l2, self.worst_row, self.worst_column)


def first_failure(tensors: Iterable[TensorDiff]) -> TensorDiff | None:
    return next((tensor for tensor in tensors if not tensor.ok), None)


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` found. It is truthy when it passes, and prints as a report.

    `tensors` has a `TensorDiff` for each name, in execution order, with the names that only one
    dump has at its end. `expected` and `actual` name the dumps, `standard` says in words where the
    limits came from, and `notes` are remarks on the result.
    """

    expected: str
    actual: str
    standard: str
    tensors: tuple[TensorDiff, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether something was compared, and every tensor passed."""
        return all(self.tensors) and any(tensor.count for tensor in self.tensors)

    @property
    def first_bad(self) -> str | None:
        """The name of the first tensor that failed."""
        bad = first_failure(self.tensors)
        return None if bad is None else bad.name

    def check(self) -> None:
        """Raise an `AssertionError` with the report, unless the diff passed."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON, which has no infinity or NaN: those become None."""
        return {
            "ok": self.ok,
            "first_bad": self.first_bad,
            "expected": self.expected,
            "actual": self.actual,
            "standard": self.standard,
            "notes": list(self.notes),
            "tensors": [tensor.to_dict() for tensor in self.tensors],
        }

    def to_html(self) -> str:
        """The report as one self-contained page."""
        from tenspan.testing.diffing.page import page

        return page(self)

    def tensor(self, name: str) -> TensorDiff:
        """The entry of `tensors` that has this name."""
        return self._by_name[name]

    @functools.cached_property
    def _by_name(self) -> dict[str, TensorDiff]:
        return {tensor.name: tensor for tensor in reversed(self.tensors)}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        from tenspan.testing.diffing.wording import lines

        return "\n".join(line.text for line in lines(self))
