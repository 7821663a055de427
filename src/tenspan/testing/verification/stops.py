"""What a run's outputs show of how its engine stops, where it may leave out its end tokens."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tenspan.testing.runs import stop_length
from tenspan.testing.verification.scope import Alignment, Scope


@dataclass(frozen=True)
class Stops:
    scope: Scope
    outputs: list[Alignment]

    @functools.cached_property
    def shows_ends(self) -> bool:
        """Whether any output of the run has its end token."""
        ends = set(self.scope.end_ids)
        return any(not ends.isdisjoint(each.tokens[-1:]) for each in self.outputs)

    @functools.cached_property
    def kept_ends(self) -> set[int]:
        """The end tokens that the engine keeps. At the greatest length it may not notice one."""
        most = self.scope.stopping.max_new_tokens
        outputs = (each.tokens for each in self.outputs)
        return {t[-1] for t in outputs if t and len(t) != most} & set(self.scope.end_ids)

    @functools.cached_property
    def leaves_out_ends(self) -> bool:
        """Whether the run shows that its engine always leaves out the end token."""
        return not self.shows_ends and any(each.drops_end for each in self.outputs)

    def may_end_unseen(self, aligned: Alignment) -> bool:
        """Whether an output that diverged may stop at an end token that the engine leaves out."""
        wanted = stop_length(self.scope.stopping, aligned.tokens) or math.inf
        is_short = len(aligned.tokens) < wanted and not self.scope.is_out_of_room(aligned)
        return aligned.diverges and is_short and bool(self.scope.end_ids) and not self.shows_ends

    def accounts_for_stop(self, aligned: Alignment, log_probs: np.ndarray) -> bool:
        """Whether its log-probs and another beam's missing end token explain a beam's stop."""
        # The golden's first row alone gives the score of an empty beam.
        is_known_empty = not aligned.tokens and self.end_shortfall(aligned) is not None
        return self.leaves_out_ends and (len(log_probs) > 0 or is_known_empty)

    def may_end_beam(self, aligned: Alignment) -> bool:
        """Whether a beam stops inside a recorded one, where an end token was a candidate."""
        return self.stops_inside_beam(aligned) and self.end_shortfall(aligned) == 0

    def stops_inside_beam(self, aligned: Alignment) -> bool:
        """Whether a beam stops inside a recorded one, and no other shows an end token."""
        is_recorded = self.scope.is_search and not self.scope.golden.scored
        stops_early = aligned.stops_early and not self.scope.is_out_of_room(aligned)
        return is_recorded and stops_early and not (aligned.drops_end or self.shows_ends)

    def lists_end(self, aligned: Alignment) -> bool:
        """Whether the golden has an end token's log-prob at the step where an output stops."""
        rows = self.scope.golden_top_rows(self.scope.golden[aligned.golden_key])
        listed = () if rows is None else rows.tokens[aligned.shared : aligned.shared + 1]
        return bool(np.isin(listed, self.scope.end_ids).any())

    def end_shortfall(self, aligned: Alignment) -> float | None:
        """At a beam's stop, how far at least its end token lies below the last candidate.

        It is None if the golden has no row for that step.
        """
        scope, step = self.scope, aligned.shared
        rows = scope.golden_top_rows(scope.golden[aligned.golden_key])
        if rows is None or step >= len(rows):
            return None
        row, is_end = rows.log_probs[step], np.isin(rows.tokens[step], scope.end_ids)
        ranked = np.sort(row[row > -np.inf])[::-1]
        if not len(ranked):
            return None
        # transformers takes the most candidates, and rounding may add a few.
        most = (2 + len(scope.end_ids)) * scope.golden.beam_width
        end = next(iter(np.sort(row[is_end])[::-1][aligned.end_rank :]), ranked[-1])
        return max(float(ranked[:most][-1] - end), 0.0)
