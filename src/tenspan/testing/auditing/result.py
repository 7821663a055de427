"""The `Audit` that `audit` returns."""

import dataclasses

from tenspan.ops.comparison.result import Result, Verdict
from tenspan.testing.auditing import html, text
from tenspan.testing.auditing.findings import Estimate, Finding, Findings, Quality


class Audit(Result):
    """Truthy when the engine passes. Printing it shows what is wrong, and under which condition.

    `findings` is a list of `Finding`. `skipped` maps each probe that was not run whole to the
    reason. `noise_ratio` is the typical error on short prompts over that of a correct engine of
    `precision`, and `behaves_like` is the finest precision that explains that error. Both are None
    without log-probs or a model, and the second also if no precision explains it. `blind_to` and
    `doubts` are as in a `Report`.

    `kl`, `top1_agreement` and `perplexity_ratio` are taken on prose. Each has a `value` and its
    standard `error` over requests, or is None. `to_dict` gives all of these, `server` and `probes`.
    """

    __module__ = "tenspan.testing"

    precision: str | None
    findings: list[Finding]
    skipped: dict[str, str]
    noise_ratio: float | None
    behaves_like: str | None
    blind_to: list[str]
    doubts: list[str]
    kl: Estimate | None
    top1_agreement: Estimate | None
    perplexity_ratio: Estimate | None

    def __init__(self, found: Findings) -> None:
        self._found, self.precision, self.findings = found, found.precision, found.faults
        self.skipped = {name: o.skipped for name, o in found.outcomes.items() if o.skipped}
        self.noise_ratio, self.behaves_like = found.noise_ratio, found.behaves_like
        self.blind_to, self.doubts = found.blind_to, found.doubts
        self.kl, self.top1_agreement, self.perplexity_ratio = found.quality or (None,) * 3

    @property
    def ok(self) -> bool:
        """Whether the engine passed."""
        return self.verdict == "pass"

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fail"` or `"inconclusive"`."""
        return self._found.verdict

    def to_html(self) -> str:
        """One self-contained page, of the findings and of the error at each position."""
        return html.page(self._found)

    def _json_fields(self) -> dict[str, object]:
        found = self._found
        estimates = {name: getattr(self, name) for name in Quality._fields}
        probes = found.outcomes.items()
        return {
            "precision": self.precision,
            "noise_ratio": self.noise_ratio,
            "behaves_like": self.behaves_like,
            "blind_to": self.blind_to,
            "doubts": self.doubts,
            "skipped": self.skipped,
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            **{name: each and each._asdict() for name, each in estimates.items()},
            "probes": {n: {"status": o.status, "noise_ratio": o.noise_ratio} for n, o in probes},
            "notes": list(text.notes(found)),
            "server": {"kind": found.server.kind, "model": found.server.model},
        }

    def _report_lines(self) -> list[str]:
        return text.lines(self._found)
