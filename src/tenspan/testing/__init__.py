"""Checking an inference engine against a reference."""

from tenspan.testing import trtllm
from tenspan.testing.checking.failure import Failure
from tenspan.testing.checking.policy import Policy
from tenspan.testing.checking.report import Report
from tenspan.testing.checking.verify import verify
from tenspan.testing.dumps.compare import diff
from tenspan.testing.dumps.result import Diff, TensorDiff
from tenspan.testing.dumps.trace import Trace
from tenspan.testing.goldens.drafts import Draft, make_drafts
from tenspan.testing.goldens.recording import record, score
from tenspan.testing.runs.output import Output
from tenspan.testing.runs.run import Run
from tenspan.testing.tokens import almost_equal, consecutive_tokens, prompt_lengths, random_logits

__all__ = [
    "Diff",
    "Draft",
    "Failure",
    "Output",
    "Policy",
    "Report",
    "Run",
    "TensorDiff",
    "Trace",
    "almost_equal",
    "consecutive_tokens",
    "diff",
    "make_drafts",
    "prompt_lengths",
    "random_logits",
    "record",
    "score",
    "trtllm",
    "verify",
]


def __dir__() -> list[str]:
    return [*__all__]  # not the private modules that importing them binds
