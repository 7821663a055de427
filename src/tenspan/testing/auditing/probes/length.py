"""`length`: long prompts and a long output. A fault is narrowed down to its first position."""

from dataclasses import dataclass, field, replace

import numpy as np

from tenspan.testing.auditing.case import HIDDEN, SLACK, Case, errors_in, finding, mean_ratio
from tenspan.testing.auditing.evidence import Check, scorable
from tenspan.testing.auditing.findings import Finding, Outcome
from tenspan.testing.auditing.probes.stop import early_stops
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.servers import ServerError
from tenspan.testing.verification.patterns import LENGTH

_RUNGS = (1024, 256)
_TOKENS = 8
_DECODE_PROMPT, _DECODE_TOKENS, _QUICK_DECODE_TOKENS = 56, 280, 80
_MOST_ROUNDS, _MOST_TRIES = 14, 3
_WRONG = 2.2  # From its onset on, a reply's errors are mostly this many times the usual ones.


def send(session: Session) -> None:
    """The longest goes first, so that little is wasted if the server refuses it."""
    top = session.context - _TOKENS
    for length in (top, *(rung for rung in _RUNGS if rung < 0.75 * top)):
        _send_prompt(session, "prompt", length)
    length, tokens = session.fitted(
        _DECODE_PROMPT, _QUICK_DECODE_TOKENS if session.quick else _DECODE_TOKENS
    )
    session.send(f"length/output/{tokens}", session.request(session.corpus.copying(length), tokens))


def _send_prompt(session: Session, role: str, length: int) -> Exchange:
    """A reply may be empty by chance, so another prompt then takes its place."""
    for _ in range(_MOST_TRIES):
        request = session.request(session.corpus.recalling(length), _TOKENS)
        if (exchange := session.send(f"length/{role}/{length}", request)).is_scorable:
            break
    return exchange


@dataclass
class _Search:
    """The checks so far, each of one reply."""

    case: Case
    right: list[Check] = field(default_factory=list)
    wrong: list[Check] = field(default_factory=list)

    def add(self, exchange: Exchange) -> Check | None:
        if (check := self.case.check([exchange])) is not None:
            (self.wrong if check.failures else self.right).append(check)
        return check

    def ask(self, role: str, length: int) -> Check | None:
        """None if the server can be asked no more."""
        session = self.case.session
        if session is None or f"length/{role}/{length}" in session.transcript.exchanges:
            return None
        try:
            return self.add(_send_prompt(session, role, min(length, session.context - _TOKENS)))
        except ServerError:  # What is known already still makes a finding.
            return None

    @property
    def earliest(self) -> Check:
        return min(self.wrong, key=self.onset)

    def onset(self, check: Check) -> int:
        """The first wrong position of a reply that failed."""
        steps = [failure.step for failure in check.failures if failure.step is not None]
        for ratios in check.step_ratios.values():
            usual = _WRONG * self.case.tolerance / SLACK
            excess = np.log(np.maximum(ratios / usual, 0.5))
            if (later := np.cumsum(excess[::-1])[::-1]).max() > 0:
                steps.append(int(later.argmax()))
        return check.worst.first_position + min(steps, default=0)

    def last_right(self) -> Exchange | None:
        """Of the right replies, the one with the longest prompt before the earliest wrong one."""
        assert self.case.baseline is not None
        found = [e for c in (*self.right, self.case.baseline.check) for e in c.exchanges.values()]
        before = (e for e in found if e.first_position < self.earliest.worst.first_position)
        return max(before, key=lambda exchange: exchange.first_position, default=None)

    def next_length(self) -> int | None:
        """That of the prompt that would tell most, or None once the onset is known."""
        start, onset = self.earliest.worst.first_position, self.onset(self.earliest)
        right = self.last_right()
        known = _TOKENS if right is None else right.first_position
        if onset > start + 1:
            # The first steps of this reply may have looked right by luck.
            before = min(onset - _TOKENS, start - 1)
            return before + 1 if before > known and onset - start < _TOKENS else None
        return (known + start) // 2 + 1 if start - known > 1 else None


def judge(case: Case) -> Outcome:
    exchanges = sorted(case.transcript.of("length"), key=lambda exchange: exchange.first_position)
    if (baseline := case.baseline) is not None and baseline.wrong_from is not None:
        found = finding("length", baseline.check.cause, baseline.check, baseline.wrong_from)
        outcome = Outcome("the short prompts", [found])
    elif baseline is None or baseline.shown_precision is None:
        outcome = Outcome(skipped=HIDDEN)
    else:
        outcome = _searched(_Search(case, wrong=list(baseline.too_long)), exchanges)
        if not outcome.findings:
            _account_for_unscored(case, exchanges, outcome)
    # A server that states no context may have run out of it.
    if (context := case.transcript.info.context_length) is not None:
        for cut in case.transcript.cuts[-1:]:
            cause = f"prompts of over {cut.given:,} tokens are cut short: check its length limits"
            evidence = f"it {cut} without an error, and it states a context of {context:,}"
            outcome.findings.append(Finding("length", cause, evidence, cut.curl, cut.given))
    return outcome


def _account_for_unscored(case: Case, exchanges: list[Exchange], outcome: Outcome) -> None:
    """A long prompt that got no usable reply has not passed."""
    assert case.subject is not None
    for exchange in exchanges:
        if exchange.role == "prompt" and not scorable([exchange]):
            prompt = f"a prompt of {len(exchange.request.prompt):,} tokens"
            for early in early_stops(case.subject, [exchange]):
                cause = f"{prompt} gets an empty reply, where the model would go on: {LENGTH}"
                case.wrong_from = exchange.last_position
                outcome.findings.append(replace(early, probe="length", cause=cause))
                return
            outcome.doubts.append(
                f"no reply to {prompt} could be scored: audit again with another --seed, or "
                "with a lower --max-context"
            )


def _searched(search: _Search, exchanges: list[Exchange]) -> Outcome:
    case = search.case
    for exchange in exchanges:
        # Scoring a long prompt is slow, and tells nothing once a shorter one is wrong.
        if not any(c.worst.role in ("prompt", "narrow") for c in search.wrong):
            search.add(exchange)
    if not search.right and not search.wrong:
        return Outcome(skipped="none of its replies could be scored")
    outcome = Outcome()
    if _is_fluke(search):
        outcome.doubts.append(
            f"one long request was off and a second was not ({search.earliest.evidence}): "
            "audit again with another --seed"
        )
    elif search.wrong:
        outcome.findings.append(_narrowed(search))
        case.wrong_from = min(search.onset(search.earliest), search.earliest.worst.last_position)
    checks = search.right + search.wrong
    reached = max(check.worst.last_position for check in checks)
    outcome.covered = f"positions up to {reached:,}"
    outcome.noise_ratio, outcome.errors = mean_ratio(search.wrong or checks), errors_in(*checks)
    return outcome


def _is_fluke(search: _Search) -> bool:
    """Whether one reply is a little off, and another of its length is not."""
    if len(search.wrong) != 1 or (only := search.wrong[0]).is_gross or only.worst.role != "prompt":
        return False
    again = search.ask("again", len(only.worst.reply.prompt))
    return again is not None and not again.failures


def _narrowed(search: _Search) -> Finding:
    for _ in range(_MOST_ROUNDS):
        if (length := search.next_length()) is None or search.ask("narrow", length) is None:
            break
    check, right = search.earliest, search.last_right()
    start, onset = check.worst.first_position, search.onset(check)
    known = 0 if right is None else right.last_position + 1
    longer = [c.worst for c in search.right if c.worst.first_position > onset]
    cause = f"wrong from position {onset} on: {LENGTH}"
    if check.worst.role == "output" and longer and len(longer) == len(search.right):
        cause = (
            f"wrong from position {onset} on in a long output, after {onset - start} new tokens, "
            "while longer prompts are right: check what decoding does to the KV cache"
        )
    elif onset <= start + 1 and onset - known > _TOKENS:
        cause = f"wrong from some position between {known} and {onset} on: {LENGTH}"
    elif onset <= start + 1 and known > start + 2 and _is_wrong_at_once(check):
        onset = start
        cause = (
            f"wrong from position {start} on if the prompt has over {start} tokens, while decoding "
            "past there is right: check chunked prefill"
        )
    return finding("length", cause, check, onset)


def _is_wrong_at_once(check: Check) -> bool:
    return check.is_gross or any(failure.step == 0 for failure in check.failures)
