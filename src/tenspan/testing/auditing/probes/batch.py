"""`batch`: requests of mixed lengths all at once, and then each by itself."""

from dataclasses import replace

from tenspan.testing.auditing.case import NOTHING_TO_COMPARE, Case, errors_in, finding
from tenspan.testing.auditing.evidence import Check
from tenspan.testing.auditing.findings import Outcome
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.verification.text import counted

# The longest goes first, so that the others arrive while the server is busy with it.
_LENGTHS, _QUICK_LENGTHS = (150, 9, 70, 20, 33, 6, 48, 14), (90, 9, 40, 18)
_TOKENS = 12

_CAUSE = "wrong only in a batch, and right alone: check what its requests share, such as the cache"
_PADDING = (
    "wrong only when a short prompt is batched with a longer one, and right alone: check padding "
    "and the attention mask"
)
_ALWAYS = "wrong in a batch, and afterwards alone too: check what a batch leaves in the cache"


def send(session: Session) -> None:
    lengths = _QUICK_LENGTHS if session.quick else _LENGTHS
    requests = []
    for length, tokens in (session.fitted(length, _TOKENS) for length in lengths):
        requests.append(session.request(session.corpus.recalling(length), tokens))
    # The batch comes first, since a server may serve the second of two from its cache.
    session.send_together({f"batch/together/{n}": each for n, each in enumerate(requests)})
    for number, request in enumerate(requests):
        session.send(f"batch/alone/{number}", request)


def judge(case: Case) -> Outcome:
    together, alone = (case.transcript.of("batch", role) for role in ("together", "alone"))
    pairs = [(one, other) for one in alone for other in together if one.label == other.label]
    if (check := case.check(case.short_enough(together)) or case.compare(pairs)) is None:
        return Outcome(skipped=NOTHING_TO_COMPARE)
    covered = f"{counted(len(together), 'request')} of mixed lengths at once"
    outcome = Outcome(covered, noise_ratio=check.noise_ratio, errors=errors_in(check))
    if check.failures:
        found = finding("batch", _PADDING if _spares_longest(check) else _CAUSE, check)
        case.blame(outcome, replace(found, curl=_at_once(together, check.worst)), alone, _ALWAYS)
    return outcome


def _spares_longest(check: Check) -> bool:
    longest = max(check.exchanges.values(), key=lambda exchange: exchange.first_position)
    named = {failure.request for failure in check.failures} - {None}
    return len(named) > 1 and longest.name not in named


def _at_once(together: list[Exchange], worst: Exchange) -> str | None:
    """A command that sends the whole batch, and shows the reply that was worst."""
    if not worst.reply.curl:
        return None
    commands = (e.reply.curl + ("" if e.name == worst.name else " >/dev/null") for e in together)
    return " & ".join(commands) + " & wait"
