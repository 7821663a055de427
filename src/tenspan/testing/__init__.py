"""Checking an inference engine against a reference."""

from tenspan.testing import trtllm
from tenspan.testing.auditing.audit import audit
from tenspan.testing.auditing.findings import Finding
from tenspan.testing.auditing.result import Audit
from tenspan.testing.conversion.weights import weights
from tenspan.testing.diffing.diff import diff
from tenspan.testing.diffing.findings import TensorDiff
from tenspan.testing.diffing.result import Diff
from tenspan.testing.diffing.trace import Trace
from tenspan.testing.reference.drafts import Draft, make_drafts
from tenspan.testing.reference.recording import record
from tenspan.testing.reference.scoring import score
from tenspan.testing.replaying.replay import replay
from tenspan.testing.runs.output import Output
from tenspan.testing.runs.run import Run
from tenspan.testing.tokens import almost_equal, consecutive_tokens, prompt_lengths, random_logits
from tenspan.testing.verification.failure import Failure
from tenspan.testing.verification.policy import Policy
from tenspan.testing.verification.verify import Report, verify

__all__ = [
    "Audit",
    "Diff",
    "Draft",
    "Failure",
    "Finding",
    "Output",
    "Policy",
    "Report",
    "Run",
    "TensorDiff",
    "Trace",
    "almost_equal",
    "audit",
    "consecutive_tokens",
    "diff",
    "make_drafts",
    "prompt_lengths",
    "random_logits",
    "record",
    "replay",
    "score",
    "trtllm",
    "verify",
    "weights",
]


def __dir__() -> list[str]:
    return [*__all__]  # not the private modules that importing them binds
