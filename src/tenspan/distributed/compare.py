"""Comparing a tensor that is spread over ranks. Only metrics travel, except for partial sums."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tenspan._core.allocate import empty
from tenspan._core.dtype import DType, complex128, float64, int64
from tenspan._core.failing import drops_views_on_error
from tenspan._core.handle import Handle
from tenspan.distributed.ranks import Ranks, ranks_of
from tenspan.distributed.report import ShardedComparison
from tenspan.distributed.together import on_every_rank
from tenspan.interop.intake import operand
from tenspan.ops.comparison.elements import tally_elements
from tenspan.ops.comparison.report import Comparison
from tenspan.ops.comparison.tolerances import Tolerance, choose_tolerance
from tenspan.ops.copy import converted, copy_into
from tenspan.ops.pieces import pieces
from tenspan.ops.tally import Tally, merge

SUM_PIECE_BYTES = 8 << 20

T = TypeVar("T")
Shape = tuple[int, ...]
_Placed = tuple[Tally, Callable[[int], int]]

_OPTIONS = ("atol", "rtol", "equal_nan", "allow_empty", "stream")


class _Terms(NamedTuple):
    """What one rank was asked. The names are those that an error shows."""

    shape: Shape
    dtype: str
    tolerance: Tolerance
    expected_shape: Shape
    axis: int | str | None
    equal_nan: bool
    allow_empty: bool


class _Part:
    """This rank's side. `read` is apart from making it, because it may raise."""

    def read(
        self, ranks: Ranks, local: object, expected: object, axis: object, options: dict[str, Any]
    ) -> _Terms:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"unknown option {unknown[0]!r}; use {', '.join(_OPTIONS)}")
        self.stream = options.get("stream")
        self.local, self.expected = operand(local, self.stream), operand(expected, self.stream)
        own, whole = self.local, self.expected
        terms = _Terms(
            own.shape,
            own.dtype.name,
            choose_tolerance(own.dtype, whole.dtype, options.get("atol"), options.get("rtol")),
            whole.shape,
            _checked_axis(axis, whole.ndim),
            bool(options.get("equal_nan")),
            bool(options.get("allow_empty")),
        )
        if terms.axis == "sum":  # now, while a failure can still be announced
            wide = _wide_type(own.dtype)
            most = min(SUM_PIECE_BYTES * 8 // wide.bits, own.size)
            self.addends = empty(most, wide, device=ranks.device, stream=self.stream)
        return terms

    def tally(self, actual: Handle, key: object, terms: _Terms) -> Tally:
        reference = self.expected._select(key)
        return tally_elements(actual, reference, terms.tolerance, terms.equal_nan, self.stream)

    def tally_total(self, total: Handle, key: object, terms: _Terms) -> Tally:
        # It rounds or wraps as the engine's own sum would, except that narrow integers beside
        # another dtype keep their exact total.
        own = self.local.dtype
        if own is self.expected.dtype or own.bits == 64 or own._category in ("float", "complex"):
            total = converted(total, dtype=own, stream=self.stream)
        return self.tally(total, key, terms)


@drops_views_on_error
def compare_sharded(
    local: object, expected: object, *, axis: int | str | None, group: object = None, **options: Any
) -> ShardedComparison:
    """`compare` for a tensor that is spread over ranks. Every rank calls it, and gets one result.

    `local` is this rank's part and `expected` the whole reference. The parts are concatenated along
    `axis` in rank order, or are replicas (`None`), or partial sums (`"sum"`). `group` is a
    torch.distributed process group, by default the world, or an mpi4py communicator. `options` are
    those of `compare`. One rank's exception is raised on all.
    """
    return _compare(ranks_of(group), local, expected, axis, options)


def _compare(
    ranks: Ranks, local: object, expected: object, axis: object, options: dict[str, Any]
) -> ShardedComparison:
    part = _Part()
    # No step is a closure: a traceback would keep its views, which block `resize`.
    asked = on_every_rank(ranks, partial(part.read, ranks, local, expected, axis, options))
    # From here on every rank has the same facts, so a refusal is the same on all.
    terms = _agreed(asked)
    shapes = [one.shape for one in asked]

    def judged(tally: Tally, shape: Shape) -> Comparison:
        return Comparison(tally, shape, terms.tolerance, terms.equal_nan, terms.allow_empty)

    if isinstance(terms.axis, int):
        tallies, whole_tally = _tally_shards(ranks, part, terms, terms.axis, shapes)
        whole = judged(whole_tally, terms.expected_shape)
        may_be_empty = whole.count > 0 or terms.allow_empty
        # Only the whole can show whether a default `atol` suits the values.
        tolerance = Tolerance(*terms.tolerance) if whole.ok else terms.tolerance
        by_rank = [
            Comparison(tally, shape, tolerance, terms.equal_nan, may_be_empty)
            for tally, shape in zip(tallies, shapes, strict=True)
        ]
        return ShardedComparison(whole, by_rank, is_sum=False)

    _require_whole(shapes, terms)
    if terms.axis == "sum":
        whole = judged(_tally_sum(ranks, part, terms), terms.expected_shape)
        return ShardedComparison(whole, [whole] * ranks.size, is_sum=True)
    tallies = on_every_rank(ranks, partial(part.tally, part.local, (), terms))
    by_rank = [judged(tally, terms.expected_shape) for tally in tallies]
    worst = max(by_rank, key=lambda r: (not r.ok, r.passing_atol, r.mismatches, r.max_abs_error))
    return ShardedComparison(worst, by_rank, is_sum=False)


def _checked_axis(axis: Any, rank: int) -> int | str | None:
    if axis is None or (isinstance(axis, str) and axis == "sum"):
        return axis
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise ValueError(f"axis={axis!r} must be an int, None for replicas, or 'sum'")
    if not -rank <= operator.index(axis) < rank:
        raise np.exceptions.AxisError(operator.index(axis), rank)
    return operator.index(axis) % rank


def _agreed(asked: Sequence[_Terms]) -> _Terms:
    # An empty shard is often a placeholder of the default dtype, and judges nothing.
    judging = [rank for rank, terms in enumerate(asked) if 0 not in terms.shape] or [0]
    terms = asked[judging[0]]
    for rank, other in enumerate(asked):
        names = ["expected_shape", "axis", "equal_nan", "allow_empty"]
        for name in names + ["dtype", "tolerance"] * (0 not in other.shape):
            if getattr(other, name) != getattr(terms, name):
                raise ValueError(
                    f"the ranks disagree on {name}: rank {judging[0]} has "
                    f"{getattr(terms, name)} and rank {rank} has {getattr(other, name)}; pass the "
                    "whole reference and the same options on every rank"
                )
    return terms


def _require_whole(shapes: Sequence[Shape], terms: _Terms) -> None:
    for rank, shape in enumerate(shapes):
        if shape != terms.expected_shape:
            raise ValueError(
                f"with axis={terms.axis!r} each rank needs the whole shape {terms.expected_shape}, "
                f"but rank {rank} has {shape}; for shards, pass the axis that they split"
            )


def _tally_shards(
    ranks: Ranks, part: _Part, terms: _Terms, axis: int, shapes: Sequence[Shape]
) -> tuple[list[Tally], Tally]:
    whole = terms.expected_shape
    fits = all(
        len(shape) == len(whole) and (*shape[:axis], whole[axis], *shape[axis + 1 :]) == whole
        for shape in shapes
    )
    if not fits or sum(shape[axis] for shape in shapes) != whole[axis]:
        raise ValueError(
            f"the shards {', '.join(map(str, shapes))} do not add up to shape {whole} along axis "
            f"{axis}; check the axis, and slice off any padding"
        )
    edges = [0, *itertools.accumulate(shape[axis] for shape in shapes)]
    key = (*[slice(None)] * axis, slice(edges[ranks.rank], edges[ranks.rank + 1]))
    tallies = on_every_rank(ranks, partial(part.tally, part.local, key, terms))
    places = [_placing(whole, axis, *run) for run in itertools.pairwise(edges)]
    return tallies, merge(zip(tallies, places, strict=True))


def _placing(whole: Shape, axis: int, start: int, stop: int) -> Callable[[int], int]:
    """From a flat index in the shard `start:stop` of `axis` to that in the whole."""
    inner = math.prod(whole[axis + 1 :])

    def place(flat: int) -> int:
        outer, rest = divmod(flat, (stop - start) * inner)
        return (outer * whole[axis] + start) * inner + rest

    return place


def _wide_type(element: DType) -> DType:
    if element._category == "complex":
        return complex128
    return float64 if element._category == "float" else int64


def _tally_sum(ranks: Ranks, part: _Part, terms: _Terms) -> Tally:
    """Adds in 64 bits and rounds once, so the order of the ranks hardly matters.

    The ranks take turns to receive a piece and judge it.
    """
    tallies: list[_Placed] = []
    # A rank that has failed still takes part in each sum, since the others wait there.
    failures: list[BaseException] = []
    for number, (start, key) in enumerate(pieces(terms.expected_shape, part.addends.size)):
        own = part.local._select(key)
        total = part.addends[: own.size]
        _attempt(failures, copy_into, total.reshape(own.shape), own, False, part.stream)
        root = number % ranks.size
        # NCCL has no complex sum.
        ranks.add_up(total.view(float64) if total.dtype.bits > 64 else total, root)
        if root == ranks.rank:
            tally = _attempt(failures, part.tally_total, total.reshape(own.shape), key, terms)
            if tally is not None:
                tallies.append((tally, start.__add__))
    shares = on_every_rank(ranks, partial(_own_share, tallies, failures))
    return merge((share, int) for share in shares)


def _attempt(failures: list[BaseException], step: Callable[..., T], *arguments: object) -> T | None:
    try:
        return None if failures else step(*arguments)
    except BaseException as error:
        failures.append(error)
        return None


def _own_share(tallies: list[_Placed], failures: list[BaseException]) -> Tally:
    if failures:
        raise failures.pop()  # left in the list, it would form a cycle with its traceback
    return merge(tallies)
