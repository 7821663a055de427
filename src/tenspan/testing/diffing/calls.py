"""What the inputs that dumps remember say of where they need not agree."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.inputs import REORDERED_CACHE, Inputs

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask")


class Calls:
    """It reads the inputs only when it is asked. The expected dump comes first."""

    def __init__(self, *dumps: Dump) -> None:
        self._dumps = dumps

    @functools.cached_property
    def _inputs(self) -> list[Inputs]:
        return [dump.inputs() or Inputs() for dump in self._dumps]

    @functools.cached_property
    def first_unlike(self) -> int | None:
        """The number, from 0, of the first call that may continue other tokens in any dump."""
        expected, *others = ([*map(_tokens, inputs.arguments())] for inputs in self._inputs)
        unlike = (
            number
            for other in others
            for number, (ours, theirs) in enumerate(zip(expected, other, strict=False))
            # Nothing says which beam each row of a reordered cache came from.
            if ours is None
            or theirs is None
            or not all(np.array_equal(ours[name], theirs[name]) for name in ours.keys() & theirs)
        )
        return min(unlike, default=None)

    def padding(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Whether each row of such a tensor is padding by every input that it could belong to."""
        rows, found = shape[:-1], []
        for is_pad in self._pads.values():
            if rows[:2] == is_pad.shape or (len(rows) == 1 and rows[0] == is_pad.size):
                found.append(is_pad.ravel().repeat(math.prod(rows[2:])))
            if len(rows) == 3 and rows[::2] == is_pad.shape:  # The heads come before the tokens.
                found.append(is_pad[:, None].repeat(rows[1], 1).ravel())
        is_pad = np.all(found, 0)
        return is_pad if found and is_pad.any() and not is_pad.all() else None

    def without_padding(self, t: Handle) -> Handle:
        if (is_pad := self.padding(t.shape)) is None:
            return t
        values = np.array(asarray(t, device="cpu"))
        values[is_pad.reshape(t.shape[:-1])] = 0
        return asarray(values)

    @functools.cached_property
    def _pads(self) -> dict[tuple[int, ...], np.ndarray]:
        """By the shape of the tokens, the places that are padding in every input of that shape."""
        found: dict[tuple[int, ...], np.ndarray] = {}
        calls = (call for inputs in self._inputs for call in inputs.arguments())
        for is_pad in (each for call in calls for each in _pads(call)):
            found[is_pad.shape] = is_pad & found.get(is_pad.shape, True)
        return found


def _pads(call: dict[object, Any]) -> Iterator[np.ndarray]:
    """For the tokens of a call, and for those of its decoder, which of them are padding."""
    for ids, mask in zip(
        (call.get(_TOKENS[0], call.get(0)), call.get(_TOKENS[1])),
        map(call.get, _MASKS),
        strict=True,
    ):
        if isinstance(mask, Handle) and mask.ndim == 2 and np.isin(np.asarray(mask), (0, 1)).all():
            yield np.asarray(mask) == 0
        elif isinstance(ids, Handle) and ids.ndim >= 2:
            yield np.zeros(ids.shape[:2], bool)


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
