"""An audit's findings in words, for the terminal and the page alike."""

from collections.abc import Iterator

from tenspan.io.opened import quoted
from tenspan.testing.auditing.findings import Findings, Outcome
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.text import printable
from tenspan.testing.verification.patterns import EVERY_STEP
from tenspan.testing.verification.text import counted

_LONGEST_CURL = 700


def lines(found: Findings) -> list[str]:
    return [printable(line) for line in _lines(found)]


def _lines(found: Findings) -> Iterator[str]:
    yield headline(found)
    yield from summary(found)
    for fault in found.faults:
        yield f"{fault.probe}: {fault.cause}"
        yield f"  {fault.evidence}"
        if fault.curl is not None and len(fault.curl) <= _LONGEST_CURL:
            yield f"  {fault.curl}"
        elif fault.curl is not None:
            yield "  --json and --html give a curl command that reproduces it"
    yield ""
    for name, outcome in found.outcomes.items():
        yield f"  {name:<9} {outcome.status:<8} {ratio(outcome):>6}  {detail(outcome)}".rstrip()
    yield ""
    if figures := quality(found):
        yield "on prose: " + ", ".join(f"{name} {value}" for name, value in figures.items())
    yield from blindness(found)
    yield from (f"note: {note}" for note in notes(found))
    yield extent(found)


def headline(found: Findings) -> str:
    line = found.verdict.upper() + (f" under {found.precision}" if found.model else "")
    probes = dict.fromkeys(fault.probe for fault in found.faults)
    return f"{line}: {', '.join(probes)}" if probes else line


def summary(found: Findings) -> Iterator[str]:
    """What the engine behaves like, and why the verdict is not a pass if nothing failed."""
    like, stated = found.behaves_like, found.precision
    if found.noise_ratio is not None and stated is not None:
        size = (
            f"the typical error on short prompts is {PRECISIONS[stated].times(found.noise_ratio)}"
        )
        yield f"behaves like {like or 'no precision'}: {size}"
        # A fault with a pattern is no rounding, however small it is.
        if like is not None and any(fault.cause == EVERY_STEP for fault in found.faults):
            yield (
                f"it is either that coarse or has a fault of that size; if it is meant to be "
                f"{like}, pass --precision {like}"
            )
    elif found.model is not None and not found.has_values:
        yield "the engine gives no log-probs, so only its tokens were judged, by their margins"
    yield from found.doubts


def ratio(outcome: Outcome) -> str:
    if (value := outcome.noise_ratio) is None:
        return ""
    return f"{value:,.{0 if value >= 10 else 1 if value >= 0.95 else 2}f}×"


def detail(outcome: Outcome) -> str:
    if outcome.shares_fault_of is not None:
        return f"{outcome.covered}, with the same fault as {outcome.shares_fault_of}"
    return outcome.skipped or outcome.covered


def quality(found: Findings) -> dict[str, str]:
    if found.quality is None:
        return {}
    kl, agreement, perplexity = found.quality
    return {
        "KL": f"{kl.value:.2g} ± {kl.error:.1g}",
        "same top token": f"{agreement.value:.1%} ± {agreement.error:.1%}",
        "perplexity ratio": f"{perplexity.value:.4f} ± {perplexity.error:.4f}",
    }


def blindness(found: Findings) -> Iterator[str]:
    if found.blind_to:
        yield f"blind to: {', '.join(found.blind_to)}"
    elif found.outcomes["prose"].status != "skipped":
        yield "blind to none of the faults that were planted as canaries"


def notes(found: Findings) -> Iterator[str]:
    for outcome in found.outcomes.values():
        yield from outcome.notes


def extent(found: Findings) -> str:
    server = found.server
    line = f"{counted(found.requests, 'request')} to {server.kind} {quoted(server.model)}"
    return line if found.model is None else f"{line}, against {found.model}"
