"""Two other projects' rules for a greedy run, which compare it with the reference's own output.

That output equals the run's up to the first step at which the run leaves the reference's best
token. Neither rule looks further, so the reference's scores of the run's tokens are enough.
"""

from collections.abc import Iterator

from tenspan.testing import Run

Top = dict[int, float]


def exact(golden: Run, run: Run) -> bool:
    """TensorRT-LLM's rule: every token is the reference's."""
    return not any(_first_differences(golden, run))


def top_five(golden: Run, run: Run) -> bool:
    """vLLM's `check_logprobs_close`: where they first differ, each is in the other's top 5."""
    return all(
        token in _best(expected, 5) and _best(expected, 1)[0] in _best(actual, 5)
        for token, expected, actual in _first_differences(golden, run)
    )


def _first_differences(golden: Run, run: Run) -> Iterator[tuple[int, Top, Top]]:
    """For each request that differs, the run's token there and the two sides' top log-probs."""
    for key in run:
        steps = run[key].tokens, golden[key].top_log_probs, run[key].top_log_probs
        for token, expected, actual in zip(*steps, strict=True):
            if token != _best(expected, 1)[0]:
                yield token, expected, actual
                break


def _best(top: Top, count: int) -> list[int]:
    return sorted(top, key=top.__getitem__, reverse=True)[:count]
