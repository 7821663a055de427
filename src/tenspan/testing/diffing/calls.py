"""What the inputs that dumps remember say of where they need not agree."""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.inputs import REORDERED_CACHE, Inputs
from tenspan.testing.diffing.names import earlier_uses, first_use
from tenspan.testing.masks import padding_in

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask")


class _Padding(NamedTuple):
    """Which of a call's tokens are padding."""

    of_tokens: list[np.ndarray]  # Those of an encoder and of its decoder.
    of_logits: list[np.ndarray]  # The last tokens alone, if only those have logits.


class Calls:
    """It reads the inputs only when it is asked. The expected dump comes first."""

    def __init__(self, *dumps: Dump) -> None:
        self._dumps = dumps
        self._last_padding: tuple[str | None, np.ndarray | None] = None, None

    @functools.cached_property
    def _inputs(self) -> list[Inputs]:
        return [dump.inputs() or Inputs() for dump in self._dumps]

    @functools.cached_property
    def first_unlike(self) -> int | None:
        """The number, from 0, of the first call that may continue other tokens in any dump."""
        expected, *others = (inputs.arguments() for inputs in self._inputs)
        for number, call in enumerate(expected):
            if any(_are_unlike(call, other[number]) for other in others if number < len(other)):
                return number
        return None

    def is_after_other_tokens(self, name: str) -> bool:
        """Whether the calls were alike at first, and no longer are at an expected tensor."""
        if not self.first_unlike:
            return False
        call = self._call_of(name)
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
        call = self._call_of(name)
        calls = self._paddings if call is None else [self._paddings[call]]
        if not any(is_pad.any() for each in calls for is_pad in each.of_tokens):
            return None
        rows, found = self._dumps[0].describe(name)[0][:-1], []
        for each in calls:
            found += [is_pad.ravel() for is_pad in each.of_logits if rows == is_pad.shape]
            for is_pad in each.of_tokens:
                if rows[:2] == is_pad.shape or (len(rows) == 1 and rows[0] == is_pad.size):
                    found.append(is_pad.ravel().repeat(math.prod(rows[2:])))
                if len(rows) == 3 and rows[::2] == is_pad.shape:  # The heads come first.
                    found.append(is_pad[:, None].repeat(rows[1], 1).ravel())
        is_pad = np.all(found, 0)
        return is_pad if found and is_pad.any() and not is_pad.all() else None

    def _call_of(self, name: str) -> int | None:
        """It is known only for a module that runs equally often in each call."""
        count = len(self._paddings)
        per_call, others = divmod(self._uses[first_use(name)], count or 1)
        is_known = per_call and not others and earlier_uses(name) < per_call * count
        return earlier_uses(name) // per_call if is_known else None

    @functools.cached_property
    def _uses(self) -> Counter[str]:
        return Counter(map(first_use, self._dumps[0].names))

    @functools.cached_property
    def _paddings(self) -> list[_Padding]:
        """For each call, by the first dump that remembers its calls."""
        inputs = next((each for each in self._inputs if each.calls), Inputs())
        return [_padding_of(call, inputs.has_encoder) for call in inputs.arguments()]


def _padding_of(call: dict[object, Any], has_encoder: bool) -> _Padding:
    """Only a mask's name says which of its values mean padding."""
    ids = _first_input(call), call.get(_TOKENS[1], call.get("labels") if has_encoder else None)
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
    others = (t for name, t in arrays.items() if name not in _MASKS)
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
