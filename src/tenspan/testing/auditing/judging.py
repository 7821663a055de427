"""Judging each probe in turn, and saying what kept any from being judged."""

from collections.abc import Callable, Iterator

from tenspan.testing.auditing.case import Case
from tenspan.testing.auditing.evidence import has_values
from tenspan.testing.auditing.findings import Findings, Outcome
from tenspan.testing.auditing.probes import PROBES
from tenspan.testing.verification.strength import NO_VALUES_REMEDY

UNASKED = "it was not asked for"


def judge_probes(case: Case, advance: Callable[[], object]) -> Findings:
    transcript = case.transcript
    if case.subject is not None:
        if not transcript.has_ids:
            raise ValueError(
                "these replies hold only text, because their server gives no ids and their audit "
                "had no model: audit the server again with the model"
            )
        for name in PROBES:
            case.subject.require_vocabulary(transcript.info, transcript.tokens(name))
    for name in PROBES:
        case.outcomes[name] = _outcome(case, name)
        advance()
    baseline, exchanges = case.baseline, list(transcript.exchanges.values())
    strength = baseline.check.findings.strength if baseline else None
    return Findings(
        transcript.info,
        None if case.subject is None else case.subject.name or "the model",
        case.precision,
        case.outcomes,
        len(exchanges) + len(transcript.chats),
        noise_ratio=strength.noise_ratio if strength else None,
        behaves_like=baseline.behaves_like if baseline else None,
        blind_to=strength.blind_to if strength else [],
        quality=baseline.quality if baseline else None,
        has_values=has_values(exchanges),
        general_doubts=list(_doubts(case)),
    )


def _outcome(case: Case, name: str) -> Outcome:
    transcript, probe = case.transcript, PROBES[name]
    if probe.needs_model and case.subject is None:
        return Outcome(skipped="it needs the model")
    is_unasked = transcript.skipped.get(name) == UNASKED
    outcome = Outcome() if is_unasked else probe.judge(case)
    if name not in transcript.sent:
        outcome.skipped = "the audit was cut short before this probe was sent whole"
        outcome.doubts.append("the audit was cut short: run it again")
    elif name in transcript.errors:
        outcome.skipped = transcript.errors[name]
    elif name in transcript.skipped:
        outcome.skipped = transcript.skipped[name]
    return outcome


def _doubts(case: Case) -> Iterator[str]:
    for name, error in list(case.transcript.errors.items())[:1]:
        yield f"the {name} probe was cut short: {error}"
    yield from case.excuses
    if case.subject is None:
        yield "the engine was compared only with itself: give the model (--model) to settle it"
    elif case.baseline is None:
        yield "no reply to a short prompt could be scored: check that the server generates tokens"
    else:
        for doubt in case.baseline.check.findings.doubts:
            yield doubt.replace(NO_VALUES_REMEDY, "make the server give its top log-probs")
