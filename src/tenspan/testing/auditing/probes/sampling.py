"""`sampling`: draws under a temperature, top-k and top-p, each by itself."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from tenspan.testing.auditing.case import HIDDEN, Case, finding
from tenspan.testing.auditing.findings import Finding, Outcome
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.runs import shared_prefix
from tenspan.testing.verification.text import counted

_PROMPT = 10  # It is too short for a block of a prefix cache.
_MANY_TOKENS = 16


class _Group(NamedTuple):
    settings: dict[str, Any]
    requests: int
    quick_requests: int
    tokens: int


# A wrong temperature shows most where many tokens have a chance. Servers differ on whether top-p
# comes before the temperature or after it, and at a temperature of 1 that does not matter.
_GROUPS = {
    "hot": _Group({"temperature": 1.4}, 10, 4, 32),
    "cool": _Group({"temperature": 0.6}, 6, 0, 32),
    "top-k": _Group({"temperature": 1.5, "top_k": 3}, 4, 1, 32),
    "top-p": _Group({"temperature": 1.0, "top_p": 0.6}, 4, 1, 32),
}


def send(session: Session) -> None:
    for role, group in _GROUPS.items():
        length, tokens = session.fitted(_PROMPT, group.tokens)
        request = session.request(session.corpus.prose(length), tokens, **group.settings)
        with contextlib.nullcontext() if role == "hot" else session.attempt("sampling"):
            for number in range(group.quick_requests if session.quick else group.requests):
                seeded = replace(request, seed=session.corpus.seed())
                session.send(f"sampling/{role}/{number}", seeded)


def judge(case: Case) -> Outcome:
    exchanges, outcome, draws = case.transcript.of("sampling"), Outcome(), 0
    for _, group in itertools.groupby(exchanges, lambda exchange: exchange.role):
        # Another split of a text has another chance than the tokens that were drawn.
        own = [
            exchange
            for exchange in case.short_enough(list(group))
            if not exchange.reply.retokenised
        ]
        if (check := case.check(own)) is not None:
            draws += sum(len(exchange.reply.tokens) for exchange in check.exchanges.values())
            if check.failures:
                cause = f"wrong when it samples with {_settings(own[0])}: {check.cause}"
                outcome.findings.append(finding("sampling", cause, check))
    outcome.covered = f"{counted(draws, 'draw')} under a temperature, top-k and top-p"
    if not draws:
        outcome.findings += _identical(case.transcript.of("sampling", "hot"))
        outcome.skipped = f"its samples were only compared with each other: {_obstacle(case)}"
    # The samples share a prompt, which such a server takes from its cache.
    if (
        outcome.findings
        and case.outcomes["cache"].findings
        and not case.transcript.info.can_avoid_cache
    ):
        outcome.findings, outcome.shares_fault_of = [], "cache"
    del outcome.findings[1:]  # One faulty sampler tends to fail every group.
    return outcome


def _settings(exchange: Exchange) -> str:
    request = exchange.request
    cuts = [f"top-k {request.top_k}"] * bool(request.top_k)
    cuts += [f"top-p {request.top_p:g}"] * (request.top_p < 1)
    return " and ".join([f"a temperature of {request.temperature:g}", *cuts])


def _identical(samples: list[Exchange]) -> list[Finding]:
    """Without the model it is unknown how likely a repeat is, so every sample must be the same."""
    outputs = [exchange.reply.tokens for exchange in samples]
    if len(outputs) < 3 or min(shared_prefix(outputs[0], each) for each in outputs) < _MANY_TOKENS:
        return []
    cause = "its samples are identical: the temperature or the seed is ignored"
    evidence = f"{len(outputs)} samples with {_settings(samples[0])} and different seeds are equal"
    return [Finding("sampling", cause, evidence, samples[0].reply.curl or None)]


def _obstacle(case: Case) -> str:
    if case.subject is None:
        return "judging the draws needs the model"
    is_hidden = case.baseline is None or case.baseline.shown_precision is None
    return HIDDEN if is_hidden else "the server does not say which tokens it drew"
