"""The relative error of each row and each column, of which only the worst are kept."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenspan._core.dtype import bfloat16, float32, float64
from tenspan._core.handle import Handle
from tenspan.ops.comparison.elements import tally_elements
from tenspan.ops.comparison.tolerances import Tolerance
from tenspan.ops.cpu.margins import squares, squares_of_each
from tenspan.ops.tally import Tally, merge
from tenspan.testing.diffing import masks
from tenspan.testing.diffing.blocks import (
    MAX_COLUMNS,
    array_blocks,
    as_matrix,
    blocks,
    is_complex,
    is_one_block,
    nonfinite_rows,
    row_count,
    stripes,
    without_unit_axes,
)
from tenspan.testing.diffing.worst import WorstColumn, WorstRow
from tenspan.testing.masks import MILDEST_MASK

BLOCK_BYTES = 8 << 20
_NARROW_DTYPES, _NARROW_ELEMENTS = (float32, bfloat16), BLOCK_BYTES // 4

# The squared errors, then the squared expected values, of some rows or columns.
Squares = NDArray[np.floating[Any]]
# For each block of a stripe: its first row, its rows' squares, its columns', and maybe its tally.
Scan = Iterator[tuple[int, Squares, Squares, Tally | None]]
Scanner = Callable[[Handle, Handle], Scan]
# The rows' squares, the columns', and maybe the tally, of a pair that is one block.
Squared = tuple[Squares, Squares, Tally | None]


def norms(actual: Handle, expected: Handle) -> Tally:
    """The tally of a pair whose finite elements are not to be judged one by one."""
    return tally_elements(actual, expected, Tolerance(math.inf, 0.0), False, None)


def squared_together(pairs: Sequence[tuple[Handle, Handle]]) -> list[Squared | None]:
    """Squares the small pairs in one go, which keeps the threads busy. The others get None."""
    matrices = [_as_one_block(*pair) for pair in pairs]
    found = iter(squares_of_each(filter(None, matrices)))
    return [both and next(found) for both in matrices]


def _as_one_block(actual: Handle, expected: Handle) -> tuple[Handle, Handle] | None:
    shape = expected.shape
    if shape != actual.shape or not _is_narrow_on_cpu(actual, expected):
        return None
    if 1 in shape or not shape:
        actual, expected = without_unit_axes(actual), without_unit_axes(expected)
    if not is_one_block(expected, _NARROW_ELEMENTS):
        return None
    return as_matrix(actual, _NARROW_DTYPES), as_matrix(expected, _NARROW_DTYPES)


class Margins:
    """The figures of two tensors of one shape, without axes of length 1.

    Tokens lie along the second-last axis. `tally` and `squared` are found if they are not given.
    """

    __slots__ = ("_pair", "column", "row", "tally")

    def __init__(
        self, actual: Handle, expected: Handle, tally: Tally | None, squared: Squared | None
    ) -> None:
        shape = expected.shape
        self.row, self.column = WorstRow(shape[-2] if len(shape) > 1 else 1), WorstColumn()
        self._pair = actual, expected
        if squared is not None:
            rows, columns, own = squared
            self.row.note(0, rows)
            self.column.take_floor_from(columns)
            self.column.note(0, columns)
            tally = tally or own or norms(actual, expected)
        elif tally is None and _is_narrow_on_cpu(actual, expected):
            tally = self._measure(_scan_narrow) or norms(actual, expected)
        else:
            tally = tally or norms(actual, expected)
            if tally.error_norm:
                with np.errstate(all="ignore"):
                    self._measure(_scanner_for(actual, expected, tally))
        self.tally = tally
        if tally.nonfinite_mismatches:
            for numbers in nonfinite_rows(actual, expected):
                self.row.spoil(numbers)

    def look_beside_masks(self) -> float:
        """Where there are finite masks, raises the figures to those of the other elements.

        Gives the relative error of those elements, or 0 if there are no masks.
        """
        if self.column.largest < MILDEST_MASK**2 or not self.tally.error_norm:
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
        whole_rows = None
        if width > MAX_COLUMNS:
            # Rows this long are few, so their sums can wait for the last stripe.
            whole_rows = np.zeros((2, row_count(expected)), np.longdouble)
            self.column.take_floor_from(_sampled_columns(actual, expected, scan))
        parts: list[Tally | None] = []
        for first_column, ours, theirs in stripes(actual, expected):
            columns: Any = None
            for first_row, rows, more_columns, part in scan(ours, theirs):
                columns = more_columns if columns is None else columns + more_columns
                if whole_rows is None:
                    self.row.note(first_row, rows)
                else:
                    whole_rows[:, first_row : first_row + rows.shape[1]] += rows
                if part:
                    row, column = divmod(part.max_abs_index, columns.shape[1])
                    part.max_abs_index = (first_row + row) * width + first_column + column
                parts.append(part)
            if whole_rows is None:
                self.column.take_floor_from(columns)
            self.column.note(first_column, columns)
        if whole_rows is not None:
            self.row.note(0, whole_rows)
        if len(parts) > 1:
            return merge((part, int) for part in parts if part) if all(parts) else None
        return parts[0]


def _is_narrow(t: Handle) -> bool:
    """Whether float32 holds every value. If so, a double holds every square."""
    return t.dtype is float32 or t.dtype.bits <= 16


def _is_narrow_on_cpu(actual: Handle, expected: Handle) -> bool:
    on_cpu = actual.device.kind == expected.device.kind == "cpu"
    return on_cpu and _is_narrow(actual) and _is_narrow(expected)


def _scanner_for(actual: Handle, expected: Handle, tally: Tally) -> Scanner:
    if _is_narrow(actual) and _is_narrow(expected):
        return _scan_narrow
    in_range = all(1e-100 < norm < 1e100 for norm in (tally.error_norm, tally.expected_norm or 1))
    return _scan_wide if in_range and not is_complex(actual, expected) else _scan_extended


def _scan_narrow(actual: Handle, expected: Handle) -> Scan:
    for first, a, e in blocks(actual, expected, _NARROW_DTYPES, _NARROW_ELEMENTS):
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


def _sampled_columns(actual: Handle, expected: Handle, scan: Scanner) -> Any:
    # An odd step does not fall in with heads or blocks, whose sizes are even.
    key = (..., slice(None, None, math.ceil(expected.shape[-1] / MAX_COLUMNS) | 1))
    sample = scan(actual._select(key), expected._select(key))
    return sum(columns for _, _, columns, _ in sample)
