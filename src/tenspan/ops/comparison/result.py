"""What the results of `compare`, `diff` and `verify` have in common."""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

Verdict = Literal["pass", "fail", "inconclusive"]


class Result(metaclass=abc.ABCMeta):
    """The outcome of a check. It is truthy when the check passed, and prints as a report."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def ok(self) -> bool:
        """Whether the check passed."""

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fail"`, or `"inconclusive"` if the evidence supports neither."""
        return "pass" if self.ok else "fail"

    def check(self) -> None:
        """Raises an `AssertionError` with the printed report, unless the check passed."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON, which has no infinity or NaN: those become None."""
        return dict(strict_json({"ok": self.ok, "verdict": self.verdict, **self._json_fields()}))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(self._report_lines())

    @abc.abstractmethod
    def _json_fields(self) -> Mapping[str, object]:
        """The entries of `to_dict` after `verdict`. They may hold tuples, arrays and NaNs."""

    @abc.abstractmethod
    def _report_lines(self) -> Iterable[str]:
        """The lines of the printed report."""


def strict_json(value: object) -> Any:
    """`value` as plain dicts, lists and numbers, with None in place of infinity and NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
