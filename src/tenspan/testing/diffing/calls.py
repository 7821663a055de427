"""What the inputs that dumps remember say of where they need not agree."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.inputs import REORDERED_CACHE, WHOLE, Inputs
from tenspan.testing.diffing.names import earlier_uses
from tenspan.testing.masks import padding_in

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("encoder_attention_mask", "attention_mask", "decoder_attention_mask")
_ENCODED = "encoder_hidden_states"  # A decoder that is called alone is given these.


class _Padding(NamedTuple):
    """Which of a call's tokens are padding."""

    of_tokens: list[np.ndarray]  # Those of an encoder and of its decoder.
    of_logits: list[np.ndarray]  # The last tokens alone, if only those have logits.


class _Timeline:
    """A dump's calls, and the one in which each of its tensors was computed."""

    def __init__(self, dump: Dump) -> None:
        self.inputs, self._names = dump.inputs() or Inputs(), dump.names

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        """It is empty if the dump has lost tensors or their order."""
        places = {name: place for place, name in enumerate([None, *self._names])}
        starts = [places.get(call.after, -1) for call in self.inputs.calls]
        if -1 in starts or starts != sorted(starts):
            return {}
        found = {name: bisect.bisect_left(starts, places[name]) - 1 for name in self._names}
        return {name: max(number, 0) for name, number in found.items()}

    def call_of(self, name: str) -> int | None:
        return self._numbers.get(name)

    def by_part(self) -> dict[tuple[str, int], int]:
        """The number of each part's first call, of its second, and so on."""
        counts = defaultdict[str, Iterator[int]](itertools.count)
        calls = enumerate(self.inputs.calls)
        return {(call.part, next(counts[call.part])): number for number, call in calls}

    def arguments(self, number: int) -> dict[object, Any]:
        return self.inputs.arguments(self.inputs.calls[number])

    def paddings_for(self, name: str) -> list[list[_Padding]]:
        """Those of the calls that a tensor may be of, and then of the whole model's last call."""
        if (number := self.call_of(name)) is None:
            return [self._paddings]
        calls = self.inputs.calls
        around = next((n for n in range(number, -1, -1) if calls[n].part == WHOLE), number)
        return [[self._paddings[n]] for n in dict.fromkeys([number, around])]

    @functools.cached_property
    def _paddings(self) -> list[_Padding]:
        inputs = self.inputs
        return [
            _padding_of(inputs.arguments(c), c.part in inputs.with_encoder) for c in inputs.calls
        ]


class Calls:
    """It reads the inputs only when it is asked."""

    def __init__(self, expected: Dump, others: Sequence[tuple[Dump, Mapping[str, str]]]) -> None:
        """Each of the `others` comes with its names for the expected tensors."""
        self._expected, self._others = expected, others
        self._last_padding: tuple[str | None, np.ndarray | None] = None, None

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
            if any(_are_unlike(expected.arguments(number), call) for call in calls):
                # A call with nothing recorded before it is the first, even inside another.
                return 0 if expected.inputs.calls[number].after is None else number
        return None

    def is_after_other_tokens(self, name: str) -> bool:
        """Whether the calls were alike at first, and no longer are at an expected tensor."""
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
        """Whether each row of an expected tensor is padding by every input that it may be of."""
        if self._last_padding[0] != name:  # A tensor is read from each dump in turn.
            self._last_padding = name, self._padding(name)
        return self._last_padding[1]

    def _padding(self, name: str) -> np.ndarray | None:
        """By the first dump that remembers its calls."""
        own_names = [name, *(partners.get(name, name) for _, partners in self._others)]
        each = zip(self._timelines, own_names, strict=True)
        groups = next((line.paddings_for(own) for line, own in each if line.inputs.calls), [])
        if not any(is_pad.any() for calls in groups for c in calls for is_pad in c.of_tokens):
            return None
        rows = self._expected.describe(name)[0][:-1]
        found = next(filter(None, ([*_fitted(calls, rows)] for calls in groups)), [])
        is_pad = np.all(found, 0)
        return is_pad if found and is_pad.any() and not is_pad.all() else None


def _fitted(calls: list[_Padding], rows: tuple[int, ...]) -> Iterator[np.ndarray]:
    """For each input that rows of this shape may be of, whether each of them is padding."""
    for each in calls:
        yield from (is_pad.ravel() for is_pad in each.of_logits if rows == is_pad.shape)
        for is_pad in each.of_tokens:
            if rows[:2] == is_pad.shape or (len(rows) == 1 and rows[0] == is_pad.size):
                yield is_pad.ravel().repeat(math.prod(rows[2:]))
            if len(rows) == 3 and rows[::2] == is_pad.shape:  # The heads come first.
                yield is_pad[:, None].repeat(rows[1], 1).ravel()


def _padding_of(call: dict[object, Any], has_encoder: bool) -> _Padding:
    """Only a mask's name says which of its values mean padding."""
    of_decoder = call.get(_TOKENS[1], call.get("labels") if has_encoder else None)
    ids = call.get(_ENCODED), _first_input(call), of_decoder
    found = []
    for own, name in zip(ids, _MASKS, strict=True):
        shape = own.shape[:2] if isinstance(own, Handle) and own.ndim >= 2 else None
        mask = call.get(name)
        is_pad = padding_in(np.asarray(mask), shape) if isinstance(mask, Handle) else None
        if is_pad is not None:
            found.append(is_pad)
        elif shape:
            found.append(np.zeros(shape, bool))
    kept = call.get("logits_to_keep")
    return _Padding(found, [each[:, -kept:] for each in found[-1:] if type(kept) is int and kept])


def _first_input(call: dict[object, Any]) -> Handle | None:
    """A model of the user's own may call its ids anything."""
    arrays = {name: value for name, value in call.items() if isinstance(value, Handle)}
    if known := [arrays[name] for name in (_TOKENS[0], "inputs_embeds") if name in arrays]:
        return known[0]
    others = (t for name, t in arrays.items() if name not in (*_MASKS, _ENCODED))
    return None if _TOKENS[1] in arrays else next(others, None)


def _are_unlike(first: dict[object, Any], second: dict[object, Any]) -> bool:
    ours, theirs = _tokens(first), _tokens(second)
    if ours is None or theirs is None:
        return True  # Nothing says which beam each row of a reordered cache came from.
    return not all(np.array_equal(ours[name], theirs[name]) for name in ours.keys() & theirs)


def _tokens(call: dict[object, Any]) -> dict[str, np.ndarray] | None:
    """It is None after a reordered cache."""
    if any(isinstance(value, dict) and value == REORDERED_CACHE for value in call.values()):
        return None
    found = zip(_TOKENS, (_first_input(call), call.get(_TOKENS[1])), strict=True)
    return {
        name: np.asarray(t).ravel()
        for name, t in found
        if isinstance(t, Handle) and t.dtype._category == "int"
    }
