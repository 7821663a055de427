"""`prose` and `copy`: short prompts, served alone. Together they are the others' baseline."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tenspan.testing.auditing.case import SLACK, Baseline, Case, errors_in, finding
from tenspan.testing.auditing.evidence import Check, Evidence, NoTwinError, scorable
from tenspan.testing.auditing.findings import Outcome
from tenspan.testing.auditing.guesses import guessed_cause
from tenspan.testing.auditing.quality import quality_of
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.verification.patterns import BLOCKS, EVERY_STEP, onset_in
from tenspan.testing.verification.signatures import IN_MODEL
from tenspan.testing.verification.text import counted

# Some prompts fill their last block of the cache exactly, and some leave one slot.
_PROSE_LENGTHS, _COPY_LENGTHS = (12, 21, 33, 45, 27, 40), (16, 32, 47, 64, 24, 57)
_TOKENS, _QUICK_TOKENS, _QUICK_REQUESTS = 32, 20, 4
_FEWEST_RIGHT = 3
_FAR_COARSER = 3  # A precision is not tried if the errors are this many times its likely limit.


def send_prose(session: Session) -> None:
    _send(session, "prose", session.corpus.prose, _PROSE_LENGTHS, ignore_end=False)


def send_copy(session: Session) -> None:
    _send(session, "copy", session.corpus.copying, _COPY_LENGTHS)


def _send(
    session: Session,
    probe: str,
    make: Callable[[int], list[Any]],
    lengths: tuple[int, ...],
    **settings: Any,
) -> None:
    """Replies that end early are made up for with more requests."""
    tokens = _QUICK_TOKENS if session.quick else _TOKENS
    sizes = [
        session.fitted(n, tokens) for n in lengths[: _QUICK_REQUESTS if session.quick else None]
    ]
    missing = 0.75 * sum(count for _, count in sizes)
    for number, (length, count) in enumerate(sizes * 2):
        if number < len(sizes) or missing > 0:
            request = session.request(make(length), count, **settings)
            missing -= len(session.send(f"{probe}/short/{number}", request).reply.tokens)


def judge_prose(case: Case) -> Outcome:
    if exchanges := scorable(case.transcript.of("prose") + case.transcript.of("copy")):
        case.baseline = _baseline(case, case.evidence(exchanges, with_canaries=True))
    return _outcome(case, "prose")


def judge_copy(case: Case) -> Outcome:
    return _outcome(case, "copy")


def _baseline(case: Case, evidence: Evidence) -> Baseline:
    assert case.precision is not None
    check = evidence.check(case.precision)
    too_long: list[Check] = []
    onset = like = None
    if check.failures and not check.cause.startswith(BLOCKS) and case.transcript.of("length"):
        check, too_long = _split_by_length(evidence, check, case.precision)
        onset = onset_in(check.cause) if check.failures else None
    judged = list(check.exchanges.values())
    if onset is None:
        like = _behaves_like(evidence, judged, case.precision, check.noise_ratio)
    shown = None if check.failures else case.precision
    if shown is None and like and not evidence.check(like, only=judged).failures:
        shown = like
    by_probe = {
        probe: evidence.check(case.precision, only=list(own))
        for probe, own in itertools.groupby(judged, lambda exchange: exchange.probe)
    }
    prose = [exchange.name for exchange in judged if exchange.probe == "prose"]
    quality = quality_of(evidence.golden, evidence.run, prose)
    has_experts = bool(evidence.golden.meta.get("experts"))
    return Baseline(check, by_probe, too_long, onset, like, shown, quality, has_experts)


def _split_by_length(evidence: Evidence, whole: Check, precision: str) -> tuple[Check, list[Check]]:
    """If only the longest requests are wrong, the check of the others, and each wrong one's."""
    for size in (lambda e: e.last_position), (lambda e: e.first_position):
        ordered = sorted(evidence.exchanges, key=size)
        checks = [evidence.check(precision, SLACK, only=[exchange]) for exchange in ordered]
        right = next((n for n, check in enumerate(checks) if check.failures), 0)
        wrong = [check for check in checks if check.failures]
        if right >= _FEWEST_RIGHT and len(wrong) >= max(len(checks) - right - 1, 1):
            kept = [exchange for exchange in evidence.exchanges if exchange in ordered[:right]]
            if not (check := evidence.check(precision, only=kept)).failures:
                return check, wrong
    return whole, []


def _behaves_like(
    evidence: Evidence, exchanges: list[Exchange], stated: str, ratio: float | None
) -> str | None:
    for name in () if ratio is None else _candidates(stated, ratio):
        try:
            strength = evidence.check(name, only=exchanges).findings.strength
        except NoTwinError:
            continue
        if strength and strength.limit and (strength.noise_ratio or 0) <= strength.limit:
            return name
    return None


def _candidates(stated: str, ratio: float) -> Iterator[str]:
    """Each costs two passes of the reference, so those that are far too fine are left out."""
    own = PRECISIONS[stated]
    for name, precision in PRECISIONS.items():
        allowance = 10 if name == "fp32" else 1.5
        if precision.weights or ratio * own.eps / precision.eps < _FAR_COARSER * allowance:
            yield name


def _outcome(case: Case, probe: str) -> Outcome:
    if (baseline := case.baseline) is None or probe not in baseline.by_probe:
        return Outcome(skipped="none of its replies could be scored")
    own, whole = baseline.by_probe[probe], baseline.check
    tokens = sum(len(exchange.reply.tokens) for exchange in own.exchanges.values())
    covered = f"{counted(tokens, 'token')} in {counted(len(own.exchanges), 'request')}"
    outcome = Outcome(covered, noise_ratio=own.noise_ratio, errors=errors_in(own))
    # A small fault may show only in both probes together.
    failed = [name for name, check in baseline.by_probe.items() if check.failures]
    failed = (failed or list(baseline.by_probe)) if whole.failures else []
    if probe in failed and baseline.wrong_from is not None:
        outcome.shares_fault_of = "length"
    elif failed[:1] == [probe]:
        check = own if failed == [probe] and own.failures else whole
        outcome.findings.append(finding(probe, _cause(case, check, whole), check))
    elif probe in failed:
        outcome.shares_fault_of = failed[0]
    return outcome


def _cause(case: Case, own: Check, whole: Check) -> str:
    """A pattern is clearest in all the requests, unless those of one probe are spared."""
    cause = own.cause if whole.is_everywhere else whole.cause
    assert case.subject is not None
    if cause.startswith((EVERY_STEP, IN_MODEL)):
        return guessed_cause(case.subject, list(whole.exchanges.values())) or cause
    if "temperature" in cause and case.subject.has_soft_cap:
        return f"{cause}, or the model's soft cap on its logits is missing"
    return cause
