"""One thing that `verify` found."""

from dataclasses import dataclass
from typing import Any

from tenspan.testing.runs.output import ResponseFault
from tenspan.testing.runs.values import Key, RequestId

# What several checks can find.
UNUSABLE_ROW = "row has a NaN or +inf, or masks every token"
UNKNOWN_TOKEN = "the token is outside the vocabulary"


@dataclass(frozen=True)
class Failure:
    """A failure, or a tolerated divergence. Whatever does not apply to it is None.

    `kind` names the rule that `request` and `beam` broke, such as "token" or "length". `message`
    says how, and `cause` is a guess at why.

    `step` 0 is the first new token, and −1 the last of the prompt. `expected` and `actual` are
    the golden's and the run's token or value; for a figure with a limit, the limit and the figure.
    `margin` is the golden's best logit minus its logit for the run's token.
    """

    __module__ = "tenspan.testing"

    kind: str
    request: RequestId | None = None
    beam: int | None = None
    step: int | None = None
    expected: Any = None
    actual: Any = None
    margin: float | None = None
    cause: str | None = None
    message: str = ""


def failure_at(
    kind: str,
    key: Key,
    message: str,
    step: int | None = None,
    expected: Any = None,
    actual: Any = None,
    margin: float | None = None,
) -> Failure:
    return Failure(kind, *key, step, expected, actual, margin, message=message)


def from_slip(kind: str, key: Key, slip: ResponseFault) -> Failure:
    return failure_at(kind, key, *slip)
