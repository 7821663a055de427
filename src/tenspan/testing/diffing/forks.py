"""Where a decode loop that dumps its own steps goes on from other tokens than the expected dump.

Such a dump does not remember its inputs. A changed token alone is no fork, as the loop may feed
both models the same tokens. It is one if the error then jumps.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.testing.diffing import tiles
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import shape_problem
from tenspan.testing.diffing.names import names_experts, names_logits, names_tokens

OTHER_TOKEN = 0.1  # Another token changes a centred row by more than this.
JUMP = 3


class _Rows(NamedTuple):
    """A value for each row of a pair, in the shape of its other axes."""

    errors: np.ndarray  # These are relative, after each row is centred.
    has_other_top: np.ndarray  # A row of ids has one if it differs at all.
    are_ids: bool


def first_fork(expected: Dump, other: Dump, partners: Mapping[str, str]) -> str | None:
    """The first expected tensor that may come from other tokens in the other dump."""

    def pair(name: str) -> tuple[Handle, Handle]:
        return other.read(partners[name]), expected.read(name)

    previous, error_at_change = None, None
    for name in (name for name in expected.names if name in partners and not names_experts(name)):
        is_read = error_at_change is not None or names_logits(name) or names_tokens(name)
        rows, before = _rows(*pair(name)) if is_read else None, previous
        previous = name
        if rows is None:
            continue
        if rows.are_ids:
            # Ids that no scores come before are the input.
            scores = _rows(*pair(before)) if before and rows.has_other_top.any() else None
            if scores is not None and not scores.are_ids:
                error_at_change = _last(scores.errors).max()
        elif error_at_change is not None and rows.errors.max() > _after_fork(error_at_change):
            return name
        elif names_logits(name):
            if _forks_within(rows.errors, rows.has_other_top):
                return name
            has_changed = _last(rows.has_other_top).any()
            error_at_change = _last(rows.errors).max() if has_changed else None
    return None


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
    return _Rows(errors, has_other_top, are_ids)
