"""What an engine generated, in memory and as files. Other packages import these names only."""

from tenspan.testing.runs.compacting import new_top_rows, prompt_top_rows
from tenspan.testing.runs.folder import holds_run, replaces, require_replaceable
from tenspan.testing.runs.holdings import VALUES, context_logits_of, context_top_rows_of, lacking
from tenspan.testing.runs.output import (
    FIELDS,
    Output,
    ResponseFault,
    held_top_rows,
    prompt_fault,
    response_faults,
    set_tops,
    shape_faults,
    share_context_logits,
    shared_prefix,
    token_at,
    top_entries,
    values_in,
)
from tenspan.testing.runs.run import Run, by_request, fills_context, stop_length, without_copies
from tenspan.testing.runs.top_log_probs import NO_TOKEN, Entries
from tenspan.testing.runs.top_rows import (
    CANARY,
    NEW_ROWS,
    PROMPT_ROWS,
    TWIN,
    Detail,
    TopRows,
    top_rows_from,
    top_rows_of,
)
from tenspan.testing.runs.values import Key, RequestId, as_request, describe

__all__ = [
    "CANARY",
    "FIELDS",
    "NEW_ROWS",
    "NO_TOKEN",
    "PROMPT_ROWS",
    "TWIN",
    "VALUES",
    "Detail",
    "Entries",
    "Key",
    "Output",
    "RequestId",
    "ResponseFault",
    "Run",
    "TopRows",
    "as_request",
    "by_request",
    "context_logits_of",
    "context_top_rows_of",
    "describe",
    "fills_context",
    "held_top_rows",
    "holds_run",
    "lacking",
    "new_top_rows",
    "prompt_fault",
    "prompt_top_rows",
    "replaces",
    "require_replaceable",
    "response_faults",
    "set_tops",
    "shape_faults",
    "share_context_logits",
    "shared_prefix",
    "stop_length",
    "token_at",
    "top_entries",
    "top_rows_from",
    "top_rows_of",
    "values_in",
    "without_copies",
]
