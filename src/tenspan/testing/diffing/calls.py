"""Where dumps need not agree: in padding, and after other tokens."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.errors import Errors
from tenspan.testing.diffing.forks import Forks, are_of_other_tokens
from tenspan.testing.diffing.inputs import REORDERED_CACHE, WHOLE, Inputs
from tenspan.testing.diffing.names import earlier_uses, names_logits
from tenspan.testing.diffing.padding import (
    TOKENS,
    CallPadding,
    RowPadding,
    first_input,
    padding_of_call,
    padding_of_rows,
)

_PADDING_GAP = 4  # Rows of padding are this many times further off than the best tenth of all.


class _Timeline:
    """A dump's calls, and the one in which each of its tensors was computed."""

    def __init__(self, dump: Dump) -> None:
        self.inputs, self._names = dump.inputs() or Inputs(), dump.names

    @functools.cached_property
    def _places(self) -> dict[str | None, int]:
        return {name: place for place, name in enumerate([None, *self._names])}

    @functools.cached_property
    def _starts(self) -> list[int]:
        """It is empty if the dump has lost tensors or their order."""
        starts = [self._places.get(call.after, -1) for call in self.inputs.calls]
        return [] if -1 in starts or starts != sorted(starts) else starts

    def call_of(self, name: str) -> int | None:
        """The last one to start before a tensor was computed, or else the first."""
        if not self._starts or name not in self._places:
            return None
        return max(bisect.bisect_left(self._starts, self._places[name]) - 1, 0)

    def by_part(self) -> dict[tuple[str, int], int]:
        """The number of each part's first call, of its second, and so on."""
        counts = defaultdict[str, Iterator[int]](itertools.count)
        calls = enumerate(self.inputs.calls)
        return {(call.part, next(counts[call.part])): number for number, call in calls}

    def arguments(self, number: int) -> dict[object, Any]:
        return self.inputs.arguments(self.inputs.calls[number])

    def paddings_for(self, name: str) -> list[CallPadding]:
        """Those of the calls that a tensor may be of."""
        if (last := self.call_of(name)) is None:
            return self._paddings
        place, numbers = self._places[name], []
        for number in range(last, -1, -1):
            numbers.append(number)
            # After a call has returned, a tensor may come from it or from any before it.
            if place <= self._places.get(self.inputs.calls[number].until, 0):
                break
        # A wrapper that names no mask leaves that to the models inside it.
        calls = [(self.inputs.calls[number].part, self._paddings[number]) for number in numbers]
        is_wrapper = len(calls) > 1 and calls[-1][0] == WHOLE != calls[-2][0]
        return [
            each
            for _, each in (calls[:-1] if is_wrapper and not calls[-1][1].may_have_any else calls)
        ]

    @functools.cached_property
    def _paddings(self) -> list[CallPadding]:
        inputs = self.inputs
        found = [
            padding_of_call(
                inputs.arguments(call), call.part in inputs.with_encoder, call.part in inputs.own
            )
            for call in inputs.calls
        ]
        # A mask that pads every token is a mistake, and would leave nothing to compare.
        has_tokens = any(not is_pad.all() for each in found for is_pad in each.of_tokens)
        return found if has_tokens else [CallPadding([], [], each.is_unread) for each in found]


class Calls:
    """It reads the inputs only when it is asked."""

    def __init__(self, expected: Dump, others: Sequence[tuple[Dump, Mapping[str, str]]]) -> None:
        """Each of the `others` comes with its names for the expected tensors, in their order."""
        self._expected, self._others = expected, others
        self._last_padding: tuple[str | None, RowPadding] = None, RowPadding()

    @functools.cached_property
    def _timelines(self) -> list[_Timeline]:
        return [_Timeline(self._expected), *(_Timeline(dump) for dump, _ in self._others)]

    @functools.cached_property
    def first_unlike(self) -> int | None:
        """The number, from 0, of the first call that may continue other tokens in any dump."""
        expected, *others = self._timelines
        theirs = [(other, other.by_part()) for other in others]
        for key, number in expected.by_part().items():
            calls = (other.arguments(numbers[key]) for other, numbers in theirs if key in numbers)
            if any(_are_unlike(expected.arguments(number), call, key[1] > 0) for call in calls):
                # A call with nothing recorded before it is the first, even inside another.
                return 0 if expected.inputs.calls[number].after is None else number
        return None

    @functools.cached_property
    def _forked(self) -> set[str]:
        """Dumps that do not remember a call for each step show other tokens by their values."""
        expected, *others = self._timelines
        found: set[str] = set()
        steps = 1 + max(map(earlier_uses, filter(names_logits, self._order)), default=0)
        for (dump, partners), other in zip(self._others, others, strict=True):
            if min(len(expected.inputs.calls), len(other.inputs.calls)) < steps:
                forks = Forks(self._expected, dump, partners, self._order)
                found.update(
                    forks.later_names(), forks.early_outputs() if other is others[0] else ()
                )
        return found

    @functools.cached_property
    def _order(self) -> list[str]:
        return list(self._others[0][1])

    @property
    def other_tokens_start(self) -> str | None:
        """In words, if the dumps were alike at first."""
        if self.first_unlike:
            return f"call {self.first_unlike + 1}"
        return next((name for name in self._order if name in self._forked), None)

    def is_after_other_tokens(self, name: str) -> bool:
        """Whether the calls were alike at first, and no longer are at an expected tensor."""
        if name in self._forked:
            return True
        if not self.first_unlike:
            return False
        call = self._timelines[0].call_of(name)
        return (earlier_uses(name) if call is None else call) >= self.first_unlike

    def without_padding(self, name: str, t: Handle) -> Handle:
        """`t` is any dump's tensor for an expected name."""
        if (is_pad := self.padding(name)) is None or t.size % len(is_pad):
            return t
        values = np.array(asarray(t, device="cpu"), order="C")
        values.reshape(len(is_pad), -1)[is_pad] = 0
        return asarray(values)

    def padding(self, name: str) -> np.ndarray | None:
        """Whether each row of an expected tensor surely is padding."""
        return self._padding(name).is_pad

    def may_hide_padding(self, name: str) -> bool:
        """Whether other rows may be padding too, since no one mask is known to be the tensor's."""
        found = self._padding(name)
        return found.may_be_pad is not None or found.may_be_in_columns

    def may_be_in_padding(self, name: str, errors: Errors) -> bool:
        (_, may_be_pad, in_columns), rows = self._padding(name), errors.by_row
        if errors.tally.nonfinite_mismatches:
            return False
        if in_columns or may_be_pad is None or len(may_be_pad) != len(rows):
            return in_columns
        is_far = rows.max() > _PADDING_GAP * np.quantile(errors.live_rows, 0.1)
        return bool(is_far and may_be_pad[rows.argmax()])

    def _padding(self, name: str) -> RowPadding:
        """By the first dump that remembers its calls."""
        if self._last_padding[0] != name:  # A tensor is read from each dump in turn.
            own_names = [name, *(partners.get(name, name) for _, partners in self._others)]
            each = zip(self._timelines, own_names, strict=True)
            calls = next((line.paddings_for(own) for line, own in each if line.inputs.calls), [])
            found = RowPadding()
            if any(call.may_have_any for call in calls):
                found = padding_of_rows(calls, self._expected.describe(name)[0])
            self._last_padding = name, found
        return self._last_padding[1]


def _are_unlike(first: dict[object, Any], second: dict[object, Any], is_later: bool) -> bool:
    if is_later and are_of_other_tokens(first_input(second), first_input(first)):
        return True
    ours, theirs = _tokens(first), _tokens(second)
    if ours is None or theirs is None:
        return True  # Nothing says which beam each row of a reordered cache came from.
    return not all(np.array_equal(ours[name], theirs[name]) for name in ours.keys() & theirs)


def _tokens(call: dict[object, Any]) -> dict[str, np.ndarray] | None:
    """It is None after a reordered cache."""
    if any(isinstance(value, dict) and value == REORDERED_CACHE for value in call.values()):
        return None
    found = zip(TOKENS, (first_input(call), call.get(TOKENS[1])), strict=True)
    return {
        name: np.asarray(t).ravel()
        for name, t in found
        if isinstance(t, Handle) and t.dtype._category == "int"
    }
