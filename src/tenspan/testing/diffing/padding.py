"""Which rows of a tensor are padding, by the arguments of the calls that it may be of."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenspan._core.handle import Handle
from tenspan.testing.diffing.inputs import has_growing_cache
from tenspan.testing.masks import padding_in

TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("encoder_attention_mask", "attention_mask", "decoder_attention_mask")
_ENCODED = "encoder_hidden_states"  # A decoder that is called alone is given these.
_OF_SAME_TOKENS = (*TOKENS, *_MASKS, _ENCODED, "labels", "position_ids", "token_type_ids")


class CallPadding(NamedTuple):
    """Which of a call's tokens are padding."""

    of_tokens: list[np.ndarray]  # Those of an encoder and of its decoder.
    of_logits: list[np.ndarray]  # The last tokens alone, if only those have logits.
    is_unread: bool  # It has a mask of some other form or convention.

    @property
    def may_have_any(self) -> bool:
        return self.is_unread or any(is_pad.any() for is_pad in self.of_tokens)


class RowPadding(NamedTuple):
    """A flag for each row, or None if no row has it."""

    is_pad: np.ndarray | None = None
    may_be_pad: np.ndarray | None = None  # Of the other rows.
    may_be_in_columns: bool = False  # Its tokens may lie along the last axis.


def padding_of_call(call: dict[object, Any], has_encoder: bool, is_own: bool) -> CallPadding:
    """`is_own` says that the model is the user's, which may have other conventions."""
    of_decoder = call.get(TOKENS[1], call.get("labels") if has_encoder else None)
    inputs = call.get(_ENCODED), first_input(call), of_decoder
    found, is_unread = [], False
    if is_own:  # Another input may be another sequence, such as a target, which has no mask.
        others = [t for name, t in call.items() if name not in _OF_SAME_TOKENS]
        found = [np.zeros(s, bool) for t in others if t is not inputs[1] and (s := _tokens_in(t))]
    for own, name in zip(inputs, _MASKS, strict=True):
        shape, mask = _tokens_in(own), _one_mask(call.get(name))
        is_pad = None
        if isinstance(mask, Handle):
            is_pad = padding_in(np.asarray(mask), shape, cache_grows=has_growing_cache(call))
        if is_own and is_pad is not None and _may_be_inverted(np.asarray(mask), is_pad, own):
            is_pad = None
        is_unread |= is_pad is None and _may_pad(mask)
        if is_pad is not None:
            found.append(is_pad)
        elif shape:
            found.append(np.zeros(shape, bool))
    kept = call.get("logits_to_keep")
    return CallPadding(found, [*(_kept(each, kept) for each in found[-1:])], is_unread)


def _tokens_in(given: Any) -> tuple[int, ...] | None:
    return given.shape[:2] if isinstance(given, Handle) and given.ndim >= 2 else None


def _kept(is_pad: np.ndarray, kept: Any) -> np.ndarray:
    """`kept` is a number of last tokens, or their places."""
    if isinstance(kept, Handle) and kept.ndim == 1 and kept.dtype._category == "int":
        return is_pad.take(np.asarray(kept), 1, mode="wrap")
    return is_pad[:, -kept:] if type(kept) is int else is_pad


def _one_mask(given: Any) -> Any:
    """With a static cache, transformers gives a mask for each type of layer, and all pad alike."""
    if isinstance(given, dict) and "dict" in given:
        return next((mask for mask in given["dict"].values() if mask is not None), None)
    return given


def _may_pad(mask: Any) -> bool:
    return len(np.unique(mask)) > 1 if isinstance(mask, Handle) else mask is not None


def _may_be_inverted(mask: np.ndarray, is_pad: np.ndarray, tokens: Any) -> bool:
    """The masks of torch and of Megatron are true where transformers' are false."""
    if mask.ndim == 4:  # Only a causal mask's flags show which they are.
        later = np.triu(mask, 1 + mask.shape[3] - mask.shape[2])
        return bool(mask.dtype == bool and is_pad.any() and (mask.shape[2] == 1 or later.any()))
    if not isinstance(tokens, Handle) or tokens.shape != is_pad.shape or is_pad.shape[1] == 1:
        # Inverted, the usual padding at the right would start every sequence.
        return bool(is_pad.all(1).any() or is_pad[:, 0].all())
    ids = np.asarray(tokens)  # All the padding has one id.
    return len(np.unique(ids[is_pad])) > 1 >= len(np.unique(ids[~is_pad]))


def first_input(call: dict[object, Any]) -> Handle | None:
    """A model of the user's own may call its ids anything."""
    arrays = {name: value for name, value in call.items() if isinstance(value, Handle)}
    if known := [arrays[name] for name in (TOKENS[0], "inputs_embeds") if name in arrays]:
        return known[0]
    others = (t for name, t in arrays.items() if name not in (*_MASKS, _ENCODED))
    return None if TOKENS[1] in arrays else next(others, None)


def padding_of_rows(calls: Sequence[CallPadding], shape: tuple[int, ...]) -> RowPadding:
    """A row is surely padding only if it is so by every input that it may be of."""
    rows, masks = shape[:-1], [is_pad for call in calls for is_pad in call.of_tokens]
    found = [is_pad for call in calls for is_pad in _fitted(call, rows)]
    if not found or any(call.is_unread for call in calls):
        # It may join several batches, or hold some of their tokens, such as all but the last.
        batch = min(map(len, masks), default=1)
        has_tokens = math.prod(rows) > batch and rows[0] >= min(batch, 2)
        lengths = [length for length in shape if length > 1]
        is_flat = len(shape) == 1 and shape[0] > batch
        is_last = any(each.shape[1] - n in (0, 1) for each in masks for n in lengths[-1:])
        in_columns = not found and (is_flat or is_last)
        return RowPadding(None, np.ones(math.prod(rows), bool) if has_tokens else None, in_columns)
    is_pad = np.all(found, 0)
    flags = is_pad, np.any(found, 0) & ~is_pad
    surely, maybe = (each if each.any() else None for each in flags)
    return RowPadding(surely, maybe)


def _fitted(call: CallPadding, rows: tuple[int, ...]) -> Iterator[np.ndarray]:
    yield from (is_pad.ravel() for is_pad in call.of_logits if rows == is_pad.shape)
    for is_pad in call.of_tokens:
        if rows[:2] == is_pad.shape or (len(rows) == 1 and rows[0] == is_pad.size):
            yield is_pad.ravel().repeat(math.prod(rows[2:]))
        if len(rows) == 3 and rows[::2] == is_pad.shape:  # The heads come first.
            yield is_pad[:, None].repeat(rows[1], 1).ravel()
