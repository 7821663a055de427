"""One thing that `verify` found."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from tenspan.testing.runs import Key, RequestId

# Reports list failures in this order, which puts a kind before those that it would explain.
Kind = Literal[
    "missing",
    "unexpected",
    "prompt",
    "shape",
    "stream",
    "token",
    "sampler",
    "length",
    "scale",
    "logits",
    "top_log_probs",
    "log_probs",
    "context_logits",
    "coverage",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

INVALID_ROW = "row has a NaN or +inf, or masks every token"


@dataclass(frozen=True)
class Failure:
    """A failure, or a tolerated divergence. Whatever does not apply to it is None.

    `kind` names the rule that `request` and `beam` broke, such as "token" or "length". `message`
    says how, and `cause` is a guess at why.

    `step` 0 is the first new token, and −1 the last of the prompt. `expected` and `actual` are
    the golden's and the run's token or value; for a metric with a limit, the limit and the metric.
    `margin` is the golden's best logit minus its logit for the run's token.
    """

    __module__ = "tenspan.testing"

    kind: Kind
    request: RequestId | None = None
    beam: int | None = None
    step: int | None = None
    expected: Any = None
    actual: Any = None
    margin: float | None = None
    cause: str | None = None
    message: str = ""


def failure_at(
    kind: Kind,
    key: Key,
    message: str,
    step: int | None = None,
    expected: Any = None,
    actual: Any = None,
    margin: float | None = None,
) -> Failure:
    return Failure(kind, *key, step, expected, actual, margin, message=message)


def and_later(bad_steps: int) -> str:
    """The end of a message that names only the first of an output's bad steps."""
    later = bad_steps - 1
    return f" (and {later} later step{'s' * (later > 1)})" if later else ""
