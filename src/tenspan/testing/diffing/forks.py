"""Where a decode loop that dumps its own steps goes on from other tokens than the expected dump.

Such a dump does not remember its inputs. A changed token alone is no fork, as the loop may feed
both models the same tokens. It is one if the error then jumps.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.testing.diffing import tiles
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import shape_problem
from tenspan.testing.diffing.limits import FINE
from tenspan.testing.diffing.names import names_experts, names_logits, names_output, names_tokens

OTHER_TOKEN = 0.1  # Another token changes a centred row by more than this.
JUMP = 3


class _Rows(NamedTuple):
    """A value for each row of a pair, in the shape of its other axes."""

    errors: np.ndarray  # These are relative, after each row is centred.
    has_other_top: np.ndarray  # A row of ids has one if it differs at all.
    ids: int  # It is 0 for scores.


class Forks:
    """Of the expected dump and one other. `order` is that in which their tensors are judged."""

    def __init__(
        self, expected: Dump, other: Dump, partners: Mapping[str, str], order: Sequence[str]
    ) -> None:
        self._expected, self._other, self._partners = expected, other, partners
        self._names = [name for name in order if name in partners and not names_experts(name)]

    def later_names(self) -> Iterator[str]:
        """The expected tensors that may come from other tokens."""
        if (last := self._shown_fork()) is None:
            return
        # A dump may list each kind of tensor apart, so that later steps come before that one.
        start = next((name for name in self._until(last) if self._is_far(name)), last)
        yield from itertools.dropwhile(start.__ne__, self._names)

    def _until(self, last: str) -> Iterator[str]:
        return itertools.takewhile(last.__ne__, self._names)

    def _is_far(self, name: str) -> bool:
        rows = self._rows(name)
        return rows is not None and not rows.ids and rows.errors.max() > OTHER_TOKEN

    def early_outputs(self) -> Iterator[str]:
        """Ids that differ, and are listed before the rounded scores that chose them."""
        early = itertools.takewhile(names_tokens, self._names)
        unlike = [n for n in early if names_output(n) and self._has_other_ids(n)]
        each = map(self._rows, self._names if unlike else ())
        if any(rows and not rows.ids and rows.errors.min() > FINE for rows in each):
            yield from unlike

    def _has_other_ids(self, name: str, least: int = 1) -> bool:
        rows = self._rows(name)
        return rows is not None and rows.ids >= least and bool(rows.has_other_top.any())

    def _shown_fork(self) -> str | None:
        """The first tensor whose error jumps after a changed token."""
        previous, error_at_change, steps = None, None, 0
        for name in self._names:
            is_read = error_at_change is not None or names_logits(name) or names_tokens(name)
            rows, before = self._rows(name) if is_read else None, previous
            previous = name
            if rows is None:
                continue
            if rows.ids:
                # Ids that no scores come before are the input.
                scores = self._rows(before) if before and rows.has_other_top.any() else None
                if scores is not None and not scores.ids:
                    error_at_change = _last(scores.errors).max()
            elif error_at_change is not None and rows.errors.max() > _after_fork(error_at_change):
                return name
            elif names_logits(name):
                if _forks_within(rows.errors, rows.has_other_top):
                    return name
                has_changed, steps = _last(rows.has_other_top).any(), steps + rows.errors.size
                error_at_change = _last(rows.errors).max() if has_changed else None
        return self._fork_by_output() if steps <= 1 else None

    def _fork_by_output(self) -> str | None:
        """Without each step's logits, only the ids of a whole output show a fork."""
        outputs = (name for name in self._names if names_output(name))
        output = next((name for name in outputs if self._has_other_ids(name, 2)), None)
        far = next(filter(self._is_far, self._names), None) if output else None
        if not (output and far and (ids := self._rows(output)) and (rows := self._rows(far))):
            return None
        is_later_step = rows.errors.size < ids.ids and far != self._names[0]
        return far if is_later_step or rows.errors.flat[0] <= OTHER_TOKEN else None

    def _rows(self, name: str) -> _Rows | None:
        return _rows(self._other.read(self._partners[name]), self._expected.read(name))


def _after_fork(earlier_error: float) -> float:
    return max(OTHER_TOKEN, JUMP * earlier_error)


def _last(values: np.ndarray) -> np.ndarray:
    """Those of the rows that choose each sequence's next token."""
    return values[:, -1] if values.ndim == 2 else values


def _forks_within(all_errors: np.ndarray, has_other_top: np.ndarray) -> bool:
    """Whether a tensor stacks the steps of a loop that forks, along any of its axes."""
    for axis, length in enumerate(all_errors.shape):
        errors, changes = (
            np.moveaxis(each, axis, -1).reshape(-1, length) for each in (all_errors, has_other_top)
        )
        for sequence, step in np.argwhere(changes[:, :-1] & (errors[:, 1:] > OTHER_TOKEN)):
            earlier, later = np.split(errors[sequence], [step + 1])
            if _jumps_for_good(earlier, later):
                return True
    return False


def _jumps_for_good(earlier: np.ndarray, later: np.ndarray) -> bool:
    usual = float(np.median(earlier))
    return bool(earlier[-1] <= _after_fork(usual) < later[0] and np.median(later) > JUMP * usual)


def _rows(actual: Handle, expected: Handle) -> _Rows | None:
    if shape_problem(actual, expected) or not expected.size or tiles.is_complex(actual, expected):
        return None
    shape, are_ids = expected.shape or (1,), expected.dtype._category != "float"
    errors, has_other_top = np.zeros(shape[:-1]), np.zeros(shape[:-1], bool)
    for rows, a, e in tiles.array_tiles(actual.reshape(shape), expected.reshape(shape)):
        has_other_top.reshape(-1)[rows] = (a != e).any(1) if are_ids else a.argmax(1) != e.argmax(1)
        a, e = tiles.without_masks(a, e, None)
        with np.errstate(all="ignore"):
            errors.reshape(-1)[rows] = np.nan_to_num((a - e).std(1) / e.std(1))
    return _Rows(errors, has_other_top, expected.size * are_ids)
