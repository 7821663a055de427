"""`verify`: a run against its golden."""

from collections.abc import Iterable

from tenspan.testing.runs.run import Run
from tenspan.testing.runs.values import RequestId
from tenspan.testing.verification.causes import with_causes
from tenspan.testing.verification.judging import Verdict
from tenspan.testing.verification.matching import Measurement
from tenspan.testing.verification.policy import PRESETS, Policy, as_policy
from tenspan.testing.verification.report import Report
from tenspan.testing.verification.sampling import Draws, require_judgeable
from tenspan.testing.verification.structure import scope_of, structural_failures
from tenspan.testing.verification.wording import decoder_for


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

    `policy` is a `Policy` or its name, and the result is a `Report`.

    `fields` names exactly those that the run must hold. `sequences=n` expects beams 0 to n − 1:
    the best n of a search, or copies of a greedy output. The `(request, beam)` pairs in `flaky` are
    not compared, nor are logits from column `vocab_size` on. `tokenizer`, for printing tokens as
    text, is an object with `decode`, a function of a list of ids, or a Hugging Face name.
    """
    policy = as_policy(policy)
    scope = scope_of(golden, run, fields, sequences, flaky, vocab_size)
    require_judgeable(golden, run, policy)
    decode = decoder_for(tokenizer)

    settled = structural_failures(scope)  # no preset would pass these
    measured = Measurement(scope, policy)
    verdict = Verdict(measured, policy)
    draws = Draws(measured, policy) if run.temperature > 0 and policy.name != "differs" else None
    settled += draws.failures if draws else []
    failures = [*settled, *verdict.failures()]
    if failures:
        failures = with_causes(
            failures, verdict, lambda: None if settled else _looser_preset(measured, policy)
        )
    stats = verdict.totals.stats() | {"sampling_sigmas": draws.sigmas if draws else None}
    return Report(verdict, failures, stats, decode)


def _looser_preset(measured: Measurement, policy: Policy) -> str | None:
    """The strictest preset that passes, among those looser than `policy`."""
    names = list(PRESETS)
    if policy._is_preset:
        names = names[names.index(policy.name) + 1 :]
    elif measured.scope.is_search:
        measured = Measurement(measured.scope, Policy(names[0]))  # presets pair beams otherwise
    return next((n for n in names if not any(Verdict(measured, Policy(n)).failures())), None)
