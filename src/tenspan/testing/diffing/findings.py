"""What `diff` found, as plain data."""

import functools
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from tenspan.ops.comparison.report import Index
from tenspan.ops.comparison.result import Verdict, strict_json
from tenspan.testing.diffing.errors import RelativeErrors


@dataclass(frozen=True)
class TensorDiff:
    """One tensor's verdict. Its metrics are None if it is unmatched, empty or of another shape.

    The metrics are over the pairs that are finite on both sides. Indices are in `expected_shape`.

    - `name` and `actual_name` are its names in the two dumps. If only one has it, `name` is that.
    - `problem` says why it does not pass, or is None. `hint` may guess at the cause.
    - `verdict` is `"pass"`, `"fail"`, or `"inconclusive"` if rounding might explain the problem.
    - `expected_shape`, `actual_shape`, `expected_dtype`, `actual_dtype` and `count` say what was
      compared.
    - `rel_l2`, `worst_row` and `worst_column` are relative L2 errors, the last two at
      `worst_row_index` and `worst_column_index`. `limits` has the limit on each, under its name,
      or is None where an elementwise tolerance decides. `exceeded` names those over their limit.
    - `max_abs_error`, `max_abs_index`, `cosine` and `nan_count` are those of a `Comparison`.
    - `nonfinite_mismatches` counts the NaNs, and the infinities that do not match.
    - `mismatches` and `first_mismatches` count and list the elements outside an elementwise
      tolerance. Without one there is no count, and only the first non-finite ones are listed.
    - `noise_ratio`, which `diff` cannot measure, is `rel_l2` over what rounding explains.
    - `token_errors` is an array with the worst row's relative error at each token, or NaN where a
      value is not finite. The JSON leaves out this field, `exceeded` and `is_doubtful`.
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
    limits: RelativeErrors | None = None
    max_abs_error: float | None = None
    max_abs_index: Index | None = None
    cosine: float | None = None
    nan_count: int | None = None
    nonfinite_mismatches: int | None = None
    mismatches: int | None = None
    first_mismatches: tuple[Index, ...] = ()
    exceeded: tuple[str, ...] = field(default=(), repr=False)
    token_errors: np.ndarray | None = field(default=None, repr=False, compare=False)
    noise_ratio: float | None = None
    is_doubtful: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the tensor passed."""
        return self.problem is None

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fail"`, or `"inconclusive"` if the evidence supports neither."""
        return "pass" if self.ok else "inconclusive" if self.is_doubtful else "fail"

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON, which has no infinity or NaN: those become None."""
        names = ["name", "ok", "verdict", *(each.name for each in fields(self) if each.repr)]
        found = {name: getattr(self, name) for name in names}
        return dict(strict_json(found | {"limits": self.limits and self.limits._asdict()}))


@dataclass(frozen=True, repr=False)
class Findings:
    """The data of a `Diff`, which adds the ways to display it."""

    expected: str
    actual: str
    standard: str
    tensors: tuple[TensorDiff, ...]
    notes: tuple[str, ...]
    doubt: str | None = None
    remedy: str | None = None
    suspect: str | None = None
    unmatched: tuple[str, ...] = ()
    is_ranked: bool = False

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fail"`, or `"inconclusive"` if the evidence supports neither."""
        if self.bad:
            return "fail"
        if self.doubt or not all(self.tensors):
            return "inconclusive"
        return "pass" if any(tensor.count for tensor in self.tensors) else "fail"

    @property
    def ok(self) -> bool:
        """Whether something was compared, every tensor passed, and nothing leaves a doubt."""
        return self.verdict == "pass"

    @property
    def bad(self) -> list[str]:
        """The names of the faulty tensors, in order."""
        return [tensor.name for tensor in self.tensors if tensor.verdict == "fail"]

    @property
    def first_bad(self) -> str | None:
        """The name of the first faulty tensor. There is none unless the verdict is a failure."""
        return next(iter(self.bad), None)

    def tensor(self, name: str) -> TensorDiff:
        """The entry of `tensors` that has this name."""
        return self._by_name[name]

    @functools.cached_property
    def _by_name(self) -> dict[str, TensorDiff]:
        return {tensor.name: tensor for tensor in reversed(self.tensors)}


def focus(findings: Findings) -> TensorDiff | None:
    """The tensor that a report leads with."""
    suspect = None if findings.suspect is None else findings.tensor(findings.suspect)
    return next((tensor for tensor in findings.tensors if tensor.verdict == "fail"), suspect)


def relative_errors(tensor: TensorDiff) -> RelativeErrors | None:
    if tensor.rel_l2 is None or tensor.worst_row is None or tensor.worst_column is None:
        return None
    return RelativeErrors(tensor.rel_l2, tensor.worst_row, tensor.worst_column)
