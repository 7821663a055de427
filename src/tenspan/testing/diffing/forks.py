"""Where a decode loop that dumps its own steps goes on from other tokens than the expected dump.

Such a dump does not remember its inputs. A changed token alone is no fork, as the loop may feed
both models the same tokens. It is one if the error then jumps.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.testing.diffing import tiles
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import MAX_CHOICES, shape_problem
from tenspan.testing.diffing.limits import FINE
from tenspan.testing.diffing.names import names_experts, names_layout, names_logits

OTHER_TOKEN = 0.1  # Another token changes a centred row by more than this.
FORK_FACTOR = 3  # It also multiplies the error of the steps before by more than this.


class _Rows(NamedTuple):
    """A value for each row of a pair, in the shape of its other axes."""

    errors: np.ndarray  # These are relative, and a whole row is centred first.
    has_other_top: np.ndarray  # A row of ids has one if it differs at all.
    ids: int  # It is 0 for scores.
    are_whole: bool  # Short rows may hold only the best few scores.


class Forks:
    """Of the expected dump and one other. `order` is that in which their tensors are judged."""

    def __init__(
        self, expected: Dump, other: Dump, partners: Mapping[str, str], order: Sequence[str]
    ) -> None:
        self._expected, self._other, self._partners = expected, other, partners
        self._names = [name for name in order if name in partners and not names_experts(name)]
        self._measured: dict[str, _Rows | None] = {}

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
        early = itertools.takewhile(self._expected.may_hold_integers, self._names)
        unlike = [name for name in early if self._changed_output(name)]
        each = map(self._rows, self._names if unlike else ())
        if any(rows and not rows.ids and rows.errors.min() > FINE for rows in each):
            yield from unlike

    def _changed_output(self, name: str) -> int:
        """Its number of ids, if the model chose them and they differ. Otherwise it is 0."""
        is_output = self._expected.may_hold_integers(name) and not names_layout(name)
        rows = self._rows(name) if is_output else None
        return rows.ids if rows is not None and rows.has_other_top.any() else 0

    def _shown_fork(self) -> str | None:
        """The first tensor whose error jumps after a changed token."""
        previous, error_at_change, steps = None, None, 0
        for name in self._names:
            is_read = error_at_change is not None or names_logits(name)
            rows = self._rows(name) if is_read or self._expected.may_hold_integers(name) else None
            before, previous = previous, name
            if rows is None:
                continue
            if rows.ids:
                scores = self._rows(before) if before and rows.has_other_top.any() else None
                if scores is not None and not scores.ids:
                    error_at_change = _last(scores.errors).max()
                elif rows.ids == 1 and rows.has_other_top.any():
                    error_at_change = 0.0  # The first step's token may come before its scores.
            elif error_at_change is not None and rows.errors.max() > _after_fork(error_at_change):
                return name
            elif names_logits(name) and rows.are_whole:
                if _forks_within(rows.errors, rows.has_other_top):
                    return name
                has_changed, steps = _last(rows.has_other_top).any(), steps + rows.errors.size
                error_at_change = _last(rows.errors).max() if has_changed else None
        return self._fork_by_output(steps)

    def _fork_by_output(self, steps: int) -> str | None:
        """If there are logits for fewer `steps` than an output has, only its ids show a fork."""
        ids = sum(map(self._changed_output, self._names))
        far = next(filter(self._is_far, self._names), None) if ids > max(steps, 1) else None
        if far is None or (rows := self._rows(far)) is None:
            return None
        # A tensor that has every step must start well.
        return far if rows.errors.size < ids or rows.errors.flat[0] <= OTHER_TOKEN else None

    def _rows(self, name: str) -> _Rows | None:
        if name not in self._measured:
            actual, expected = self._other.read(self._partners[name]), self._expected.read(name)
            self._measured[name] = _rows(actual, expected)
        return self._measured[name]


def are_of_other_tokens(actual: Handle | None, expected: Handle | None) -> bool:
    """For a later call's inputs, if those are embeddings."""
    rows = None if actual is None or expected is None else _rows(actual, expected)
    return rows is not None and not rows.ids and rows.errors.max() > FORK_FACTOR * OTHER_TOKEN


def _after_fork(earlier_error: float) -> float:
    return max(OTHER_TOKEN, FORK_FACTOR * earlier_error)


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
    stays = max(float(np.median(later)), later[:2].min()) > FORK_FACTOR * usual
    return bool(stays and earlier[-1] <= _after_fork(usual) < later[0])


def _rows(actual: Handle, expected: Handle) -> _Rows | None:
    if shape_problem(actual, expected) or not expected.size or tiles.is_complex(actual, expected):
        return None
    shape, are_ids = expected.shape or (1,), expected.dtype._category != "float"
    errors, has_other_top = np.zeros(shape[:-1]), np.zeros(shape[:-1], bool)
    are_whole = shape[-1] > MAX_CHOICES
    size: Callable[..., np.ndarray] = np.std if are_whole else np.linalg.norm
    for rows, a, e in tiles.array_tiles(actual.reshape(shape), expected.reshape(shape)):
        has_other_top.reshape(-1)[rows] = (a != e).any(1) if are_ids else a.argmax(1) != e.argmax(1)
        a, e = tiles.without_masks(a, e, None)
        with np.errstate(all="ignore"):
            ratios = size(a - e, axis=1) / size(e, axis=1)
        errors.reshape(-1)[rows] = np.nan_to_num(ratios).clip(max=1e30)  # Later sums stay finite.
    return _Rows(errors, has_other_top, expected.size * are_ids, are_whole)
