"""`cache`: a prompt from a cold prefix cache, then again, and then with another ending."""

from dataclasses import replace

from tenspan.testing.auditing.case import NOTHING_TO_COMPARE, Case, errors_in, finding
from tenspan.testing.auditing.findings import Finding, Outcome
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.transcript import Exchange
from tenspan.testing.verification.text import counted

_LENGTHS = (75, 290)  # They span a few small blocks, and one of the largest that servers use.
_TOKENS, _ENDING = 10, 14

_CAUSE = (
    "wrong only when a prefix comes from the cache, and right when it is computed: check how "
    "cached blocks are found and merged with new ones"
)
_ALWAYS = "wrong whenever the prefix cache may be used: check how blocks are stored and found"


def send(session: Session) -> None:
    sizes = (session.fitted(n, _TOKENS) for n in _LENGTHS[: 1 if session.quick else None])
    for length, tokens in dict.fromkeys(sizes):
        pieces = session.corpus.recalling(length)
        ending = min(_ENDING, length // 3)
        # The branch leaves the shared prefix inside a block, and ends with the same cue.
        branch = pieces[:-ending] + session.corpus.words(ending - ending // 3)
        branch += pieces[len(branch) :]
        for role, prompt in (("cold", pieces), ("warm", pieces), ("branch", branch)):
            session.send(f"cache/{role}/{length}", session.request(prompt, tokens, use_cache=True))


def judge(case: Case) -> Outcome:
    cold, warm = case.transcript.of("cache", "cold"), case.transcript.of("cache", "warm", "branch")
    outcome = Outcome(f"{counted(len(warm), 'request')} with a prefix that was seen before")
    if warm and all(exchange.reply.cached_count == 0 for exchange in warm):
        outcome.notes.append("the server says that it took nothing from a prefix cache")
    if (check := case.check(case.short_enough(warm))) is None:
        pairs = zip(cold, case.transcript.of("cache", "warm"), strict=False)
        check = case.compare(list(pairs))
    if check is None:
        return Outcome(skipped=NOTHING_TO_COMPARE)
    outcome.noise_ratio, outcome.errors = check.noise_ratio, errors_in(check)
    if check.failures:
        found = _after(cold, finding("cache", _CAUSE, check), check.worst.label)
        case.blame(outcome, found, cold, _ALWAYS)
    return outcome


def _after(cold: list[Exchange], found: Finding, label: str) -> Finding:
    """The command must fill the cache first."""
    first = next(exchange.reply.curl for exchange in cold if exchange.label == label)
    return replace(found, curl=found.curl and f"{first} >/dev/null; {found.curl}")
