"""The relative error of each row and each column, of which only the worst are kept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenspan._core.dtype import float32, float64
from tenspan._core.handle import Handle
from tenspan.ops.cpu.margins import squares
from tenspan.ops.tally import Tally
from tenspan.testing.dumps.blocks import (
    MOST_COLUMNS,
    array_blocks,
    blocks,
    is_complex,
    nonfinite_rows,
    row_count,
    stripes,
)

MOST_TOKEN_BINS = 128
BLOCK_BYTES = 8 << 20

# The squared errors, then the squared expected values, of some rows or columns.
Squares = NDArray[np.floating[Any]]


@dataclass(slots=True)
class Worst:
    """Among the rows, or the columns."""

    ratio: float = 0.0  # the largest relative error
    place: int = 0
    loudest_share: float = 0.0  # the largest share of the tensor's squared error
    loudest_place: int = 0

    def note(self, first: int, errors: Squares, ratios: Squares, error_norm: float) -> None:
        worst, loudest = int(ratios.argmax()), int(errors.argmax())
        if ratios[worst] > self.ratio:
            self.ratio, self.place = float(ratios[worst]), first + worst
        share = float(errors[loudest] ** 0.5 / error_norm) ** 2
        if share > self.loudest_share:
            self.loudest_share, self.loudest_place = share, first + loudest


class Margins:
    """The figures of two tensors of one shape, without axes of length 1, that `tally` describes.

    Tokens lie along the second-last axis. `by_token` has the worst row of each, or of each run,
    and NaN where a NaN or an infinity mismatches.
    """

    def __init__(self, actual: Handle, expected: Handle, tally: Tally) -> None:
        self.row, self.column = Worst(), Worst()
        self.tokens = expected.shape[-2] if expected.ndim > 1 else 1
        self.by_token = np.zeros(min(self.tokens, MOST_TOKEN_BINS))
        self._tally = tally
        if tally.error_norm:
            with np.errstate(all="ignore"):
                self._measure(actual, expected)
        if tally.nonfinite_mismatches:
            for rows in nonfinite_rows(actual, expected):
                self.by_token[self._bins(rows)] = np.nan

    def _measure(self, actual: Handle, expected: Handle) -> None:
        width = expected.shape[-1]
        floor = None
        whole_rows = None
        if width > MOST_COLUMNS:
            # Rows this long are few, so their sums can wait for the last stripe.
            whole_rows = np.zeros((2, row_count(expected)), np.longdouble)
            floor = self._sampled_floor(actual, expected)
        for first_column, *stripe in stripes(actual, expected):
            columns: Any = 0
            for first_row, rows, more_columns in self._squares(*stripe):
                columns += more_columns
                if whole_rows is None:
                    self._note_rows(first_row, rows)
                else:
                    whole_rows[:, first_row : first_row + rows.shape[1]] += rows
            errors, sizes = columns[0], columns[1]
            sizes = np.maximum(sizes, _floor(sizes) if floor is None else floor)
            self.column.note(first_column, errors, _ratios(errors, sizes), self._tally.error_norm)
        if whole_rows is not None:
            self._note_rows(0, whole_rows)

    def _sampled_floor(self, actual: Handle, expected: Handle) -> Any:
        # An odd step does not fall in with heads or blocks, whose sizes are even.
        key = (..., slice(None, None, math.ceil(expected.shape[-1] / MOST_COLUMNS) | 1))
        sample = self._squares(actual._select(key), expected._select(key))
        return _floor(sum(columns[1] for _, _, columns in sample))

    def _note_rows(self, first: int, rows: Squares) -> None:
        errors = rows[0]
        ratios = _ratios(errors, rows[1])
        self.row.note(first, errors, ratios, self._tally.error_norm)
        if first == 0 and len(ratios) == self.tokens == len(self.by_token):  # a bin for each row
            self.by_token[:] = ratios
        else:
            bins = self._bins(np.arange(first, first + len(ratios)))
            np.maximum.at(self.by_token, bins, ratios.astype(np.float64))

    def _bins(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return rows % self.tokens * len(self.by_token) // self.tokens

    def _squares(self, actual: Handle, expected: Handle) -> Iterator[tuple[int, Squares, Squares]]:
        """For each block of a stripe: its first row, its rows' squares, and its columns'."""
        dtypes = (actual.dtype, expected.dtype)
        norms = (self._tally.error_norm, self._tally.expected_norm or 1.0)
        if not is_complex(actual, expected) and all(1e-100 < norm < 1e100 for norm in norms):
            fits = all(dtype.bits <= 16 or dtype is float32 for dtype in dtypes)
            for first, *pair in blocks(actual, expected, float32 if fits else float64, BLOCK_BYTES):
                yield first, *squares(*pair)
        else:
            # No square of a double leaves the range of a long double.
            for first, errors, values in array_blocks(actual, expected, np.longdouble):
                both = np.abs([errors, values]) ** 2
                yield first, both.sum(2), both.sum(1)


def _floor(sizes: Any) -> Any:
    """The square of the columns' median norm, lest a nearly dead column make noise look large.

    Where most are exactly dead, as after a ReLU, it is the median of the others.
    """
    ordered = np.sort(sizes)  # np.median takes ten times as long on a few hundred values
    if ordered[len(ordered) // 2] == 0 < ordered[-1]:
        ordered = ordered[ordered > 0]
    low, high = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    return ((low**0.5 + high**0.5) / 2) ** 2


def _ratios(errors: Squares, sizes: Squares) -> Squares:
    ratios: Squares = np.fmax(np.sqrt(errors) / np.sqrt(sizes), 0)  # 0 / 0 is no error
    return ratios
