"""What the inputs that dumps remember say of where they need not agree."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tenspan._core.handle import Handle
from tenspan.interop.intake import asarray
from tenspan.testing.diffing.dump import Dump
from tenspan.testing.diffing.inputs import REORDERED_CACHE, Inputs
from tenspan.testing.diffing.names import earlier_uses, first_use
from tenspan.testing.masks import MILDEST_MASK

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

    def padding(self, name: str) -> np.ndarray | None:
        """Whether each row of an expected tensor is padding by every input that it may be of."""
        pads = self._pads_for(name)
        if not any(is_pad.any() for is_pad in pads):
            return None
        rows, found = self._dumps[0].describe(name)[0][:-1], []
        for is_pad in pads:
            if rows[:2] == is_pad.shape or (len(rows) == 1 and rows[0] == is_pad.size):
                found.append(is_pad.ravel().repeat(math.prod(rows[2:])))
            if len(rows) == 3 and rows[::2] == is_pad.shape:  # The heads come before the tokens.
                found.append(is_pad[:, None].repeat(rows[1], 1).ravel())
        is_pad = np.all(found, 0)
        return is_pad if found and is_pad.any() and not is_pad.all() else None

    def without_padding(self, name: str, t: Handle) -> Handle:
        """`t` is any dump's tensor for an expected name."""
        if (is_pad := self.padding(name)) is None or t.size % len(is_pad):
            return t
        values = np.array(asarray(t, device="cpu"), order="C")
        values.reshape(len(is_pad), -1)[is_pad] = 0
        return asarray(values)

    def _pads_for(self, name: str) -> list[np.ndarray]:
        """Those of its own call, if its module runs equally often in each, or else those of all."""
        per_call, others = divmod(self._uses[first_use(name)], len(self._pads) or 1)
        if self._pads and not others and (call := earlier_uses(name) // per_call) < len(self._pads):
            return self._pads[call]
        return [is_pad for pads in self._pads for is_pad in pads]

    @functools.cached_property
    def _uses(self) -> Counter[str]:
        return Counter(map(first_use, self._dumps[0].names))

    @functools.cached_property
    def _pads(self) -> list[list[np.ndarray]]:
        """For each call, by the first dump that remembers its calls."""
        inputs = next((each for each in self._inputs if each.calls), Inputs())
        return [list(_pads(call)) for call in inputs.arguments()]


def _pads(call: dict[object, Any]) -> Iterator[np.ndarray]:
    """For the tokens of a call, and for those of its decoder, which of them are padding."""
    ids = call.get(_TOKENS[0], call.get(0)), call.get(_TOKENS[1])
    masks = call.get(_MASKS[0], call.get(1)), call.get(_MASKS[1])
    for own, given in zip(ids, masks, strict=True):
        shape = own.shape[:2] if isinstance(own, Handle) and own.ndim >= 2 else None
        mask: Any = np.asarray(given) if isinstance(given, Handle) else np.empty(0)
        if (
            mask.ndim == 2
            and np.isin(mask, (0, 1)).all()
            and (_MASKS[0] in call or mask.any(1).all())
        ):
            # After a KV cache, the mask also covers the tokens in it.
            yield mask[:, -shape[1] if shape else 0 :] == 0
        elif mask.ndim == 4 and mask.shape[::2] == shape and _MASKS[0] in call:
            is_hidden = ~mask if mask.dtype == bool else mask <= MILDEST_MASK
            yield is_hidden.all((1, 3))
        elif shape:
            yield np.zeros(shape, bool)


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
