"""What the inputs that two dumps remember say of where they need not agree."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tenspan._core.handle import Handle
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.inputs import REORDERED_CACHE, Inputs

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask")


class Calls:
    """It reads the inputs only when it is asked, which a diff that passes never does."""

    def __init__(self, expected: Dump, actual: Dump) -> None:
        self._dumps = expected, actual

    @functools.cached_property
    def _inputs(self) -> list[Inputs]:
        return [dump.inputs() or Inputs() for dump in self._dumps]

    @functools.cached_property
    def first_unlike(self) -> int | None:
        """The number, from 0, of the first call that may continue other tokens in the two."""
        expected, actual = (map(_tokens, inputs.arguments()) for inputs in self._inputs)
        for number, (ours, theirs) in enumerate(zip(expected, actual, strict=False)):
            # Nothing says which beam each row of a reordered cache came from.
            if ours is None or theirs is None:
                return number
            if not all(np.array_equal(ours[name], theirs[name]) for name in ours.keys() & theirs):
                return number
        return None

    def paddings(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """For each attention mask that fits a tensor, whether each of its rows is padding."""
        rows = shape[:-1]
        for is_pad in self._pads:
            batch, tokens = is_pad.shape
            if rows[:2] == is_pad.shape or math.prod(rows) == is_pad.size:
                yield is_pad.ravel().repeat(math.prod(rows) // is_pad.size)
            if len(rows) == 3 and rows[::2] == (batch, tokens):  # The heads come before the tokens.
                yield is_pad[:, None].repeat(rows[1], 1).ravel()

    @functools.cached_property
    def _pads(self) -> list[np.ndarray]:
        calls = (call for inputs in self._inputs for call in inputs.arguments())
        masks = (np.asarray(call[name]) for call in calls for name in _MASKS if name in call)
        return [m == 0 for m in masks if m.ndim == 2 and np.unique(m).tolist() == [0, 1]]


def _tokens(call: dict[object, Any]) -> dict[str, np.ndarray] | None:
    """It is None after a reordered cache."""
    if any(isinstance(value, dict) and value == REORDERED_CACHE for value in call.values()):
        return None
    arrays = {name: value for name, value in call.items() if isinstance(value, Handle)}
    found = {name: arrays[name] for name in _TOKENS if name in arrays}
    for name in list(arrays)[:1]:  # A model of the user's own may call its ids anything.
        if name not in (*_TOKENS, *_MASKS) and (name == 0 or not found):
            found[_TOKENS[0]] = arrays[name]
    return {name: np.asarray(t).ravel() for name, t in found.items() if t.dtype._category == "int"}
