"""The result of comparing a tensor that is spread over ranks."""

from collections.abc import Sequence

from tenspan.ops.comparison.report import Comparison

_LISTED_RANKS = 16


class ShardedComparison(Comparison):
    """What `compare_sharded` found: a `Comparison` of the whole, with each rank's own."""

    __slots__ = ("_by_rank", "_is_sum")

    def __init__(self, whole: Comparison, by_rank: Sequence[Comparison], is_sum: bool) -> None:
        super().__init__(
            whole._tally, whole._shape, whole._tolerance, whole._equal_nan, whole._allow_empty
        )
        self._by_rank, self._is_sum = tuple(by_rank), is_sum

    @property
    def by_rank(self) -> list[Comparison]:
        """Each rank's comparison, with its own shape and indices. An empty shard passes.

        A partial sum has no reference of its own, so there each entry is that of the whole.
        """
        return list(self._by_rank)

    def _json_fields(self) -> dict[str, object]:
        return super()._json_fields() | {"by_rank": [part.to_dict() for part in self._by_rank]}

    def _lines(self) -> list[str]:
        if not self.mismatches or self._is_sum:
            return super()._lines()
        failed = [
            f"rank {rank}: {part.mismatches:,}"
            for rank, part in enumerate(self._by_rank)
            if part.mismatches
        ]
        more = ", ..." if len(failed) > _LISTED_RANKS else ""
        listed = ", ".join(failed[:_LISTED_RANKS]) + more
        return [
            *super()._lines(),
            f"mismatches on {len(failed)} of {len(self._by_rank)} ranks: {listed}",
        ]
