"""Finding the requests that rounding changes in jumps, which two twins may both miss at a step.

After a repeated or rare token, a model may be on the edge of making a position an attention sink.
"""

from collections.abc import Iterable

import numpy as np

from tenspan.testing.precisions import Precision
from tenspan.testing.runs import RequestId, context_top_rows_of, describe
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.measurement import Measurement, Method, is_distinctive, joined
from tenspan.testing.verification.noise import SPIKE, coarse_sizes, twin_sizes

_MOST_SHARE = 0.25  # Of the prompts' starts. An engine seldom jumps unlike the twins in so many.
_REACH = 4  # An engine's jump may be this many times as large as the largest that is known.
_LAST_ROWS = 8  # Of a prompt. The noise of the output already shows what earlier jumps do to it.
_LEAST_REPEATS = 3


def with_jumps(measured: Measurement, failures: Iterable[Failure]) -> tuple[Method, str] | None:
    """If a few such requests may explain the failures, a method that allows them, and its doubt."""
    # A mixture of experts has its own allowance, and float32 almost never crosses an edge.
    if (noise := measured.noise) is None or noise.flip or noise.precision.name == "fp32":
        return None
    failed, new = {failure.request for failure in failures}, noise.new
    # Prompts that start alike share their jumps, so they count once.
    requests = (measured.matches[owner].key[0] for owner in new.owners.tolist())
    starts = dict(zip(requests, new.starts.tolist(), strict=True))
    suspects = [request for request in starts if None in failed or request in failed]
    jumps = {r: jump for r in suspects if (jump := _jump(measured, r, noise.precision)) > SPIKE}
    most = max(_MOST_SHARE * len(set(starts.values())), 1)
    if not (0 < len({starts[request] for request in jumps}) <= most and failed <= {None, *jumps}):
        return None
    factors = tuple((request, _REACH * jump / SPIKE) for request, jump in jumps.items())
    names = ", ".join(map(describe, list(jumps)[:3])) + " and others" * (len(jumps) > 3)
    doubt = (
        f"the errors are larger than a twin's, but rounding can change {names} in jumps, as it "
        "does after repeated or rare tokens: check the engine in fp32, or use other prompts"
    )
    return measured.method._replace(noise_factors=factors), doubt


def _jump(measured: Measurement, request: RequestId, precision: Precision) -> float:
    """The largest error that rounding is known to give any row of a request, over the usual one."""
    scope = measured.scope
    keys = (match.aligned.golden_key for match in measured.matches if match.key[0] == request)
    new = [rows for key in keys if (rows := scope.golden_top_rows(scope.golden[key])) is not None]
    held, context = list(new), context_top_rows_of(scope.golden, request)
    if context is not None and precision.name in context.twins:
        held.append(context[1:][-_LAST_ROWS:])  # A first token's row is noisy in most models.
    sizes = joined(twin_sizes(rows, precision) for rows in held)
    if not new or not (usual := float(np.median(sizes[: sum(map(len, new))]))):
        return 0.0
    if precision.dtype == "bfloat16" and _is_repetitive(scope.golden.prompts[request]):
        # 4-bit weights cross an edge that both twins stay short of.
        sizes = joined([sizes, *map(coarse_sizes, new)])
    return float(sizes.max()) / usual


def _is_repetitive(prompt: list[int]) -> bool:
    return not is_distinctive(prompt) and len(prompt) >= _LEAST_REPEATS * len(set(prompt))
