"""`verify`, and the `Report` that it returns."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from tenspan.ops.comparison.result import Result, Verdict
from tenspan.testing.reference.loading import load_tokenizer
from tenspan.testing.runs import RequestId, Run
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.findings import Findings, judge
from tenspan.testing.verification.html import page
from tenspan.testing.verification.policy import Policy, as_policy, rule_for
from tenspan.testing.verification.scope import scope_of
from tenspan.testing.verification.text import Decoder, Text


class Report(Result):
    """Truthy when the run passes. Printing it shows the failures and their likely cause.

    `failures` and `divergences`, those that `policy` tolerated, are lists of `Failure`. `coverage`
    is the share of the golden's tokens that were compared. `stats` has the run's value under each
    limit's name, `top1_agreement`, `kl_p50`, `kl_p90`, `kl_p99` and `sampling_sigmas`, with None
    where nothing was compared.

    `calibrated` says whether the run was judged by the golden's noise. If so, `noise_ratio` is the
    run's typical error over a correct engine's, or None if it holds no values. `blind_to` names
    the golden's canaries that this check would have passed, if the golden has any.
    `doubts` says why the `verdict` is
    `"inconclusive"`, if it is, and what would settle it. `to_dict` gives all of these but `policy`.
    """

    __module__ = "tenspan.testing"

    policy: Policy
    failures: list[Failure]
    divergences: list[Failure]
    coverage: float
    stats: dict[str, float | None]
    calibrated: bool
    noise_ratio: float | None
    blind_to: list[str]
    doubts: list[str]

    def __init__(self, policy: Policy, findings: Findings, decode: Decoder | None) -> None:
        self.policy, self.coverage, self.stats = policy, findings.extent.coverage, findings.stats
        self.failures, self.divergences = findings.failures, findings.divergences
        strength = findings.strength
        self.calibrated = strength is not None and strength.is_calibrated
        self.noise_ratio = strength and strength.noise_ratio
        self.blind_to = strength.blind_to if strength else []
        self.doubts = findings.doubts
        self._text = Text(findings, str(policy), decode)

    @property
    def ok(self) -> bool:
        """Whether the run passed."""
        return self.verdict == "pass"

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fail"` or `"inconclusive"`."""
        return self._text.findings.verdict

    def to_html(self) -> str:
        """One self-contained page, under 5 MB, of the failures and each step's error."""
        return page(self._text)

    def _json_fields(self) -> dict[str, object]:
        return {
            "calibrated": self.calibrated,
            "noise_ratio": self.noise_ratio,
            "blind_to": self.blind_to,
            "doubts": self.doubts,
            "failures": [dataclasses.asdict(failure) for failure in self.failures],
            "divergences": [dataclasses.asdict(failure) for failure in self.divergences],
            "coverage": self.coverage,
            "stats": self.stats,
        }

    def _report_lines(self) -> list[str]:
        return self._text.lines()


def verify(
    golden: Run,
    run: Run,
    policy: str | Policy = "exact",
    *,
    fields: Iterable[str] | None = None,
    sequences: int | None = None,
    flaky: Iterable[tuple[RequestId, int]] = (),
    vocab_size: int | None = None,
    tokenizer: object = None,
) -> Report:
    """Compares what both hold, up to and including each output's first differing token.

    `policy` is a `Policy` or its name, and the result is a `Report`. A policy that names a
    precision takes its limits from the golden's noise, if the golden has that precision's.

    `fields` names exactly those that the run must hold, and the golden must hold them too.
    `sequences=n` expects beams 0 to n − 1:
    the best n of a search, or copies of a greedy output. The `(request, beam)` pairs in `flaky` are
    not compared, nor are logits from column `vocab_size` on. `tokenizer`, for printing tokens as
    text, is an object with `decode`, a function of a list of ids, or a Hugging Face name.
    """
    policy = as_policy(policy)
    scope = scope_of(golden, run, fields, sequences, flaky, vocab_size)
    decode = _decoder(tokenizer)
    return Report(policy, judge(scope, rule_for(policy, scope)), decode)


def _decoder(tokenizer: Any) -> Decoder | None:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    decode: Decoder | None = getattr(tokenizer, "decode", tokenizer)
    if decode is not None and not callable(decode):
        raise TypeError(
            f"a tokenizer needs a decode method, which {type(tokenizer).__name__} lacks"
        )
    return decode
