"""Reducing an output's rows of logits to what verdicts need."""

from tenspan.testing.runs.output import (
    Output,
    held_top_rows,
    set_tops,
    shape_faults,
    without_logits,
)
from tenspan.testing.runs.top_rows import NEW_ROWS, PROMPT_ROWS, TopRows, top_rows_of

_SHOWN_ENTRIES = 20  # A compact output has this many `top_log_probs`, the most that servers give.


def new_top_rows(output: Output, end_ids: tuple[int, ...], beam_width: int) -> TopRows | None:
    """Those that the output holds, or else those of its logits."""
    if (held := held_top_rows(output)) is not None or output.logits is None:
        return held
    # A search looks at twice as many candidates as it has beams.
    detail = NEW_ROWS._replace(entries=max(NEW_ROWS.entries, 2 * beam_width + 1))
    return top_rows_of(output.logits, detail, output.tokens, end_ids)


def prompt_top_rows(output: Output) -> TopRows | None:
    if (
        held := held_top_rows(output, "context_logits")
    ) is not None or output.context_logits is None:
        return held
    return top_rows_of(output.context_logits, PROMPT_ROWS)


def compact_output(
    output: Output, prompt: list[int], end_ids: tuple[int, ...], beam_width: int, noise: bool
) -> Output:
    for fault in shape_faults(output, len(prompt)):
        raise ValueError(f"cannot compact this run, because {fault.message}; verify reports where")
    found = {
        "logits": new_top_rows(output, end_ids, beam_width),
        "context_logits": prompt_top_rows(output),
    }
    tops = {name: t if noise else t.without_noise() for name, t in found.items() if t is not None}
    compact = without_logits(output)
    is_shown = "logits" in tops and "top_log_probs" not in output.fields
    set_tops(compact, tops, tops["logits"].best(_SHOWN_ENTRIES) if is_shown else None)
    return compact
