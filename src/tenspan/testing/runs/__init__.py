"""What an engine generated, in memory and as files. Other packages import these names only."""

from tenspan.testing.runs.folder import holds_run, replaces, require_replaceable
from tenspan.testing.runs.holdings import VALUES, context_logits_of, lacking
from tenspan.testing.runs.output import (
    FIELDS,
    Output,
    ResponseFault,
    prompt_fault,
    response_faults,
    shape_faults,
    share_context_logits,
    shared_prefix,
    token_at,
)
from tenspan.testing.runs.run import Run, by_request, stop_length, without_copies
from tenspan.testing.runs.values import Key, RequestId, as_request, describe

__all__ = [
    "FIELDS",
    "VALUES",
    "Key",
    "Output",
    "RequestId",
    "ResponseFault",
    "Run",
    "as_request",
    "by_request",
    "context_logits_of",
    "describe",
    "holds_run",
    "lacking",
    "prompt_fault",
    "replaces",
    "require_replaceable",
    "response_faults",
    "shape_faults",
    "share_context_logits",
    "shared_prefix",
    "stop_length",
    "token_at",
    "without_copies",
]
