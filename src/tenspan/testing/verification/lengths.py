"""Judging where each output stops."""

from collections.abc import Callable, Iterator

from tenspan.testing.runs import Run, stop_length
from tenspan.testing.verification.failure import Failure, failure_at
from tenspan.testing.verification.measurement import Match, Measurement
from tenspan.testing.verification.scope import Alignment


def length_failures(measured: Measurement, may_stop: Callable[[Match], bool]) -> Iterator[Failure]:
    """`may_stop` says whether the model may have chosen an end token that one side leaves out."""
    scope = measured.scope
    for match in measured.matches:
        aligned = match.aligned
        length, expected = len(aligned.tokens), len(aligned.golden_tokens)
        if (aligned.is_whole and not scope.golden.scored) or scope.is_out_of_room(aligned):
            continue
        if aligned.diverges and scope.stops_for_other_reasons:
            yield from _misplaced_end(scope.stated_stopping, aligned, True)
        elif aligned.diverges:
            # make_drafts cuts a golden short, and the run should then stop at the same step.
            is_cut = not scope.golden.scored and not scope.is_finished(aligned.golden_tokens)
            is_excused = (is_cut and length == expected) or measured.stops.leaves_out_ends
            is_excused |= scope.has_unseen_stop(aligned)  # That makes the run inconclusive.
            # A calibrated rule calls such a run inconclusive instead.
            is_excused |= measured.noise is not None and measured.stops.may_end_unseen(aligned)
            yield from _misplaced_end(scope.stopping, aligned, is_excused)
        elif length == expected:
            yield from _misplaced_end(scope.stopping, aligned, False)
        elif measured.noise is not None and measured.stops.may_end_beam(aligned):
            continue  # A calibrated rule calls the run inconclusive, unless it may stop there.
        elif not may_stop(match):
            message = f"it has {length} new tokens and the golden {expected}"
            if aligned.drops_end:
                message = f"it stops after {length} new tokens, where the model would go on"
                if scope.is_sampled and aligned.golden_tokens[-1] in measured.stops.kept_ends:
                    message = f"it stops after {length} new tokens, and lacks the others' end token"
                if scope.stopping.max_new_tokens is None:
                    message += ", and the run states no max_new_tokens"
            yield failure_at("length", match.key, message, aligned.shared, expected, length)


def _misplaced_end(stopping: Run, aligned: Alignment, may_be_short: bool) -> Iterator[Failure]:
    length, wanted = len(aligned.tokens), stop_length(stopping, aligned.tokens)
    if wanted is not None and length > wanted:
        message = f"it has {length} new tokens, and max_new_tokens is {wanted}"
        if wanted and aligned.tokens[wanted - 1] in stopping.end_ids:
            message = (
                f"it goes on past the end token {aligned.tokens[wanted - 1]}; "
                "if the engine is meant to, set the run's ignore_eos"
            )
        yield failure_at("length", aligned.key, message, wanted, wanted, length)
    elif length != wanted and not may_be_short:
        message = f"it has {length} new tokens, not {wanted}"
        if wanted is None:
            message = f"it has {length} new tokens, and the run states no max_new_tokens"
        if stopping.end_ids:
            message += ", and it does not stop at an end token"
        yield failure_at("length", aligned.key, message, length, wanted, length)
