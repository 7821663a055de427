"""The relative error of each row and each column, of which only the worst are kept."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenspan._core.dtype import bfloat16, float32, float64
from tenspan._core.handle import Handle
from tenspan.ops.compare import tally_elements
from tenspan.ops.cpu.margins import relative_errors, squares
from tenspan.ops.tally import Tally, merge
from tenspan.ops.tolerances import Tolerance
from tenspan.testing.dumps import masks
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
# For each block of a stripe: its first row, its rows' squares, its columns', and maybe its tally.
Scan = Iterator[tuple[int, Squares, Squares, Tally | None]]
Scanner = Callable[[Handle, Handle], Scan]


def norms(actual: Handle, expected: Handle) -> Tally:
    """The tally of a pair whose finite elements are not to be judged one by one."""
    return tally_elements(actual, expected, Tolerance(math.inf, 0.0), False, None)


@dataclass(slots=True)
class Worst:
    """Among the rows, or the columns."""

    ratio: float = 0.0  # the largest relative error
    place: int = 0
    loudest_error: Any = 0.0  # the largest norm of an error
    loudest_place: int = 0

    def note(self, first: int, sums: Squares, floor: Any = 0.0) -> NDArray[np.float64]:
        """Gives the relative errors."""
        ratios, worst, loudest = relative_errors(sums, floor)
        if (ratio := ratios.item(worst)) > self.ratio:
            self.ratio, self.place = ratio, first + worst
        if (error := sums.item(0, loudest) ** 0.5) > self.loudest_error:
            self.loudest_error, self.loudest_place = error, first + loudest
        return ratios


class Margins:
    """The figures of two tensors of one shape, without axes of length 1.

    Tokens lie along the second-last axis. `by_token` has the worst row of each, or of each run,
    and NaN where a NaN or an infinity mismatches. `tally` is found if it is not given.
    """

    def __init__(self, actual: Handle, expected: Handle, tally: Tally | None) -> None:
        self.row, self.column = Worst(), Worst()
        self.tokens = expected.shape[-2] if expected.ndim > 1 else 1
        self.by_token = np.zeros(min(self.tokens, MOST_TOKEN_BINS))
        self._pair = actual, expected
        self._largest_column: Any = 0.0  # squared
        on_cpu = actual.device.kind == expected.device.kind == "cpu"
        if tally is None and on_cpu and _is_narrow(actual) and _is_narrow(expected):
            tally = self._measure(_scan_narrow) or norms(actual, expected)
        else:
            tally = tally or norms(actual, expected)
            if tally.error_norm:
                with np.errstate(all="ignore"):
                    self._measure(_scanner_for(actual, expected, tally))
        self.tally = tally
        if tally.nonfinite_mismatches:
            for rows in nonfinite_rows(actual, expected):
                self.by_token[self._bins(rows)] = np.nan

    def look_beside_masks(self) -> float:
        """Where there are finite masks, raises the figures to those of the other elements.

        Gives the relative error of those elements, or 0 if there are no masks.
        """
        if self._largest_column < masks.MILDEST_MASK**2 or not self.tally.error_norm:
            return 0.0
        with np.errstate(all="ignore"):
            if not masks.has_masks(*self._pair):
                return 0.0
            rest = self._measure(_scan_unmasked)
        if rest is None:  # an error's square overflowed
            return math.inf
        return rest.error_norm / (rest.expected_norm or self.tally.expected_norm)

    def _measure(self, scan: Scanner) -> Tally | None:
        """Gives the tally, if the scan has one for every block."""
        actual, expected = self._pair
        width = expected.shape[-1]
        floor = whole_rows = None
        if width > MOST_COLUMNS:
            # Rows this long are few, so their sums can wait for the last stripe.
            whole_rows = np.zeros((2, row_count(expected)), np.longdouble)
            floor = _sampled_floor(actual, expected, scan)
        parts: list[Tally | None] = []
        for first_column, ours, theirs in stripes(actual, expected):
            columns: Any = None
            for first_row, rows, more_columns, part in scan(ours, theirs):
                columns = more_columns if columns is None else columns + more_columns
                if whole_rows is None:
                    self._note_rows(first_row, rows)
                else:
                    whole_rows[:, first_row : first_row + rows.shape[1]] += rows
                if part:
                    row, column = divmod(part.max_abs_index, columns.shape[1])
                    part.max_abs_index = (first_row + row) * width + first_column + column
                parts.append(part)
            sizes = columns[1]
            self.column.note(first_column, columns, _floor(sizes) if floor is None else floor)
            self._largest_column = max(self._largest_column, sizes.item(sizes.argmax()))
        if whole_rows is not None:
            self._note_rows(0, whole_rows)
        if len(parts) > 1:
            return merge((part, int) for part in parts if part) if all(parts) else None
        return parts[0]

    def _note_rows(self, first: int, rows: Squares) -> None:
        ratios = self.row.note(first, rows)
        if first == 0 and len(ratios) == self.tokens == len(self.by_token):  # a bin for each row
            np.maximum(self.by_token, ratios, out=self.by_token)
        else:
            np.maximum.at(self.by_token, self._bins(np.arange(first, first + len(ratios))), ratios)

    def _bins(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return rows % self.tokens * len(self.by_token) // self.tokens


def _is_narrow(t: Handle) -> bool:
    """Whether float32 holds every value. If so, a double holds every square."""
    return t.dtype is float32 or t.dtype.bits <= 16


def _scanner_for(actual: Handle, expected: Handle, tally: Tally) -> Scanner:
    if _is_narrow(actual) and _is_narrow(expected):
        return _scan_narrow
    in_range = all(1e-100 < norm < 1e100 for norm in (tally.error_norm, tally.expected_norm or 1))
    return _scan_wide if in_range and not is_complex(actual, expected) else _scan_extended


def _scan_narrow(actual: Handle, expected: Handle) -> Scan:
    for first, a, e in blocks(actual, expected, (float32, bfloat16), BLOCK_BYTES // 4):
        yield first, *squares(a, e)


def _scan_wide(actual: Handle, expected: Handle) -> Scan:
    for first, a, e in blocks(actual, expected, (float64,), BLOCK_BYTES // 8):
        yield first, *squares(a, e)


def _scan_unmasked(actual: Handle, expected: Handle) -> Scan:
    for first, a, e in masks.unmasked_blocks(actual, expected):
        yield first, *squares(a, e)


def _scan_extended(actual: Handle, expected: Handle) -> Scan:
    """No square of a double leaves the range of a long double."""
    for first, errors, values in array_blocks(actual, expected, np.longdouble):
        both = np.abs([errors, values]) ** 2
        yield first, both.sum(2), both.sum(1), None


def _sampled_floor(actual: Handle, expected: Handle, scan: Scanner) -> Any:
    # An odd step does not fall in with heads or blocks, whose sizes are even.
    key = (..., slice(None, None, math.ceil(expected.shape[-1] / MOST_COLUMNS) | 1))
    sample = scan(actual._select(key), expected._select(key))
    return _floor(sum(columns[1] for _, _, columns, _ in sample))


def _floor(sizes: Any) -> Any:
    """The square of the columns' median norm, lest a nearly dead column make noise look large.

    Where most are exactly dead, as after a ReLU, it is the median of the others.
    """
    ordered = sizes.copy()
    ordered.sort()  # np.median takes ten times as long on a few hundred values
    if ordered.item(len(ordered) // 2) == 0 < ordered.item(-1):
        ordered = ordered[ordered > 0]
    low, high = ordered.item((len(ordered) - 1) // 2), ordered.item(len(ordered) // 2)
    return ((low**0.5 + high**0.5) / 2) ** 2
