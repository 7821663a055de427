"""Findings in words, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.runs import describe
from tenspan.testing.text import printable
from tenspan.testing.verification.failure import Failure, Kind
from tenspan.testing.verification.findings import Findings, Metric

Decoder = Callable[[list[int]], str]

SELF_COMPARISON = "the golden is the run itself, so agreement between them shows nothing"

_LISTED_DIVERGENCES = 3
_TOKEN_KINDS: tuple[Kind, ...] = ("token", "sampler", "stream", "prompt")


@dataclass(frozen=True)
class Text:
    findings: Findings
    policy: str
    decode: Decoder | None = None

    def lines(self) -> list[str]:
        """The printed report."""
        return [printable(line) for line in self._lines()]

    def _lines(self) -> Iterator[str]:
        found = self.findings
        yield self.headline()
        yield from self.summary()
        yield from (f"likely cause: {cause}" for cause in found.leading_causes)
        listed = found.leading_failures
        yield from (f"  {self.place(f)}: {f.kind}: {self.finding(f)}" for f in listed)
        yield from _more(len(found.failures) - len(listed))
        yield self.extent()
        yield from (f"note: {note}" for note in self.notes())
        if not found.failures and found.rule.follows_golden:
            listed = found.divergences[:_LISTED_DIVERGENCES]
            yield from (f"  {self.place(d)}: {self.finding(d)}" for d in listed)
            yield from _more(len(found.divergences) - len(listed))
        for m in found.metrics:
            if m.limit is not None:
                yield f"  {m.name:<14} {m.value:<9.3g} limit {m.limit:<8.3g} {share(m)}".rstrip()
        if unlimited := [m for m in found.metrics if m.limit is None]:
            yield "  " + ", ".join(f"{m.name} {m.value:.3g}" for m in unlimited)

    def headline(self) -> str:
        if not (kinds := Counter(failure.kind for failure in self.findings.failures)):
            return f"{self.findings.verdict.upper()} under {self.policy}"
        return f"FAIL under {self.policy}: {', '.join(f'{n} {kind}' for kind, n in kinds.items())}"

    def summary(self) -> Iterator[str]:
        """How far the run is from a correct engine, and what the check could not have seen."""
        yield from self.findings.doubts
        if (strength := self.findings.strength) is None:
            return
        if strength.noise_ratio is not None:
            yield f"the typical error is {strength.precision.times(strength.noise_ratio)}"
        elif strength.is_calibrated:
            yield "the run holds no values for its steps, so only their tokens were judged"
        if strength.blind_to:
            yield f"blind to: {', '.join(strength.blind_to)}"
        elif self.findings.extent.tokens:
            yield "blind to none of the faults that the golden carries as canaries"

    def extent(self) -> str:
        found, extent = self.findings, self.findings.extent
        line = (
            f"compared {extent.tokens:,} of {counted(extent.golden_tokens, 'token')} "
            f"({extent.coverage:.0%}) in {counted(len(found.matches), 'output')}"
        )
        if extent.fields:
            line += f", with {', '.join(extent.fields)}"
        if extent.uncompared_fields:
            line += f"; not compared: {', '.join(extent.uncompared_fields)}"
        if extent.flaky_outputs:
            line += f"; {counted(extent.flaky_outputs, 'flaky output')} skipped"
        if found.divergences:
            line += f"; {counted(len(found.divergences), 'divergence')} tolerated"
        if count := extent.unjudged_beams:
            line += f", {count:,} at step 0, where only score(model, run) can judge a beam"
        return line

    def notes(self) -> Iterator[str]:
        found, name = self.findings, self.findings.rule.name
        if name in PRECISIONS and not (found.strength and found.strength.is_calibrated):
            if name in found.extent.precisions:
                yield "not calibrated: the policy gives every limit itself"
            else:
                yield (
                    f"not calibrated: the golden has no noise for {name}, so the limits come from "
                    f"a fixed table; record one from the model with --precision {name}"
                )
        own = PRECISIONS[name].dtype if name in PRECISIONS else None
        if found.verdict != "pass" and found.extent.loaded_in not in (None, own):
            yield (
                f"the golden's model had been loaded in {found.extent.loaded_in}: if that rounded "
                "its checkpoint's weights, record from the checkpoint's name or folder"
            )
        if found.verdict == "pass" and found.rule.follows_golden:
            yield from _limits_of_pass(found)
        if self.findings.extent.is_self_comparison:
            yield SELF_COMPARISON
        if self.findings.extent.may_be_swapped:
            yield "the run was recorded from a model and the golden was not: the golden comes first"
        if self.findings.extent.unjudged_choices:
            yield "this scored golden has no logits, so the choice of tokens was not judged"

    def decoded(self, token: int) -> str | None:
        """None without a tokenizer, or if it knows no text for this id."""
        if self.decode is None or token < 0:
            return None
        try:
            return str(self.decode([token])) or None
        except (LookupError, OverflowError, ValueError):  # A faulty run may hold any id.
            return None

    def token(self, token: int | None) -> str:
        if token is None:
            return "nothing"
        text = self.decoded(token)
        return str(token) if text is None else f"{text!r} ({token})"

    def place(self, failure: Failure) -> str:
        if failure.request is None:
            return "whole run"
        names_beam = self.findings.extent.has_beams or failure.beam
        where = describe(failure.request, failure.beam if names_beam else None)
        if failure.step is None:
            return where
        return f"{where}, step {failure.step}{' (prompt)' if failure.step < 0 else ''}"

    def finding(self, failure: Failure) -> str:
        expected, actual = failure.expected, failure.actual
        if failure.kind not in _TOKEN_KINDS or int not in (type(expected), type(actual)):
            return failure.message
        parts = [f"got {self.token(actual)}"]
        if expected is not None or failure.kind == "prompt":
            parts.insert(0, f"expected {self.token(expected)}")
        if failure.margin is not None:
            parts.append(f"margin {failure.margin:.3g}")
        return f"{', '.join(parts)}; {failure.message}"


def share(metric: Metric) -> str:
    if not metric.limit:
        return ""
    ratio = metric.value / metric.limit
    return f"{ratio:.0%}" if ratio <= 1 else f"{ratio:,.{int(ratio < 10)}f}×"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _more(count: int) -> list[str]:
    return [f"  and {count:,} more"] if count else []


def _limits_of_pass(found: Findings) -> Iterator[str]:
    """What could pass too, beside the canaries."""
    extent = found.extent
    if found.rule.name == "exact" and extent.precisions:
        yield "exact tries no canaries: name the engine's precision to learn what could pass too"
    if extent.has_only_tokens and not found.strength:
        yield "the run holds no log-probs or logits, so the golden's were not used"
    if extent.missed_stops and not found.strength:
        yield f"{' or '.join(extent.missed_stops)} could pass too: keep the run's end tokens"
    if not found.strength:
        yield from (f"this could pass too: {fault}" for fault in extent.missed_searches)
    if extent.has_unjudged_stops:
        yield "no setting explains why outputs stop, so a diverged one of any length could pass"
    if extent.passed_end is not None:
        yield (
            f"an output goes on past the model's end token {extent.passed_end}, which the run does "
            "not state: if the engine should stop there, it has the wrong end token"
        )
    if extent.unseen_from is not None:
        yield f"no position from {extent.unseen_from} on was compared"
    if extent.unlikely_from is not None:
        yield (
            f"no token from id {extent.unlikely_from} on was ever likely, so wrong logits for them "
            "could pass too: have a prompt make the model copy any added tokens"
        )
    if extent.passes_greedy:
        yield "greedy decoding could pass too: sample more, or at a higher temperature"
    if extent.lacks_rows and found.strength and found.strength.is_calibrated:
        yield "a very cold sampler or a mild penalty could pass too: give several top_log_probs"
    if extent.has_blurred_draws:
        yield (
            "the rounding rivals the temperature, so a hotter sampler, or one that is seeded at "
            "every step, could pass too: check the sampler at a higher temperature or precision"
        )
    if extent.has_draws:
        yield (
            "a mild penalty or ban in the sampler alone, a fault in a few draws of a hundred, or "
            "one short greedy output could pass too: more draws show more"
        )
    if extent.is_bare_sample:
        yield "only the draws were judged, so a faulty model could pass too: give log-probs"
    if extent.has_copies:
        yield "the beams were taken for copies of a greedy output: a search must state beam_width"
    if extent.lacks_beams:
        yield (
            "a search with a few beams more or fewer, or one that does not return its best, could "
            "pass too: check all the beams"
        )
    if extent.has_unweighed_beams:
        yield (
            "a beam with wrong tokens and right log-probs could pass too, as one that diverges: "
            "give the golden and the run top_log_probs"
        )
    if extent.has_experts:
        yield (
            "a fault in some steps or in one request could pass as a change of experts; "
            "a check of the engine in fp32 allows none"
        )
