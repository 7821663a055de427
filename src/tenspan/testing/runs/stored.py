"""The plain record that readers give and the writer takes, and what files cannot store."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from tenspan.testing.runs.holdings import VALUES, lacking
from tenspan.testing.runs.output import Output, response_faults, shape_faults
from tenspan.testing.runs.values import Key, RequestId, describe


@dataclass
class StoredRun:
    """A run as plain data. The settings are checked keyword arguments of `Run`."""

    prompts: dict[RequestId, list[int]]
    outputs: dict[Key, Output]
    settings: dict[str, Any]
    beam_width: int
    beams_are_copies: bool = False  # of a greedy output, and so not a search's
    meta: dict[str, Any] = field(default_factory=dict)
    may_have_lost_values: bool = False


def require_storable(run: StoredRun) -> None:
    """Refuses a fault that files cannot show, because the run would pass once it was loaded."""
    is_search = run.beam_width > 1 and not (run.settings["temperature"] or run.beams_are_copies)
    # A null is stored as a NaN, which fails too. A search may rewrite the tokens that it streamed.
    harmless = {"log_probs", "top_log_probs", *["stream"] * is_search}
    for key, output in run.outputs.items():
        if key[0] not in run.prompts:
            refuse_to_save(f"{describe(key[0])} has no prompt")
        faults = [f for kind, f in response_faults(output).items() if kind not in harmless]
        for fault in faults + shape_faults(output, len(run.prompts[key[0]])):
            refuse_to_save(f"in {describe(*key)}, {fault.message}")
    for name in VALUES:
        held, without = lacking(run, list(run.outputs), name)
        if held and without:
            refuse_to_save(f"{describe(*without[0])} lacks the {name} that others hold")


def refuse_to_save(obstacle: str) -> NoReturn:
    raise ValueError(
        f"cannot save this run, as its file could not show that {obstacle}; "
        "verify reports it from the run in memory"
    )
