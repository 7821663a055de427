"""The ways in which a port may lay out a tensor that the model has in another shape."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]


class Batch(NamedTuple):
    real: Any  # For each sequence and token, this is false for padding. Without any, it is None.
    vocabulary: int | None


class Layout(NamedTuple):
    """`arranged` gives the port's tensor the model's shape. It counts only where `covered`."""

    arranged: Callable[[Any], Any]
    covered: Any = None  # This broadcasts to the model's shape, or is None for all of it.


def layouts(ours: Shape, theirs: Shape, batch: Batch) -> list[Layout]:
    """Those by which a port's tensor of the shape `theirs` could be the model's, of `ours`."""
    real = _real_tokens(ours, batch.real)
    if _without_ones(ours) == _without_ones(theirs):
        return [Layout(lambda t: t.reshape(ours), real)]
    if not math.prod(ours) or not math.prod(theirs):
        return []
    if math.prod(ours) == math.prod(theirs):
        return [Layout(arranged, real) for arranged in _reordered(ours, theirs)]
    if not ours or not theirs:
        return []
    width = ours[-1]
    if width == batch.vocabulary and width < theirs[-1] < 2 * width:
        # Engines pad the vocabulary to a multiple of their tiles.
        narrower = layouts(ours, (*theirs[:-1], width), batch)
        return [each._replace(arranged=_on_columns(each, width)) for each in narrower]
    return list(_with_other_rows(ours, theirs, real))


def _on_columns(layout: Layout, width: int) -> Callable[[Any], Any]:
    return lambda t: layout.arranged(t[..., :width])


def _without_ones(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _real_tokens(shape: Shape, real: Any) -> Any:
    if real is None or len(shape) < 2:
        return None
    if shape[:2] == real.shape and (len(shape) != 4 or shape[2] != real.shape[1]):
        return real.reshape(*real.shape, *[1] * (len(shape) - 2))
    if len(shape) == 4 and (shape[0], shape[2]) == real.shape:
        return real[:, None, :, None]
    return real.reshape(-1, 1) if shape[:-1] == (real.numel(),) else None


def _regroups(one: Shape, other: Shape) -> bool:
    """Whether merging and splitting neighbouring axes turns one shape into the other."""
    cuts = sorted(
        {*itertools.accumulate(one, operator.mul), *itertools.accumulate(other, operator.mul)}
    )
    is_turned = sorted(_without_ones(one)) == sorted(_without_ones(other))
    if is_turned:
        return _without_ones(one) == _without_ones(other)
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(cuts))


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-3], shape[-2], shape[-3], shape[-1])


def _reordered(ours: Shape, theirs: Shape) -> Iterator[Callable[[Any], Any]]:
    if _regroups(ours, theirs):
        yield lambda t: t.reshape(ours)
    # Attention puts its heads before the tokens, or after them.
    if len(theirs) > 2 and 1 not in theirs[-3:-1] and _regroups(ours, _swapped(theirs)):
        yield lambda t: t.transpose(-3, -2).reshape(ours)
    elif len(ours) > 3 and 1 not in ours[-3:-1] and _regroups(_swapped(ours), theirs):
        yield lambda t: t.reshape(_swapped(ours)).transpose(-3, -2)
    if len(ours) == len(theirs) == 4 and ours == (theirs[0], theirs[3], *theirs[1:3]):
        yield lambda t: t.movedim(-1, 1)  # An image's channels come last.


def _with_other_rows(ours: Shape, theirs: Shape, real: Any) -> Iterator[Layout]:
    """A port may leave out padding, add its own, or keep only each sequence's last token."""
    if len(ours) not in (2, 3):
        return
    sequences, tokens, width = (1, *ours)[-3:]
    if width not in itertools.accumulate(reversed(theirs), operator.mul):
        return
    rows = math.prod(theirs) // width
    is_real = torch.ones(sequences, tokens, dtype=torch.bool) if real is None else real
    is_real = is_real.reshape(sequences, tokens)
    places = torch.arange(sequences * tokens).view(sequences, tokens)

    def layout(our_rows: Any, their_rows: Any) -> Layout:
        covered = torch.zeros(sequences * tokens, dtype=torch.bool)
        covered[our_rows] = True
        arranged = functools.partial(_scattered, ours, our_rows, their_rows)
        return Layout(arranged, covered.view(*ours[:-1], 1))

    packed = places[is_real]
    if rows == len(packed) or (rows > len(packed) and len(_without_ones(theirs)) == 2):
        yield layout(packed, torch.arange(len(packed)))
    if rows == sequences and len(packed) > sequences:
        yield layout((places * is_real).amax(1), torch.arange(sequences))
    if rows > sequences * tokens and rows % sequences == 0:
        padded = torch.arange(rows).view(sequences, -1)
        if sequences > 1 or len(_without_ones(theirs)) != 2:
            yield layout(packed, padded[:, :tokens][is_real])
        yield layout(packed, padded[:, -tokens:][is_real])


def _scattered(shape: Shape, our_rows: Any, their_rows: Any, t: Any) -> Any:
    whole = t.new_zeros(math.prod(shape[:-1]), shape[-1])
    whole[our_rows] = t.reshape(-1, shape[-1])[their_rows]
    return whole.view(shape)
