"""`stop`: an output must end at each of the model's end tokens, and nowhere else."""

from collections.abc import Iterator
from typing import Any

from tenspan.testing.auditing.case import Case
from tenspan.testing.auditing.findings import Finding, Outcome
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.subject import Subject
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.servers import UnsupportedError

_TOKENS, _BIAS, _MOST_ENDS = 3, 100, 8
_REPEATS, _SCANNED = 5, 256
_CLEAR_LEAD = 0.3  # The reference must prefer an end token by this much, for an engine to do so.
_UNLIKELY = 4.0


def send(session: Session) -> None:
    if (subject := session.subject) is None:
        raise UnsupportedError("the replies were saved without the model, which names the ends")
    if not subject.end_ids:
        raise UnsupportedError("the model has no end token")
    for end in subject.end_ids[:_MOST_ENDS]:
        pieces = session.corpus.started(session.corpus.words(6))
        try:
            request = session.request(pieces, _TOKENS, ignore_end=False, logit_bias={end: _BIAS})
            if _reached(session.send(f"stop/biased/{end}", request), end):
                continue
        except UnsupportedError:
            pass  # The prompt itself must then lead to the end token.
        if prompt := _leading_to(session, subject, end):
            session.send(f"stop/led/{end}", session.request(prompt, _TOKENS, ignore_end=False))


def _reached(exchange: Exchange, end: int) -> bool:
    """Some servers leave the end token out of the reply."""
    reply = exchange.reply
    return end in reply.tokens or (reply.finish == "stop" and not reply.tokens and not reply.text)


def _leading_to(session: Session, subject: Subject, end: int) -> list[int] | None:
    """A prompt after which the reference clearly prefers `end`."""
    corpus, most = session.corpus, session.context - _TOKENS
    candidates = [corpus.started([*corpus.words(3), end] * _REPEATS) for _ in range(2)]
    candidates += [corpus.started(corpus.words(_SCANNED)) for _ in range(8)]
    for candidate in candidates:
        rows = subject.reference.context_logits(candidate[:most]).clone()
        own = rows[:, end].clone()
        rows[:, end] = -float("inf")
        leads = own - rows.amax(1)
        if leads.max() > _CLEAR_LEAD:
            return candidate[: int(leads.argmax()) + 1]
    return None


def judge(case: Case) -> Outcome:
    assert case.subject is not None
    subject, own = case.subject, case.transcript.of("stop")
    ends = subject.end_ids[:_MOST_ENDS]
    reached = [end for end in ends if any(_reached(e, end) for e in own if e.label == str(end))]
    outcome = Outcome(f"ends at {', '.join(map(subject.token, reached))}")
    exchanges = [e for e in case.transcript.exchanges.values() if not e.request.logit_bias]
    found = [*_ignored_ends(subject, own + exchanges)]
    if case.baseline is not None and case.baseline.shown_precision is not None:
        found += early_stops(subject, case.short_enough(exchanges))
    outcome.findings = found[:1]
    if missed := [end for end in ends if end not in reached]:
        names = ", ".join(map(subject.token, missed))
        outcome.skipped = f"neither a logit bias nor a prompt made the server choose {names}"
    return outcome


def _ignored_ends(subject: Subject, exchanges: list[Exchange]) -> Iterator[Finding]:
    for _, request, reply in exchanges:
        for end in () if request.ignore_end else set(reply.tokens[:-1]) & set(subject.end_ids):
            cause = (
                f"it goes on after the end token {subject.token(end)}: give it every end token of "
                "the model's generation_config.json"
            )
            evidence = f"it generated {subject.text(reply.tokens)}"
            yield Finding("stop", cause, evidence, reply.curl or None)


def early_stops(subject: Subject, exchanges: list[Exchange]) -> Iterator[Finding]:
    """Servers may also stop at other special tokens, such as those for filling in code."""
    special = sorted(subject.special_ids)
    for exchange in filter(_stops_unexplained, exchanges):
        reply = exchange.reply
        if set(reply.tokens[-1:]) & subject.special_ids:
            continue
        row: Any = subject.reference.logits(reply.prompt, [*reply.tokens, 0])[1][-1]
        if (gap := float(row.max() - row[special].max()) if special else _UNLIKELY) >= _UNLIKELY:
            when = f"after {subject.token(reply.tokens[-1])}" if reply.tokens else "at once"
            cause = (
                f"it stops {when}, where the model would go on: "
                "check its end tokens and stop strings"
            )
            evidence = f"every special token lies at least {gap:.1f} below the best there"
            yield Finding("stop", cause, evidence, reply.curl or None)
            return


def _stops_unexplained(exchange: Exchange) -> bool:
    _, request, reply = exchange
    count = len(reply.tokens)
    # Where only text comes back, the ids may end before the output does.
    is_whole = not reply.retokenised and reply.new_count in (count, count + 1)
    is_empty = not count and not reply.text and reply.new_count in (None, 0, 1)
    is_early = reply.finish == "stop" and count < request.max_tokens
    return request.temperature == 0 and exchange.has_prompt and (is_whole or is_empty) and is_early
